"""Takes events, and gives placements: the one object that decides for all requests.

A job's life is `submit`, then a decision from `decide`, then `note_prefilled` if it is split,
`note_sent`, `note_output` and `note_ended`. Nothing is told for each token. Call `decide` after any
event while jobs wait, and at `wake_at`. A job that another replica has placed begins with
`note_placed` instead.
"""

import logging
import math
from itertools import islice

from baton_proxy.fleet.engine import BOTH, Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.scheduler.books import Books, Seat
from baton_proxy.scheduler.entry import Entry
from baton_proxy.scheduler.estimates.traffic import Traffic
from baton_proxy.scheduler.job import Job, Outcome, Placement, Reason, Refusal, WaitedFor
from baton_proxy.scheduler.placement.filters import Context, allows, candidates, chosen, lane
from baton_proxy.scheduler.placement.pick import Picking, Wait, count_in
from baton_proxy.scheduler.queue.reservation import PriorityReservation
from baton_proxy.scheduler.queue.waiting import Waiting
from baton_proxy.scheduler.rank import Rank
from baton_proxy.scheduler.tuning import ANSWER_TOKENS, MAX_PATIENCE_SECS, PATIENCE
from baton_proxy.scheduler.world import Rules, World

logger = logging.getLogger(__name__)

# These bound the CPU time that waiting jobs take. The first few are tried again when what they lack
# comes free, and each of the others when its own wait should be over.
_EAGER_FOR_RANK, _EAGER_FOR_ROOM = 2, 8
_MOST_TRIED, _MOST_SEEN = 64, 256
_LEAST_WAKE_SECS, _MOST_LOOK_SECS = 0.02, 0.5
_MAX_MODELS = 1024


class Scheduler:
    def __init__(self, fleet: Fleet, rules: Rules) -> None:
        self.fleet, self.world = fleet, World(fleet, rules)
        self.waiting = Waiting(self._refuse)
        self.traffics: dict[str | None, Traffic] = {}  # by model
        self.wake_at = math.inf
        self.tries = 0  # at placing a job, which is where its CPU time goes
        self.last_waits: dict[str | None, Wait] = {}  # by model
        self._entries: dict[Job, Entry] = {}
        self._books: dict[Job, Books] = {}  # of those that are placed
        self._reservations: dict[str | None, PriorityReservation] = {}  # by model
        self._fresh: list[Entry] = []  # submitted since the last `decide`
        self._decided: list[Job] = []
        # Since the last `decide`: the ranks on which a prefill or an answer has ended.
        self._relieved: set[Rank] = set()
        self._has_new_room = False

    def min_prefill_tokens(self, model: str | None) -> int:
        """Return the fewest uncached tokens worth a split, or 0 where the targets decide."""
        rules = self.world.rules
        has_two_way = any(model is None or model in each.models for each in self.fleet.pool(BOTH))
        has_targets = rules.targets or (
            rules.model_targets and rules.targets_of(self.base_of(model))
        )
        return 0 if has_two_way or has_targets else rules.min_prefill_tokens

    def submit(self, job: Job, now: float, advice: Placement | None = None) -> None:
        """Take a job. If it need not wait, it has its `decision` on return.

        That is the `advice` of another replica, unless this one knows that it cannot be followed.
        """
        entry = self._enter(job, now)
        if advice and (context := candidates(self.world, entry, now)) and allows(context, advice):
            self._follow(entry, advice, now)
            return
        is_first = not (job.demand.may_wait and self.waiting.length(entry.model))
        if is_first and self._try_safely(entry, now) is None:
            return
        if not is_first and (wait := self.last_waits.get(entry.model)):
            job.waited_for = wait.cause  # as those ahead of it do, until it has been tried itself
        entry.lane = lane(self.world.ranks, entry)
        self.waiting.add(entry, now)
        self._fresh.append(entry)

    def decide(self, now: float) -> list[Job]:
        """Place what can be placed. Return the jobs that have a new `decision`."""
        if self.waiting.lines:
            self.wake_at = now + _MOST_LOOK_SECS
            for model in list(self.waiting.lines):
                if self._serve(model, now):  # models can share an engine, so they take turns too
                    self.waiting.lines[model] = self.waiting.lines.pop(model)
            # However far back these are, they may have engines of their own.
            kept = self.world.kept.values()
            keepers = [each for each in kept if each.look_at <= now or self._has_new_room]
            for entry in [*keepers, *(each for each in self._fresh if not each.is_counted)]:
                if entry.queued_at is not None:
                    self._try_safely(entry, now)
            self._fresh.clear()
            next_at = self.waiting.keep_bounds(self._running, now)
            self.wake_at = min(self.wake_at, next_at) if self.waiting else next_at
        self._relieved.clear()
        decided, self._decided, self._has_new_room = self._decided, [], False
        return decided

    def note_placed(self, job: Job, placement: Placement, now: float) -> None:
        self._follow(self._enter(job, now), placement, now)

    def note_prefilled(self, job: Job, outcome: Outcome | None, now: float) -> None:
        """Note that a prefill leg has ended, with no `outcome` if it failed."""
        self._relieve(self._books[job].prefill)
        self._books[job].end_prefill_leg(outcome, now)

    def note_sent(self, job: Job, has_ticket: bool, now: float) -> None:
        """Note that a decode leg was sent, and again once an early one's prefill has ended."""
        self._books[job].send(has_ticket, now)

    def note_output(self, job: Job, now: float) -> None:
        self._relieve(self._books[job].decode, frees_room=False)
        self._books[job].begin_output(now)

    def note_ended(self, job: Job, outcome: Outcome | None, now: float) -> None:
        """Note the end of a job in any state. Each job that is submitted must end once."""
        entry, demand = self._entries.pop(job), job.demand
        if demand.may_wait:
            self._reservations[entry.model].note_end(demand.priority)
        if entry.queued_at is not None:
            self._has_new_room |= entry in self.world.kept.values()
            self._release(entry)
            self.waiting.remove(entry)
        if (books := self._books.pop(job, None)) is None:
            return
        self._relieve(books.decode)
        if outcome and outcome.output_tokens and (line := self.waiting.lines.get(entry.model)):
            tokens = outcome.prompt_tokens + outcome.output_tokens
            line.charge(demand.priority, job.party.team, tokens - job.charge)
        if outcome and (has_missed := books.has_missed(outcome)) is not None:
            self.traffics[entry.model].note_stream(has_missed, now)
        if steps := books.end(outcome, now):
            self.traffics[entry.model].note_answer(entry.tokens, demand.answer_tokens, steps)

    def note_report(self, engine: Engine, now: float) -> None:
        """Note that an engine has a new report."""
        if (report := engine.work.report) is None or (rank := self.world.ranks.get(engine)) is None:
            return
        self.world.pairs.note_report(engine, report)
        self.world.adopt(engine)
        self.world.note_load(engine, now)
        room = engine.work.others, engine.work.slots, round((report.kv_usage or 0) * 10)
        self._has_new_room |= rank.room != room
        rank.room = room
        traffic, guard = self.traffics.get(engine.first_model), None
        if self.world.rules.targets_of(engine.first_model) or BOTH in engine.roles:
            guard = self.world.targets(engine.first_model).token_gap_secs, 0
        steps = (traffic and traffic.per_request(traffic.steps)) or ANSWER_TOKENS
        rank.note_report(report, guard, steps * rank.step_secs(rank.batch), now)

    def likely_output(self, job: Job, now: float) -> int:
        """Estimate the decode steps that a job has had, for an answer that no events show."""
        return self._books[job].likely_output(now) if job in self._books else 0

    def _enter(self, job: Job, now: float) -> Entry:
        demand, model, tokens = job.demand, self.base_of(job.demand.model), job.demand.tokens
        if (traffic := self.traffics.get(model)) is None:
            traffic = self.traffics[model] = Traffic(now)
            self._reservations[model] = PriorityReservation()
        if (prompt := demand.prompt) is not None:
            self.world.caches.estimate(prompt, demand.model)
            tokens = tokens or prompt.tokens + prompt.output_tokens
        usual = self.world.targets(model)
        ttft_secs = demand.first_token_secs or usual.first_token_secs
        itl_secs = demand.token_gap_secs or usual.token_gap_secs
        due_at = demand.since + ttft_secs + min(PATIENCE * ttft_secs, MAX_PATIENCE_SECS)
        steps = traffic.answer_steps(tokens, demand.answer_tokens)
        entry = Entry(job, demand, model, tokens, steps, ttft_secs, itl_secs, due_at)
        self._entries[job] = entry
        if demand.may_wait:
            self._reservations[model].note_arrival(demand.priority, tokens, now)
        return entry

    def _follow(self, entry: Entry, placement: Placement, now: float) -> None:
        """Keep the books of another replica's choice, and learn from it as from one's own."""
        context = chosen(self.world, entry, placement, now)
        (traffic := self.traffics[entry.model]).fold(self.waiting.length(entry.model), now)
        count_in(traffic, context)
        entry.job.decision, self._books[entry.job] = placement, Books(context, placement)

    def _serve(self, model: str | None, now: float) -> int:
        """Try a model's waiting jobs in order. One that must wait is passed over."""
        passed: set[Entry] = set()
        full: set[int] = set()  # the lanes whose engines were found to be full
        served = 0
        while len(passed) + served < _MOST_TRIED:
            for entry in islice(self.waiting.lines[model].in_order(now), _MOST_SEEN):
                if entry not in passed and entry.lane not in full:
                    if entry.look_at <= now or self._may_fit(entry, len(passed)):
                        break
                    self.wake_at = min(self.wake_at, entry.look_at)
            else:
                return served
            if (wait := self._try_safely(entry, now)) is None:
                served += 1
            elif not wait.is_late:
                passed.add(entry)
                if wait.is_full and not (entry.demand.is_retry or any(entry.job.tried.values())):
                    full.add(entry.lane)
        self.wake_at = now + (0.0 if served else _LEAST_WAKE_SECS)
        return served

    def _may_fit(self, entry: Entry, passed: int) -> bool:
        """Whether something that a job lacks has come free since the last `decide`."""
        if entry.awaited is None:
            return self._has_new_room and passed < _EAGER_FOR_ROOM
        return passed < _EAGER_FOR_RANK and any(
            not (rank.prefills or (rank.guards and rank is not entry.awaited))
            for rank in self._relieved
        )

    def _try_safely(self, entry: Entry, now: float) -> Wait | None:
        """Try a job. A fault in that, as in a user's policy, must not hold up any other job."""
        self._release(entry)
        self.tries += 1
        try:
            return self._try(entry, now)
        except Exception:
            logger.exception("a request could not be placed")
            self._refuse(entry, Refusal(Reason.NO_ENGINE))
            return None

    def _try(self, entry: Entry, now: float) -> Wait | None:
        """Place a job, or refuse it if it has no engine. Otherwise return why it waits."""
        demand, is_queued = entry.demand, entry.queued_at is not None
        if (context := candidates(self.world, entry, now)) is None:
            self._refuse(entry, Refusal(Reason.NO_ENGINE))
            return None
        if demand.may_wait and not demand.is_retry:
            context.above = self._reservations[entry.model].above(demand.priority, now)
        others = self.waiting.length(entry.model) - (1 if is_queued else 0)
        (traffic := self.traffics[entry.model]).fold(others, now)
        verdict = (picking := Picking(context)).pick(traffic, others)
        if isinstance(verdict, Wait):
            self._hold(context, verdict)
            return verdict
        entry.job.decision = picking.placement(verdict)
        self._books[entry.job] = Books(context, entry.job.decision)
        if is_queued:
            self.waiting.remove(entry, ends_turn=True)
            self._decided.append(entry.job)
        return None

    def _hold(self, context: Context, wait: Wait) -> None:
        """Set aside what a job waits for, and choose when to try it again."""
        entry, now, kept = context.entry, context.now, self.world.kept
        self.last_waits[entry.model], entry.awaited = wait, wait.rank
        entry.job.waited_for = wait.cause or entry.job.waited_for
        is_starved = wait.cause is WaitedFor.MEMORY and now >= entry.due_at
        if wait.is_late:
            entry.is_late = True
            if entry.queued_at is not None:
                self.waiting.lines[entry.model].set_back(entry)
        elif is_starved and kept.keys().isdisjoint(context.decodes):
            # One engine's memory comes free for an overdue job, which smaller ones would starve.
            kept[min(context.decodes, key=lambda engine: engine.work.tokens)] = entry
        if wait.rank is not None and not entry.is_late:
            wait.rank.bookings[entry] = entry.place, wait.prefill_secs
        # Often enough that it can still do otherwise before it is late.
        left_secs = entry.ttft_secs if entry.is_late else entry.demand.since + entry.ttft_secs - now
        look_secs = min(wait.secs, abs(left_secs) / 4, _MOST_LOOK_SECS)
        entry.look_at = now if wait.is_late else now + max(look_secs, _LEAST_WAKE_SECS)
        self.wake_at = min(self.wake_at, entry.look_at)

    def _relieve(self, seat: Seat | None, frees_room: bool = True) -> None:
        if seat is not None and self.waiting.lines:
            self._relieved.add(seat.rank)
            self._has_new_room |= frees_room

    def _release(self, entry: Entry) -> None:
        """Take back what was set aside for a job while it waited."""
        if entry.awaited is not None:
            entry.awaited.bookings.pop(entry, None)
        for engine in [engine for engine, keeper in self.world.kept.items() if keeper is entry]:
            del self.world.kept[engine]

    def _refuse(self, entry: Entry, refusal: Refusal) -> None:
        self._release(entry)
        entry.job.decision = refusal
        if entry.queued_at is not None:
            self.waiting.remove(entry)
            self._decided.append(entry.job)

    def _running(self, model: str | None) -> int:
        engines = self.fleet.candidates(Role.DECODE, model, ())
        if not engines:
            return sum(engine.load for engine in self.fleet)
        return sum(engine.loads[Role.DECODE] for engine in engines)

    def base_of(self, model: str | None) -> str | None:
        """Return the name under which a model, its aliases and its adapters share a queue."""
        if model is not None and model in self.traffics:
            return model
        serving = (each for each in self.world.ranks if not model or model in each.models)
        base = next((each.first_model for each in serving if each.models), None)
        return base if base in self.traffics or len(self.traffics) < _MAX_MODELS else None
