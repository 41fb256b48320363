"""A seat is a request's place on an engine. It accounts for the load while it is held."""

from collections.abc import Callable

from baton_proxy.fleet.activity import StreamTarget
from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.routing.cache.caches import Caches, Claim
from baton_proxy.routing.policy import Demand, Fetch
from baton_proxy.routing.targets.traffic import Traffic

ANSWER_TOKENS = 256  # assumed of each answer, until its engine reports what it holds
_KEPT_ANSWER_TOKENS = 32  # a shorter answer is not worth remembering for the next turn


class Seat:
    """A place on an engine, which counts as its load until it is left.

    Its role is what the engine was chosen to do.
    """

    __slots__ = ("_held", "engine", "role")

    def __init__(self, engine: Engine, role: Role) -> None:
        self.engine = engine
        self.role = role
        self._held = True
        engine.load += 1
        engine.loads[role] += 1

    def leave(self) -> None:
        if self._held:
            self._held = False
            self.engine.load -= 1
            self.engine.loads[self.role] -= 1
            self._give_back()

    def _give_back(self) -> None:
        pass


class AnswerSeat(Seat):
    """A seat on the engine that decodes the answer, and prefills too if the request is unsplit."""

    __slots__ = (
        *("_caches", "_claim", "_clock", "demand", "_has_output", "_is_unsplit", "_on_leave"),
        *("_sent_at", "_tokens", "_traffic", "why", "output_tokens"),
    )

    def __init__(
        self,
        engine: Engine,
        demand: Demand,
        caches: Caches,
        on_leave: Callable[[], None],
        clock: Callable[[], float],
        traffic: Traffic | None,
    ) -> None:
        """Take the seat. `traffic` learns the answer's length, and is None without a prompt."""
        super().__init__(engine, demand.role or Role.DECODE)
        self.demand, self._caches, self._on_leave = demand, caches, on_leave
        self._clock, self._traffic = clock, traffic
        self._tokens = min(demand.tokens + ANSWER_TOKENS, engine.work.cache_tokens)
        self._sent_at: float | None = None
        self.why: str | None = None  # the planner's reason, if the latency targets decided
        self.output_tokens = 0  # of the whole answer; set it before the seat is left
        self._claim: Claim | None = None
        self._is_unsplit = self._has_output = False
        engine.work.tokens += self._tokens
        target = StreamTarget(demand.priority, demand.token_gap_secs)
        engine.activity.add_answer(self, demand.is_stream, demand.now, target)

    @property
    def fetch(self) -> Fetch | None:
        """The fetch that its engine is to make, if the request is unsplit and has one."""
        return self.demand.fetches.get(self.engine) if self._is_unsplit else None

    def take_prompt(self) -> None:
        """Make the request unsplit, so that this seat's engine does the prefill too."""
        engine, demand = self.engine, self.demand
        if demand.prompt is None or self._is_unsplit:
            return
        self._is_unsplit, tokens = True, demand.uncached(engine)
        engine.activity.add_prefill(self, tokens, self._clock(), is_seen=demand.is_stream)
        if BOTH in engine.roles:
            self._claim = self._caches.claim(engine, demand.prompt, _stored(demand, engine))

    def send(self) -> None:
        """Record that the leg was sent. One that began early calls again when its prefill ends."""
        if self._sent_at is None:
            self.engine.work.sent_tokens += self._tokens
        self._sent_at = self._clock()

    def likely_output(self) -> int:
        """Estimate the tokens generated so far, for an answer that is not streamed."""
        if self._sent_at is None:
            return 0
        activity, demand = self.engine.activity, self.demand
        secs = self._clock() - self._sent_at
        if self._is_unsplit:
            secs -= activity.prefill_times.at(demand.uncached(self.engine) or 1)
        return min(max(0, int(secs / activity.step_times.at(activity.batch))), demand.answer_tokens)

    def note_output(self) -> None:
        engine, demand, now = self.engine, self.demand, self._clock()
        activity, tokens = engine.activity, _stored(demand, engine)
        self._has_output = True
        if self._is_unsplit:
            activity.end_prefill(self, now, None if self.fetch else tokens)
            if demand.above is not None:  # the next request of its priority waits for this prefill
                self._on_leave()
        if demand.is_stream:
            activity.begin_stream(self, now)
            if not self._is_unsplit and self._sent_at is not None:
                activity.latency.handover.note(demand.tokens or 1, now - self._sent_at, now)
        if self._claim is not None:
            self._caches.settle(self._claim, was_computed=True)
            self._claim = None
        elif demand.prompt is not None and engine.is_healthy:
            self._caches.note_answering(engine, self.role, demand.prompt, tokens)

    def _give_back(self) -> None:
        engine, demand, now = self.engine, self.demand, self._clock()
        activity = engine.activity
        engine.work.tokens -= self._tokens
        activity.end_prefill(self, now)
        batch, steps = activity.batch, activity.end_answer(self, now)
        if self._sent_at is not None:
            engine.work.sent_tokens -= self._tokens
            if self._traffic is not None and self._has_output:
                if steps is None:
                    steps = (now - self._sent_at) / activity.step_times.at(batch)
                self._traffic.note_answer(demand.tokens, demand.answer_tokens, steps)
        if self._claim is not None:
            self._caches.settle(self._claim, was_computed=False)
        output = self.output_tokens if self._has_output and engine.is_healthy else 0
        if output >= _KEPT_ANSWER_TOKENS and demand.prompt is not None:
            self._caches.note_answering(engine, self.role, demand.prompt, output, output)
        self._on_leave()


class PrefillSeat(Seat):
    """A seat on a prefill engine. Its prompt counts as cached at once, so similar ones follow."""

    __slots__ = ("_caches", "_claim", "_clock", "_computed_tokens", "_on_leave", "demand", "fetch")

    def __init__(
        self,
        engine: Engine,
        demand: Demand,
        caches: Caches,
        on_leave: Callable[[], None],
        clock: Callable[[], float],
        is_indexed: bool = True,
    ) -> None:
        super().__init__(engine, Role.PREFILL)
        self.demand, self._caches, self._on_leave, self._clock = demand, caches, on_leave, clock
        self._computed_tokens: int | None = None
        self.fetch = demand.fetches.get(engine)
        tokens, prompt = demand.uncached(engine), demand.prompt if is_indexed else None
        engine.backlog.add(self, tokens, demand.now)
        engine.activity.add_prefill(self, tokens, demand.now)
        self._claim = caches.claim(engine, prompt, _stored(demand, engine)) if prompt else None

    def note_answer(self, prompt_tokens: int, cached_tokens: int | None) -> None:
        """Record the engine's own token counts, which are 0 and None if it gives none."""
        engine, demand = self.engine, self.demand
        self._computed_tokens = demand.uncached(engine)
        if demand.prompt is None or not prompt_tokens:
            return
        self._caches.count(demand.prompt, demand.model, prompt_tokens)
        if cached_tokens is not None:
            self._computed_tokens = max(0, prompt_tokens - cached_tokens)
            if self._claim and (known := self._claim.known) is not None and not self.fetch:
                cached = cached_tokens * demand.tokens // prompt_tokens  # in the estimate's scale
                self._caches.prefixes[self.role].correct(engine, known, cached)

    def _give_back(self) -> None:
        engine, now = self.engine, self._clock()
        timed = None if self.fetch else self._computed_tokens  # a fetch would skew the speed
        engine.backlog.remove(self, now, timed)
        engine.activity.end_prefill(self, now, timed)
        if self._claim is not None:
            self._caches.settle(self._claim, was_computed=self._computed_tokens is not None)
        self._on_leave()


def _stored(demand: Demand, engine: Engine) -> int:
    """Count the tokens that a prompt adds to an engine's cache."""
    fetch = demand.fetches.get(engine)
    return demand.uncached(engine) + (fetch.tokens if fetch else 0)
