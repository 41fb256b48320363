"""Measures how close a pool is to its capacity."""

from collections.abc import Iterable
from typing import NamedTuple

from baton_proxy.fleet.engine import BOTH, Engine, Pool, Role
from baton_proxy.settings import Targets


class Pressure(NamedTuple):
    engines: int  # that take requests, with the ranks of a server as one
    busy: float  # 0 to 1
    waiting: float  # requests that more engines would start sooner


class Reach(NamedTuple):
    """How a model's recent traffic has fared."""

    has_traffic: bool = False  # enough to size a fleet by
    is_on_target: bool | None = None  # None if too few streams tell
    idle: Targets | None = None  # what idle engines would give it, if that misses a target


def pressure(pool: Iterable[Engine], role: Pool, queued: int) -> Pressure:
    """Measure a pool's load, given the `queued` requests that wait in the proxy for it."""
    engines = [engine for engine in pool if engine.takes(role)]
    busy = sum(busy_share(each, role) for each in engines) / len(engines) if engines else 0.0
    return Pressure(servers(engines), busy, queued + sum(_waiting(each, role) for each in engines))


def servers(engines: Iterable[Engine]) -> int:
    return len({engine.server for engine in engines})


def busy_share(engine: Engine, role: Pool) -> float:
    """Return how full an engine is. Any prefill fills it; decodes fill its slots or KV memory."""
    if role is Role.PREFILL:
        return float(engine.all_load > 0)
    if role is BOTH and engine.work.is_prefilling:
        return 1.0
    work = engine.work
    slots = engine.all_load / work.slots if work.slots else 0.0
    return min(1.0, max(slots, (work.report and work.report.kv_usage) or 0.0))


def _waiting(engine: Engine, role: Pool) -> int:
    if role is Role.PREFILL:  # its own count misses those that came during a step
        return max(0, engine.all_load - 1)
    return engine.work.report.blocked if engine.work.report else 0
