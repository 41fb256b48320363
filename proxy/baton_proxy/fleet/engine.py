"""One vLLM server, or one of its data-parallel ranks, as this proxy replica sees it."""

import logging
import time
from collections.abc import Callable, Sequence
from enum import Enum
from typing import Any

import msgspec
import xxhash

from baton_connector.wire.address import Address
from baton_connector.wire.traits import Traits
from baton_proxy.fleet.control import Control
from baton_proxy.fleet.identity import Identity
from baton_proxy.fleet.report import Report
from baton_proxy.fleet.workload import Workload
from baton_proxy.upstream.endpoint import Endpoint

logger = logging.getLogger(__name__)

NOT_PROBED = "not probed yet"

_MAX_ERRORS_IN_A_ROW = 3  # one or two may be the requests' own fault
_MAX_BACK_OFF_SECS = 30
_NO_TICKET_SECS = 300
_OUT_SECS = 0.2  # its last tokens may arrive after its death is known


class Role(str, Enum):
    PREFILL = "prefill"
    DECODE = "decode"


class NoRole(str, Enum):
    BOTH = "both"  # the proxy decides, request by request


BOTH = NoRole.BOTH
Pool = Role | NoRole
POOLS: tuple[Pool, ...] = (*Role, BOTH)


KV_ROLES: dict[Pool, str] = {
    Role.PREFILL: "kv_producer",
    Role.DECODE: "kv_consumer",
    BOTH: "kv_both",
}


def started_for(report: Report | None) -> Pool | None:
    """Return the pool that an engine was started for, or None if its metrics do not say."""
    return next((pool for pool in POOLS if report and KV_ROLES[pool] == report.kv_role), None)


def read_pool(name: str) -> Pool:
    """Return the pool of that name, or raise `ValueError`."""
    return BOTH if name == BOTH.value else Role(name)


class Wait(msgspec.Struct, frozen=True):
    """A leg that is open on an engine."""

    since: float
    prompt_tokens: int  # what the engine may have to prefill before it answers
    is_last_chance: bool = False  # its request has lost a leg already
    unseen_tokens: int = 0  # tokens that it may generate before it sends any
    is_running: bool = False  # it has had output, so it waits for no slot
    is_early: bool = False  # it waits for another engine's prefill, so its silence tells nothing


class Engine(Endpoint):
    """An engine, identified by its URL. Its role for a request is in that request's seat."""

    def __init__(self, url: str, role: Pool, name: str = "") -> None:
        super().__init__(url, name)
        self.order = xxhash.xxh3_64_intdigest(self.name)  # which all replicas agree on
        self.siblings: list[Engine] = [self]  # the ranks of its deployment, which fail together
        self.roles: set[Pool] = {role}  # what it can do: the pools that it is in
        self.draining: set[Pool] = set()  # of those, the ones that it is leaving
        self.is_healthy = False
        self.on_ready: Sequence[Callable[[Engine], None]] = ()
        self.on_lost: Sequence[Callable[[Engine], None]] = ()
        self.problem: str | None = NOT_PROBED
        self.identity = Identity()
        self.models = {}
        self.load = 0  # the requests of all linked replicas that hold a seat on it
        self.loads = dict.fromkeys(Role, 0)  # the same, by the seats' roles
        self.foreign_loads = dict.fromkeys(Role, 0)  # the other replicas' part of those
        self.foreign_legs = 0  # that they have open on it
        self.leases = 0  # requests prefilled here whose KV is still being transferred
        self.work = Workload()
        self.system_fingerprint: str | None = None  # once it has been asked for that
        self.release: tuple[int, ...] | None = None  # of its vLLM, likewise
        self.lends_from = 0.0  # it gave no ticket, so until then it is assumed to have no connector
        self.control = Control()
        # These are kept when it turns unhealthy, so that the streams that it still has can move.
        self.signed_addresses: Sequence[str] = ()  # empty unless others may fetch from its cache
        self.was_stopped = False  # it was told to stop or sleep, which is no request's doing
        self._out_at = 0.0
        self.waits: dict[object, Wait] = {}  # by leg, oldest first
        self.backed_off_until = 0.0  # until then it gets legs only if its whole pool is backed off
        self._is_silent = False  # that is why it is backed off, so an answer ends it
        self.answered_at = 0.0  # when it last gave a client output, since it became healthy
        self.suspect_since = 0.0  # since when its legs have been failing, whoever is at fault
        self._errors_in_a_row = 0  # on requests that were then served

    def __str__(self) -> str:
        roles = " and ".join(role.value for role in Role if role in self.roles)
        return f"{'two-way' if BOTH in self.roles else roles} engine {self.url}"

    @property
    def name(self) -> bytes:
        """What it is hashed by, which stays the same when a server's first rank gets a number."""
        return b"%b@%d" % (self.netloc, self.dp_rank) if self.dp_rank else self.netloc

    @property
    def server(self) -> str:
        """Names its pod or container. Ranks that have ports of their own count up from one."""
        report = self.identity.report if self.dp_rank is None else None
        return str(Address(self.host, self.port - (report.rank if report else 0)))

    @property
    def deployment(self) -> str:
        """Names the ranks that were started together, which may be on several machines."""
        return (self.last_traits and self.last_traits.step_group) or self.server

    @property
    def port_mates(self) -> list["Engine"]:
        """Itself and the other ranks behind its port."""
        return [each for each in self.siblings if each.server_url == self.server_url]

    @property
    def role(self) -> Role:
        """The role a policy assumes if `Demand` names none. One with both counts as decode."""
        return Role.PREFILL if self.roles == {Role.PREFILL} else Role.DECODE

    @property
    def is_draining(self) -> bool:
        return self.draining >= self.roles

    @property
    def takes_requests(self) -> bool:
        return self.is_healthy and not self.is_draining

    @property
    def all_load(self) -> int:
        """The number of requests on it, including other callers' that its metrics show."""
        return self.load + self.work.others

    @property
    def known_legs(self) -> int:
        """The number of requests in its metrics that are not other callers'."""
        return len(self.waits) + self.probes + self.foreign_legs

    @property
    def is_idle(self) -> bool:
        """Whether no known request would notice if it stopped."""
        return not (self.load or self.leases)

    @property
    def traits(self) -> Traits | None:
        return self.work.report.traits if self.work.report else None

    @property
    def last_traits(self) -> Traits | None:
        return self.identity.report.traits if self.identity.report else None

    @property
    def role_mismatch(self) -> str | None:
        """The reason why the role it was started with does not suit its pool, or None."""
        if (own := started_for(self.work.report)) in (None, BOTH, *self.roles) or own is None:
            return None
        pool = next(iter(self.roles))
        named = "--engine" if pool is BOTH else f"--{pool.value}"
        return (
            f"it was started as a {own.value} engine, but is named with {named}, so KV cannot "
            f"cross; name it with --{own.value}, or start it with --role {pool.value}"
        )

    @property
    def honours_seeds(self) -> bool:
        """Whether it samples by a request's seed, as vLLM does unless its traits say otherwise."""
        return self.traits is None or self.traits.honours_seeds

    @property
    def readmits(self) -> bool:
        return self.traits is not None and self.traits.readmits

    @property
    def fetches(self) -> bool:
        report = self.work.report
        return report is not None and report.traits is not None and report.traits.fetches

    @property
    def streams_while_out(self) -> bool:
        """Whether it still sends tokens while unhealthy: it is shutting down, and not dead."""
        return not self.is_healthy and self.token_at > self._out_at + _OUT_SECS

    @property
    def is_suspect(self) -> bool:
        return self.suspect_since > 0

    @property
    def keeps_erring(self) -> bool:
        return self._errors_in_a_row >= _MAX_ERRORS_IN_A_ROW

    @property
    def models(self) -> dict[str, dict[str, Any]]:
        """The model cards from its `/v1/models`, by id."""
        return self._models

    @models.setter
    def models(self, cards: dict[str, dict[str, Any]]) -> None:
        self._models = cards
        self.identity.note_model_cards(cards)
        sizes = (card.get("max_model_len") for card in cards.values())
        # The most that a prompt and its answer may come to, if it says.
        self.context_tokens = max((size for size in sizes if isinstance(size, int)), default=None)

    @property
    def first_model(self) -> str | None:
        """The model that it takes a request to be for, if that names none."""
        return next(iter(self._models), None)

    def does_better(self, failing: "Engine") -> bool:
        """Whether it is sounder than `failing`: not suspect, or it answered while that failed."""
        return not self.is_suspect or self.answered_at > failing.suspect_since > 0

    def is_adapter(self, model: str | None) -> bool:
        return bool(self.models.get(model or "", {}).get("parent"))

    def takes(self, role: Pool) -> bool:
        """Whether it is given new legs of that role, or as a member of that pool."""
        roles = self.roles - self.draining if self.draining else self.roles
        return self.is_healthy and (role in roles or BOTH in roles)

    def load_in(self, pool: Pool) -> int:
        return self.load if pool is BOTH else self.loads[pool]

    def own_load_in(self, pool: Pool) -> int:
        foreign = self.foreign_loads
        return self.load_in(pool) - (sum(foreign.values()) if pool is BOTH else foreign[pool])

    def is_done_with(self, role: Pool) -> bool:
        """Whether no known request would notice if it left that pool."""
        if self.roles == {role}:
            return self.is_idle
        if role is BOTH:  # it stays in the fleet, and its legs with it
            return True
        return not (self.loads[role] or (role is Role.PREFILL and self.leases))

    def note_report(self, report: Report, own_legs: int) -> None:
        had_mismatch = self.role_mismatch
        self.identity.note_report(report)
        self.signed_addresses = (
            report.signed_addresses if report.traits and report.traits.lends_cache else ()
        )
        self.work.note(report, own_legs, may_prefill=BOTH in self.roles)
        if self.role_mismatch and not had_mismatch:
            logger.error("%s: %s", self, self.role_mismatch)

    def note_answer(self) -> None:
        self._errors_in_a_row, self.suspect_since = 0, 0.0
        self.progress_at = self.answered_at = time.monotonic()
        if self._is_silent:
            self.back_off(0)

    def suspect(self) -> None:
        self.suspect_since = self.suspect_since or time.monotonic()

    def note_error(self) -> None:
        self._errors_in_a_row += 1
        if self.keeps_erring:  # though it may pass every probe
            self.back_off(min(self._errors_in_a_row, _MAX_BACK_OFF_SECS))

    def note_ticket(self, has_ticket: bool, address: Address | None = None) -> None:
        self.lends_from = 0.0 if has_ticket else time.monotonic() + _NO_TICKET_SECS
        self.control.learn([address] if address else ())

    def back_off(self, secs: float, is_silent: bool = False) -> None:
        self.backed_off_until, self._is_silent = time.monotonic() + secs, is_silent

    def mark_healthy(self, models: dict[str, dict[str, Any]]) -> None:
        was_healthy = self.is_healthy
        self.is_healthy, self.problem, self.models = True, None, models
        self.was_stopped = False
        if self.work.report is None:  # it may be another process by now
            self.signed_addresses = ()
            self.identity.note_report(None)
        if not was_healthy:
            logger.info("%s is ready", self)
            for listener in self.on_ready:
                listener(self)

    def mark_unhealthy(self, problem: str, was_stopped: bool = False) -> None:
        self.was_stopped |= was_stopped
        if problem != self.problem:
            level = logging.WARNING if self.is_healthy else logging.INFO
            logger.log(level, "%s is out: %s", self, problem)
        # It may come back as a new process, with a new control port, cache and weights.
        was_healthy = self.is_healthy
        self.is_healthy, self.problem = False, problem
        self.control.is_known, self.answered_at, self.lends_from = False, 0.0, 0.0
        self.system_fingerprint = self.release = None
        self._out_at = time.monotonic() if was_healthy else self._out_at
        self.work.reset()
        for listener in self.on_lost if was_healthy else ():
            listener(self)
