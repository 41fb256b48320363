"""Finds the engines that may take a job, whatever that would cost."""

from collections.abc import Collection, Iterable, Sequence
from operator import attrgetter

from msgspec import Struct

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.fleet.identity import Model
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.unsplit import Unsplit
from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.job import Placement
from baton_proxy.scheduler.prefixes.index import Hit
from baton_proxy.scheduler.queue.reservation import Need
from baton_proxy.scheduler.world import World

# Each job looks at every engine with these, which keep that loop in C.
_CONTEXT_TOKENS, _BACKED_OFF_UNTIL = attrgetter("context_tokens"), attrgetter("backed_off_until")


class Context(Struct):
    """One try at placing a job, which all the steps of that try share."""

    world: World
    entry: Entry
    now: float
    role: Role  # the pool of `decodes`
    decodes: Sequence[Engine]  # with or without room
    has_two_way: bool
    has_targets: bool  # latency targets decide
    prefills: Sequence[Engine] = ()  # that may take a prefill leg
    unsplit: Unsplit | None = None  # why there are none, if the job could be split
    above: Need | None = None  # the room that higher priorities need
    hits: dict[Engine, Hit] = {}  # on the engines that are costed


def serving(
    fleet: Fleet, role: Role, model: str | None, pinned: Model | None, tried: Collection[Engine]
) -> list[Engine]:
    """Return the engines that take legs of a role for a model, with the `pinned` weights."""
    engines = fleet.candidates(role, model, tried)
    if pinned is None:
        return engines
    return [engine for engine in engines if pinned.is_same(engine.identity.model(model))]


def candidates(world: World, entry: Entry, now: float) -> Context | None:
    """Begin a try with a job's candidates, or return None if no engine can decode it."""
    fleet, job, demand = world.fleet, entry.job, entry.demand
    for role in job.roles:
        tried = job.tried.get(role, ())
        decodes = serving(fleet, role, demand.model, demand.pinned_model, tried)
        if job.ticket_of is not None:
            decodes = [*world.pairs.partnered(decodes, [job.ticket_of])]
        if decodes:
            break
    else:
        return None
    if demand.prompt is not None:
        decodes = _usable(decodes, entry.tokens + demand.answer_tokens, now)
        # Beyond the context it is refused, and should not count as more than can be served.
        entry.tokens = min(entry.tokens, decodes[0].context_tokens or entry.tokens)
    has_two_way = bool(fleet.pool(BOTH)) and any(BOTH in engine.roles for engine in decodes)
    has_targets = has_two_way or world.rules.targets_of(entry.model) is not None
    context = Context(world, entry, now, role, decodes, has_two_way, has_targets)
    if demand.is_split and role is Role.PREFILL:
        context.unsplit = Unsplit.NO_DECODE_ENGINE
    elif demand.is_split:
        tried, prefills = job.tried.get(Role.PREFILL, ()), decodes
        # If all are two-way and usable, a large fleet is saved a second pass.
        if tried or not len(fleet.pool(BOTH)) == len(fleet) == len(decodes):
            prefills = serving(fleet, Role.PREFILL, demand.model, demand.pinned_model, tried)
            prefills = _usable(prefills, entry.tokens + 1, now)
        if has_two_way:
            prefills = [engine for engine in prefills if engine.lends_from <= now]
        context.prefills = preferred(prefills, job.shunned.get(Role.PREFILL))
        context.unsplit = None if prefills or has_two_way else Unsplit.NO_PREFILL_ENGINE
    return context


def chosen(world: World, entry: Entry, placement: Placement, now: float) -> Context:
    """Return the context of a job whose engines another replica has chosen."""
    decode, prefill, fetch = placement.decode, placement.prefill, placement.fetch
    entry.tokens = min(entry.tokens, decode.context_tokens or entry.tokens)
    has_two_way, prefills = BOTH in decode.roles, [prefill] if prefill else []
    has_targets = has_two_way or world.rules.targets_of(entry.model) is not None
    context = Context(
        world, entry, now, placement.role, [decode], has_two_way, has_targets, prefills
    )
    engines = {decode, *prefills, fetch.holder if fetch else decode}
    context.hits = world.caches.find(engines, entry.demand)
    return context


def allows(context: Context, placement: Placement) -> bool:
    """Whether a placement that another replica has chosen is among a job's candidates."""
    decode, prefill = placement.decode, placement.prefill
    if placement.role is not context.role or decode not in context.decodes:
        return False
    if placement.fetch is not None and not context.world.rules.fetches:
        return False
    return prefill is None or prefill in context.world.pairs.partners(decode, context.prefills)


def lane(engines: Iterable[Engine], entry: Entry) -> int:
    """Return a number that is equal for the new jobs that the same engines can decode."""
    tokens, contexts = entry.tokens + entry.demand.answer_tokens, set(map(_CONTEXT_TOKENS, engines))
    return hash((entry.demand.model, sum(size < tokens for size in contexts if size)))


def preferred(engines: Sequence[Engine], shunned: Collection[Engine] | None) -> Sequence[Engine]:
    return [each for each in engines if each not in shunned] or engines if shunned else engines


def _usable(engines: list[Engine], tokens: int, now: float) -> list[Engine]:
    """Keep the engines whose context holds `tokens`, and of those the ones not backed off."""
    if len(engines) < 2:
        return engines
    least = min(filter(None, map(_CONTEXT_TOKENS, engines)), default=tokens)
    if tokens <= least and max(map(_BACKED_OFF_UNTIL, engines)) <= now:
        return engines
    if not (fitting := [each for each in engines if (each.context_tokens or tokens) >= tokens]):
        largest = max(each.context_tokens or 0 for each in engines)  # as `tokens` is an estimate
        fitting = [each for each in engines if each.context_tokens == largest]
    return [each for each in fitting if each.backed_off_until <= now] or fitting
