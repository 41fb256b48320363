"""Enters each event of a placed job in the books of its ranks and caches, and learns from it."""

import math

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.scheduler.entry import Entry, Seat
from baton_proxy.scheduler.job import Outcome, Placement
from baton_proxy.scheduler.placement.pick import Plan
from baton_proxy.scheduler.rank import Answer, Prefill
from baton_proxy.scheduler.tuning import ANSWER_TOKENS
from baton_proxy.scheduler.world import World


class Books:
    def __init__(self, world: World) -> None:
        self._caches = world.caches

    def place(self, entry: Entry, plan: Plan, now: float) -> None:
        demand, placement, rank = entry.demand, plan.placement, plan.decode.rank
        engine, tokens = rank.engine, entry.tokens + ANSWER_TOKENS
        _count(engine, placement.role, 1)
        if demand.prompt is not None:
            tokens -= self._caches.prefixes.held_tokens(engine, demand.prompt)
        entry.held_tokens = min(tokens, engine.work.cache_tokens)
        engine.work.tokens += entry.held_tokens
        seat = entry.decode = Seat(rank, plan.hits.get(engine))
        starts_at = now
        if (cost := plan.prefill) is not None:
            if placement.prefill is not None:
                _count(placement.prefill, Role.PREFILL, 1)
                seat = entry.prefill = Seat(cost.rank, plan.hits.get(placement.prefill))
            if cost.fetch is not None:
                seat.hit, seat.fetches = plan.hits.get(cost.fetch.holder), True
            if cost.harm:
                cost.rank.give_up_streams(cost.rank.silent_secs(now) + cost.secs)
            self._begin_prefill(entry, seat, cost.secs, now)
            starts_at += cost.ends_in
        guard = None
        if plan.weight is not None:  # a target of its own holds against all priorities
            guard = entry.itl_secs, -math.inf if demand.token_gap_secs else demand.priority
        entry.answer = Answer(
            entry.job.choices, plan.decode.secs, starts_at, guard, plan.weight or 0
        )
        rank.add_answer(entry.answer, now)
        self._caches.note_home(demand, engine)

    def end_prefill_leg(self, entry: Entry, outcome: Outcome | None, now: float) -> None:
        if (seat := entry.prefill) is None:
            return
        entry.prefill = None
        _count(seat.rank.engine, Role.PREFILL, -1)
        self._end_prefill(seat, outcome is not None, now)
        self._leave(entry, seat, outcome, 0, now)

    def send(self, entry: Entry, has_ticket: bool, now: float) -> None:
        seat = entry.decode
        assert seat is not None
        rank = seat.rank
        if entry.sent_at is None:
            rank.engine.work.sent_tokens += entry.held_tokens
        entry.sent_at = now
        if not (has_ticket or seat.prefill or entry.job.fetch) and entry.demand.prompt is not None:
            tokens = min(seat.hit.missing, entry.tokens) if seat.hit else entry.tokens
            secs = rank.pace * rank.latency.prefill_secs(tokens, entry.tokens - tokens)
            self._begin_prefill(entry, seat, secs, now)
        elif seat.visit is None:
            self._visit(entry, seat, now)

    def begin_output(self, entry: Entry, now: float) -> None:
        seat, answer = entry.decode, entry.answer
        assert seat is not None and answer is not None
        if entry.demand.is_stream:
            seat.rank.begin_answer(answer, now)
            is_handed_over = seat.prefill is None and entry.job.shows_first_token
            if is_handed_over and entry.sent_at and seat.rank.latency.handover.is_due(now):
                tokens = seat.hit.missing if seat.hit else entry.tokens
                seat.rank.latency.handover.note((1, tokens), now - entry.sent_at)
        self._end_prefill(seat, True, now)

    def end(self, entry: Entry, outcome: Outcome | None, now: float) -> float:
        """Close a job's books. Return the decode steps that it took, or 0 if that is not known."""
        self.end_prefill_leg(entry, None, now)
        seat, answer, choices = entry.decode, entry.answer, entry.job.choices
        placement = entry.job.decision
        assert seat is not None and answer is not None and isinstance(placement, Placement)
        rank, engine = seat.rank, seat.rank.engine
        _count(engine, placement.role, -1)
        engine.work.tokens -= entry.held_tokens
        if entry.sent_at is not None:
            engine.work.sent_tokens -= entry.held_tokens
        self._end_prefill(seat, False, now)
        output = outcome.output_tokens or outcome.events if outcome else 0
        if outcome and (began := answer.began) is not None and outcome.events > choices:
            steps = outcome.events / choices - 1
            rank.learn_from_stream(began, steps, outcome.longest_gap_secs, entry.itl_secs, now)
        if seat.prefill and outcome and outcome.events < output / 2:  # tokens were hidden
            seat.prefill.took_secs = None
        rank.end_answer(answer, now)
        self._leave(entry, seat, outcome, output // choices, now)
        return output / choices if entry.demand.prompt is not None else 0.0

    def _begin_prefill(self, entry: Entry, seat: Seat, secs: float, now: float) -> None:
        is_seen = seat is entry.prefill or (entry.demand.is_stream and entry.job.shows_first_token)
        seat.prefill = Prefill(secs, now, is_seen)
        seat.rank.add_prefill(seat.prefill)
        if seat.visit is None:
            self._visit(entry, seat, now)

    def _visit(self, entry: Entry, seat: Seat, now: float) -> None:
        if (prompt := entry.demand.prompt) is not None:
            engine = seat.rank.engine
            is_home = seat is entry.decode or not engine.takes(Role.DECODE)
            seat.visit = self._caches.prefixes.add(engine, prompt, is_home, now)

    def _end_prefill(self, seat: Seat, has_worked: bool, now: float) -> None:
        if has_worked and seat.visit is not None:
            seat.visit.computed_bytes = seat.visit.size
        if (prefill := seat.prefill) is not None:
            seat.rank.end_prefill(prefill, now, is_timed=has_worked and not seat.fetches)

    def _leave(
        self, entry: Entry, seat: Seat, outcome: Outcome | None, output: int, now: float
    ) -> None:
        caches, prompt, engine = self._caches, entry.demand.prompt, seat.rank.engine
        if prompt is None or seat.visit is None:
            return
        if outcome and outcome.prompt_tokens and seat.prefill is not None:
            self._learn(entry, seat, outcome, now)
        caches.prefixes.end(engine, prompt, seat.visit, output, now)
        if output:
            caches.turns.note_answered(prompt)

    def _learn(self, entry: Entry, seat: Seat, outcome: Outcome, now: float) -> None:
        """Learn from the engine's own counts of a prefill, and never from what was assumed."""
        caches, prompt, hit, rank = self._caches, entry.demand.prompt, seat.hit, seat.rank
        assert prompt is not None and seat.visit is not None and seat.prefill is not None
        tokens, cached = outcome.prompt_tokens, outcome.cached_tokens
        caches.count(prompt, entry.demand.model, tokens)
        if cached is not None:
            if (known := seat.visit.known) is not None and not seat.fetches:
                caches.prefixes.correct(rank.engine, known, cached)
            if hit is not None and hit.answer_tokens and cached >= hit.cached / 2:
                caches.answer_share.note(min(max((cached - hit.cached) / hit.answer_tokens, 0), 1))
        elif (
            hit is None or not hit.cached
        ):  # an engine that does not count, and had no cause to hit
            cached = 0
        secs = (prefill := seat.prefill).took_secs
        if cached is not None and secs is not None and rank.latency.prefill.is_due(now):
            units = rank.latency.prefill_units(max(1, tokens - cached), cached)
            error = rank.latency.prefill.note(units, secs * prefill.share, prefill.lead_secs)
            rank.note_error(error)


def _count(engine: Engine, role: Role, sign: int) -> None:
    engine.load += sign
    engine.loads[role] += sign
