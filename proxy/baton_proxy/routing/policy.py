"""Defines the policy interface. Each module of `policies` has one such class, named `Policy`."""

import importlib
import pkgutil
from collections.abc import Mapping, Sequence
from typing import NamedTuple, Protocol

import msgspec

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.identity import Model
from baton_proxy.routing import policies
from baton_proxy.routing.prompt import Prompt

DEFAULT_POLICY = "cache_aware"  # the scheduler's own choice, which no policy narrows


class Fetch(NamedTuple):
    """The KV that an engine would fetch from another's cache before it prefills the rest."""

    holder: Engine
    tokens: int
    secs: float  # that it is expected to take
    patience_secs: float
    is_move: bool = False  # the holder still runs the request


class Demand(msgspec.Struct, frozen=True):
    """What a policy may know of a request."""

    model: str | None
    session_id: bytes | None
    prompt: Prompt | None = None  # on the routes that generate
    is_split: bool = False
    # The proxy fills in the rest.
    now: float = 0.0
    tokens: int = 0  # of the prompt; an estimate
    missing: Mapping[Engine, int] = {}  # uncached tokens, on the engines that have any cached
    role: Role | None = None  # of the seat that an engine is chosen for
    answer_tokens: int = 0  # its limit, or else a guess
    is_stream: bool = False
    since: float = 0.0  # when its TTFT began to count
    is_late: bool = False  # it has been put behind those that can still meet their TTFT target
    may_wait: bool = True
    priority: int = 0  # the lowest goes first
    first_token_secs: float | None = None  # its team's own TTFT and ITL targets, if any
    token_gap_secs: float | None = None
    is_retry: bool = False
    fetches: Mapping[Engine, Fetch] = {}  # by fetching engine; `missing` is what they leave
    pinned_model: Model | None = None  # once the client has any of the answer
    heeds_rank: bool = True  # or any rank behind the chosen engine's port may run it

    def uncached(self, engine: Engine) -> int:
        return min(self.missing.get(engine, self.tokens), self.tokens)

    def fetch_secs(self, engine: Engine) -> float:
        return self.fetches[engine].secs if engine in self.fetches else 0.0


class Policy(Protocol):
    """Chooses an engine, in place of the scheduler's own choice."""

    def choose(self, engines: Sequence[Engine], demand: Demand) -> Engine:
        """Pick one of `engines`, which are healthy, of one pool, and at least one."""


def policy_names() -> list[str]:
    return sorted(
        [DEFAULT_POLICY, *(each.name for each in pkgutil.iter_modules(policies.__path__))]
    )


def make_policy(name: str) -> Policy | None:
    """Return the policy of that name, or None for the default."""
    module = name.strip().lower().replace("-", "_")
    if module not in policy_names():
        raise ValueError(f"there is no policy {name!r}; choose from {', '.join(policy_names())}")
    if module == DEFAULT_POLICY:
        return None
    policy: Policy = importlib.import_module(f"{policies.__name__}.{module}").Policy()
    return policy
