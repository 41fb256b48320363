"""A request's context: what all of its attempts share.

Nothing replaces a field of `Request`. What changes is kept in its parts, and each part names the
code that may change it.
"""

import functools
from collections.abc import Callable, Collection
from dataclasses import dataclass

import xxhash
from msgspec import Struct, field

from baton_connector.wire.address import Address
from baton_proxy.dialects.route import Route
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.identity import Model
from baton_proxy.formats.body import Body
from baton_proxy.formats.usage import CacheCounts, Usage
from baton_proxy.request.account import Account
from baton_proxy.request.crashes import Victim
from baton_proxy.request.services import Services
from baton_proxy.request.transfers import Transfer
from baton_proxy.routing.prompt import Prompt
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.job import Job
from baton_proxy.scheduler.placement.filters import serving
from baton_proxy.server.caller import Caller
from baton_proxy.streams.stream import Stream
from baton_proxy.teams.salts import Salt
from baton_proxy.telemetry.timeline import Timeline

# What a client varies when it tries the same thing again.
_INCIDENTAL_KEYS = {
    *("request_id", "session_id", "user", "metadata", "priority", "stream", "stream_options"),
    *("seed", "temperature", "max_tokens", "max_completion_tokens", "max_output_tokens"),
}
_SPACING = b" \t\r\n"


class Payload(Struct, frozen=True):
    """What an attempt asks of the engines: the client's request, or the rest of its stream."""

    body: Body
    prompt: Prompt | None  # on the routes that generate
    rough_tokens: int  # of the prompt, going by its size
    answer_tokens: int  # at most, or else likely
    unsplit: Unsplit | None
    # For the rest of a stream: the ids of its prompt, and of the answer that the client has.
    continues: tuple[list[int], list[int]] | None = None
    earlier: list[int] | None = None  # or just the latter, for an engine that readmits

    @property
    def is_rest(self) -> bool:
        return self.continues is not None or self.earlier is not None


class Served(Struct):
    """Records what the attempts have done so far. Only they and `stored.py` change it."""

    was_admitted: bool = False
    job: Job | None = None  # its last one that has waited, or else its last
    why: str | None = None  # these three are as in the access log
    model_name: str | None = None
    unsplit: Unsplit | None = None
    unpaired_cause: str | None = None
    prefilled: Usage | None = None  # as the prefill engine counted
    first_counts: CacheCounts | None = None  # of a prefill whose decode leg has failed
    fetched_from: str | None = None
    fetched_tokens: int | None = 0
    model: Model | None = None  # the weights that began the answer, and must finish it
    transfer: Transfer | None = None  # if the last leg that gave output had a ticket
    status: int | None = None  # once the client has its complete answer
    # For a non-streamed response: the counts that the client gets, and the engine's own.
    usage: Usage | None = None
    leg_usage: Usage | None = None
    unseen_tokens: int = 0  # an estimate of the output, if neither of those came or events hide it
    holder: Engine | None = None  # of the stored answer that the request goes on from
    stored_tokens: int = 0  # of that conversation
    answer_id: str | None = None  # under which an engine may store the answer
    # Which goes on with the request by itself, and since when, if that is in the background.
    left_with: tuple[Engine, float] | None = None


class Precautions(Struct):
    """What the next attempt must do differently. Only `Recovery` changes it."""

    # By role, since an engine that has refused to prefill a request may still decode it.
    tried: dict[Role, set[Engine]] = field(
        default_factory=lambda: {Role.PREFILL: set(), Role.DECODE: set()}
    )
    unsplit: Unsplit | None = None
    has_lost_an_engine: bool = False  # that died or hung
    needs_new_connections: bool = False
    avoids_suspects: bool = False  # the engines whose last leg failed
    vets_engines: bool = False  # each must generate a token before it gets a leg
    blames: list[Callable[[], None]] = field(default_factory=list)  # due once it gets output


class Continuity(Struct):
    """Records a stream's resumes and moves. Only `resume.py` and `move.py` change it."""

    resumed: str | None = None  # these two are as in the access log
    moves: int = 0
    failed_moves: tuple[Engine, ...] = ()  # the engines that it failed to move to
    moves_from: float = 0.0  # the earliest time of its next move


@dataclass(eq=False)
class Request:
    services: Services
    route: Route
    caller: Caller
    timeline: Timeline
    id: str  # as it is logged
    headers: bytes  # of its legs
    salt: Salt | None  # its team's, if there are teams
    body: Body
    model: str | None
    session_id: bytes | None
    may_wait: bool  # for room on the engines; not if it needs none
    payload: Payload
    account: Account
    stream: Stream
    served: Served
    precautions: Precautions
    continuity: Continuity

    @functools.cached_property
    def victim(self) -> Victim:
        return Victim()

    def candidates(self, role: Role) -> list[Engine]:
        """Return the engines of a pool that might take the request's next leg."""
        return self._serving(role, self.precautions.tried[role])

    def runners(self, engine: Engine) -> list[Engine]:
        """Return the engines that may run a leg which is sent to `engine`."""
        return [engine] if self.route.heeds_rank else engine.port_mates

    def controls(self, engine: Engine) -> list[Address]:
        """Return the control ports that may have news of such a leg."""
        reports = filter(None, (each.work.report for each in self.runners(engine)))
        return [address for report in reports for address in report.controls]

    def answering_pool(self) -> tuple[Role, list[Engine]]:
        """Return the pool that would decode the request, and its engines, tried or not."""
        for role in self.services.answering_roles:
            if engines := self._serving(role, ()):
                break
        return role, engines

    def answerers(self) -> list[Engine]:
        return self.answering_pool()[1]

    def has_untried_answerers(self) -> bool:
        return any(map(self.candidates, self.services.answering_roles))

    def likeness(self) -> int:
        """Hash the request and its team, ignoring spacing, key order and incidental fields."""
        keys = sorted(self.body.fields.keys() - _INCIDENTAL_KEYS)
        data = self.body.only(keys).splice({}).translate(None, _SPACING)
        owner = f"{self.account.team.name} {self.route.path}"
        return xxhash.xxh3_64_intdigest(owner.encode() + data)

    def _serving(self, role: Role, tried: Collection[Engine]) -> list[Engine]:
        engines = serving(self.services.fleet, role, self.model, self.served.model, tried)
        holder = self.served.holder
        return [each for each in engines if each in holder.port_mates] if holder else engines
