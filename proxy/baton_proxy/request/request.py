"""A request that has been read: what all of its attempts share."""

import functools
from collections.abc import Callable

import xxhash

from baton_proxy.dialects.route import Route
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.formats.body import Body
from baton_proxy.formats.usage import Usage
from baton_proxy.request.crashes import Victim
from baton_proxy.routing.crossings import Crossing
from baton_proxy.routing.line import NO_SHARE
from baton_proxy.routing.policy import Demand
from baton_proxy.routing.seats import ANSWER_TOKENS
from baton_proxy.streams.stream import Stream
from baton_proxy.teams.salts import Salt
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.timeline import Timeline

# What a client varies when it tries the same thing again.
_INCIDENTAL_KEYS = {
    *("request_id", "session_id", "user", "metadata", "priority", "stream", "stream_options"),
    *("seed", "temperature", "max_tokens", "max_completion_tokens", "max_output_tokens"),
}
_SPACING = b" \t\r\n"


class Request:
    def __init__(
        self,
        route: Route,
        headers: bytes,
        body: Body,
        demand: Demand,
        record: Record | None = None,
        may_resume: bool = True,
        timeline: Timeline | None = None,
    ) -> None:
        self.route = route
        self.headers = headers
        self.body = body
        self.salt: Salt | None = None  # its team's, if there are teams
        self.rough_tokens = route.prompt_tokens(body)
        limit = route.token_limit(body) or route.default_limit or ANSWER_TOKENS
        self.answer_tokens = max(1, limit) if route.limit_keys else 0  # at most, or else likely
        self.demand = demand
        self.record = record or Record(route.path, client="")
        self.timeline = timeline or Timeline(self.record)
        self.stream = Stream(route, body, may_resume)
        # By role, since an engine that has refused to read a prompt may still answer it.
        self.tried: dict[Role, set[Engine]] = {Role.PREFILL: set(), Role.DECODE: set()}
        self.has_lost_an_engine = False  # that died or hung
        self.needs_new_connections = False
        self.is_wary = False  # of engines whose last leg failed
        self.vets_engines = False  # each must generate a token before it gets a leg
        self.blames: list[Callable[[], None]] = []  # which hold once the request gets output
        self.may_wait = True  # for room on the engines; not if it needs none
        self.was_admitted = False
        self.failed_moves: list[Engine] = []  # where its stream was to go
        self.moves_from = 0.0  # until then, its stream is left where it is
        self.share = NO_SHARE
        self.crossing: Crossing | None = None  # if the last leg that gave output had a ticket
        # Of an answer that is no stream: as its client is told, and as its engine counted.
        self.usage: Usage | None = None
        self.leg_usage: Usage | None = None
        self.unseen_tokens = 0  # that its engine has likely written, while it has neither

    @functools.cached_property
    def victim(self) -> Victim:
        return Victim()

    def likeness(self) -> int:
        """Equal for one team's requests that differ only in spacing, key order and incidentals."""
        keys = sorted(self.body.fields.keys() - _INCIDENTAL_KEYS)
        data = self.body.only(keys).splice({}).translate(None, _SPACING)
        return xxhash.xxh3_64_intdigest(f"{self.record.team} {self.route.path}".encode() + data)
