"""Enters each event of a placed job in the books of its ranks and caches, and learns from it."""

import math

from msgspec import Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.scheduler.job import Outcome, Placement
from baton_proxy.scheduler.placement.filters import Context
from baton_proxy.scheduler.prefixes.index import Hit, Visit
from baton_proxy.scheduler.rank import Answer, Prefill, Rank
from baton_proxy.scheduler.tuning import ANSWER_TOKENS, OUTLIER


class Seat(Struct, eq=False):
    """A job's place on one rank."""

    rank: Rank
    hit: Hit | None  # what the rank was expected to have of the prompt
    visit: Visit | None = None  # once the rank is to have the prompt
    prefill: Prefill | None = None  # if it computes the prompt
    fetches: bool = False


class Books:
    """The books of one job, from its placement to its end."""

    def __init__(self, context: Context, placement: Placement) -> None:
        world, entry, hits, now = context.world, context.entry, context.hits, context.now
        caches, demand, forecast = world.caches, entry.demand, placement.forecast
        self._caches, self._entry, self._prompt = caches, entry, demand.prompt
        self._role, self._sent_at = placement.role, 0.0  # when its decode leg had all that it needs
        engine, tokens = placement.decode, entry.tokens + ANSWER_TOKENS
        self._count(engine, placement.role, 1, has_leg=False)
        if demand.prompt is not None:
            tokens -= caches.prefixes.held_tokens(engine, demand.prompt)
        self._held_tokens = min(tokens, engine.work.cache_tokens)  # of KV memory
        engine.work.tokens += self._held_tokens
        seat = self.decode = Seat(world.ranks[engine], hits.get(engine))
        self.prefill: Seat | None = None  # while its prefill leg is open
        if (secs := forecast.prefill_secs) is not None:
            if (other := placement.prefill) is not None:
                self._count(other, Role.PREFILL, 1, has_leg=True)
                seat = self.prefill = Seat(world.ranks[other], hits.get(other))
            if placement.fetch is not None:
                seat.hit, seat.fetches = hits.get(placement.fetch.holder), True
            if forecast.stalls:
                seat.rank.give_up_streams(seat.rank.silent_secs(now) + secs)
            self._begin_prefill(seat, secs, now)
        guard, starts_at, weight = None, now + forecast.starts_in, forecast.weight
        if weight is not None:  # a target of its own holds against all priorities
            guard = entry.itl_secs, -math.inf if demand.token_gap_secs else demand.priority
        self._answer = Answer(
            entry.job.choices, forecast.decode_secs, starts_at, guard, weight or 0
        )
        self.decode.rank.add_answer(self._answer, now)
        caches.note_home(demand, engine)

    def end_prefill_leg(self, outcome: Outcome | None, now: float) -> None:
        if (seat := self.prefill) is not None:
            self.prefill = None
            self._count(seat.rank.engine, Role.PREFILL, -1, has_leg=True)
            _end_prefill(seat, outcome is not None, now)
            self._leave(seat, outcome, 0, now)

    def send(self, has_ticket: bool, now: float) -> None:
        entry, seat = self._entry, self.decode
        if not self._sent_at:
            seat.rank.engine.work.sent_tokens += self._held_tokens
            seat.rank.engine.foreign_legs += entry.job.is_foreign
        self._sent_at = now
        if not (has_ticket or seat.prefill or entry.job.fetch) and self._prompt is not None:
            tokens = min(seat.hit.missing, entry.tokens) if seat.hit else entry.tokens
            self._begin_prefill(seat, seat.rank.prefill_secs(tokens, entry.tokens - tokens), now)
        self._visit(seat, now)

    def begin_output(self, now: float) -> None:
        entry, seat, handover = self._entry, self.decode, self.decode.rank.latency.handover
        if entry.demand.is_stream and entry.job.is_timed:
            self._answer.began, self._answer.starts_at = seat.rank.read_clocks(now), now
            is_handed_over = seat.prefill is None and entry.job.shows_first_token
            if is_handed_over and self._sent_at and handover.is_due(now):
                tokens = seat.hit.missing if seat.hit else entry.tokens
                handover.note((1, tokens), now - self._sent_at)
        _end_prefill(seat, True, now)

    def has_missed(self, outcome: Outcome) -> bool | None:
        """Whether a stream has missed a target, or None if it is none that has begun."""
        if (began := self._answer.began) is None:
            return None
        is_late = began.at > self._entry.demand.since + self._entry.ttft_secs
        return is_late or outcome.longest_gap_secs > self._entry.itl_secs

    def likely_output(self, now: float) -> int:
        rank, prefill = self.decode.rank, self.decode.prefill
        secs = now - self._sent_at - (prefill.secs if prefill else 0.0) if self._sent_at else 0.0
        return max(0, int(secs / rank.step_secs(rank.batch)))

    def end(self, outcome: Outcome | None, now: float) -> float:
        """Close the books. Return the decode steps that the job took, or 0 if that is not known."""
        self.end_prefill_leg(None, now)
        entry, seat, rank, answer = self._entry, self.decode, self.decode.rank, self._answer
        self._count(rank.engine, self._role, -1, has_leg=bool(self._sent_at))
        rank.engine.work.tokens -= self._held_tokens
        if self._sent_at:
            rank.engine.work.sent_tokens -= self._held_tokens
        _end_prefill(seat, False, now)
        output = outcome.output_tokens or outcome.events if outcome else 0
        if outcome and (began := answer.began) is not None and outcome.events > answer.choices:
            steps = outcome.events / answer.choices - 1
            rank.learn_from_stream(began, steps, outcome.longest_gap_secs, entry.itl_secs, now)
        if seat.prefill and outcome and outcome.events < output / 2:  # tokens were hidden
            hidden_secs = (output - outcome.events) * rank.step_secs(rank.batch)
            if OUTLIER * hidden_secs > (seat.prefill.took_secs or 0.0):  # and may explain the wait
                seat.prefill.took_secs = None
        rank.end_answer(answer, now)
        self._leave(seat, outcome, output // answer.choices, now)
        return output / answer.choices if self._prompt is not None else 0.0

    def _count(self, engine: Engine, role: Role, sign: int, has_leg: bool) -> None:
        engine.load += sign
        engine.loads[role] += sign
        if self._entry.job.is_foreign:
            engine.foreign_loads[role] += sign
            engine.foreign_legs += sign * has_leg

    def _begin_prefill(self, seat: Seat, secs: float, now: float) -> None:
        job = self._entry.job
        is_seen = seat is self.prefill or (job.demand.is_stream and job.shows_first_token)
        seat.prefill = Prefill(secs, now, is_seen)
        seat.rank.add_prefill(seat.prefill)
        self._visit(seat, now)

    def _visit(self, seat: Seat, now: float) -> None:
        if self._prompt is not None and seat.visit is None:
            is_home = seat is self.decode or not seat.rank.engine.takes(Role.DECODE)
            seat.visit = self._caches.prefixes.add(seat.rank.engine, self._prompt, is_home, now)

    def _leave(self, seat: Seat, outcome: Outcome | None, output: int, now: float) -> None:
        """End a visit. Learn from the engine's own counts, and never from what was assumed."""
        caches, prompt, visit, rank = self._caches, self._prompt, seat.visit, seat.rank
        if prompt is None or visit is None:
            return
        if outcome and outcome.prompt_tokens and seat.prefill is not None:
            tokens, cached, hit = outcome.prompt_tokens, outcome.cached_tokens, seat.hit
            caches.count(prompt, self._entry.demand.model, tokens)
            if cached is not None and (
                self._entry.demand.heeds_rank or rank.engine.dp_rank is None
            ):
                caches.correct(rank.engine, hit, None if seat.fetches else visit.known, cached)
            # An engine that does not count its hits is timed only if it had no cause for one.
            if (cached is not None or hit is None or not hit.cached) and self._entry.job.is_timed:
                rank.learn_from_prefill(seat.prefill, tokens, cached or 0, now)
        caches.prefixes.end(rank.engine, prompt, visit, output, now)
        if output:
            caches.note_answered(prompt)


def _end_prefill(seat: Seat, has_worked: bool, now: float) -> None:
    if has_worked and seat.visit is not None:
        seat.visit.computed_bytes = seat.visit.size
    if seat.prefill is not None:
        seat.rank.end_prefill(seat.prefill, now, is_timed=has_worked and not seat.fetches)
