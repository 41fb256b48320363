"""Tracks the prefills and decodes on one engine, and learns its latencies from them."""

from typing import NamedTuple

from baton_proxy.fleet.latency import LatencyModel
from baton_proxy.fleet.latency_table import ScaledTable
from baton_proxy.fleet.report import Report
from baton_proxy.upstream.endpoint import Endpoint

_SAMPLE_STEPS = 8
_FOLLOWER_SHARE = 0.2  # a prefill that ends so soon after another has shared its step
_LEAST_OWN_SHARE = 0.1  # of a prefill's time beside streams, the least that is its own


class _Prefill:
    __slots__ = ("backlog_secs", "is_seen", "secs", "sent_at", "silence_secs", "tokens")

    def __init__(self, tokens: int, secs: float, sent_at: float, is_seen: bool) -> None:
        self.tokens, self.secs, self.sent_at = tokens, secs, sent_at
        self.is_seen = is_seen  # whether the proxy gets output when it ends
        self.backlog_secs = secs  # including the prefills ahead of it
        self.silence_secs: float | None = None  # the engine's longest ITL during this prefill


class StreamTarget(NamedTuple):
    """A stream's priority and ITL target. Higher priorities may stall it unless it has a target."""

    priority: int = 0
    itl_secs: float | None = None


USUAL = StreamTarget()


class Activity:
    """The work in progress on one engine. Each request is identified by its seat."""

    def __init__(self, endpoint: Endpoint, latency: LatencyModel) -> None:
        self.adopt(latency)
        self.prefills: dict[object, _Prefill] = {}  # oldest first
        self.answers = 0  # this replica's requests that decode here, from when they are placed
        self.streams: set[object] = set()  # those that stream, and so have an ITL target
        self.guarded: set[object] = set()  # the streams that no prefill may stall
        self._stream_targets: dict[object, StreamTarget] = {}  # those that are not `USUAL`
        # Guarded streams that should end soon, each with the step count at which that is in doubt.
        self.brief: dict[object, float] = {}
        self.running: dict[object, float] = {}  # streams with output, and `_steps` at its start
        self.other_streams = self.other_prefills = 0  # other replicas', estimated from scrapes
        self.used_at = self.joined_at = 0.0  # when it was last given a prompt, and a stream
        self._endpoint = endpoint
        self._queued_secs = 0.0  # the estimated time of all the prefills
        self._head_since = 0.0
        self._batch_secs, self._batch_tokens = 0.0, 0  # of the last prefills that ended together
        self._steps = 0.0  # decode steps that its streams have seen
        self._decode_only_from, self._accounted_tokens = 0.0, 0
        self._decode_only = (0.0, 0.0, 0.0)  # seconds, steps and summed batch sizes
        self._reported: tuple[float, float, int] | None = None  # when, all tokens, and own tokens
        self._others_decoded_at = 0.0
        # For how long it has had other replicas' requests and generated no token. The rest of a
        # prefill of unknown length is assumed to take as long again.
        self.stuck_secs = 0.0

    def adopt(self, latency: LatencyModel) -> None:
        self.latency = latency
        self.prefill_times = ScaledTable(latency.prefill_times)
        self.step_times = ScaledTable(latency.step_times)

    @property
    def batch(self) -> int:
        return self.answers + self.other_streams

    @property
    def decoding(self) -> int:
        """The number of requests in decode, counting those whose progress is not visible."""
        return self.batch - len(self.streams) + len(self.running)

    def streams_before(self, priority: int) -> tuple[int, int, float]:
        """Count the streams a prefill must respect and the guarded ones; add their least ITL."""
        usual_secs, others = self.latency.targets.token_gap_secs, self.other_streams
        if not self._stream_targets and priority >= 0:
            return len(self.streams) + others, len(self.guarded) + others, usual_secs
        streams, itls = others, [usual_secs] * others
        for seat in self.streams:
            its_priority, itl_secs = self._stream_targets.get(seat, USUAL)
            if itl_secs or its_priority <= priority:
                streams += 1
                itls += [itl_secs or usual_secs] * (seat in self.guarded)
        return streams, len(itls), min(itls, default=usual_secs)

    def backlog_secs(self, now: float) -> float:
        """Estimate the seconds until all of this replica's prefills on the engine have ended."""
        while self.prefills:
            seat, head = next(iter(self.prefills.items()))
            left = head.secs - (now - self._head_since)
            if left > 0 or head.is_seen:
                # An overdue prefill is assumed to need half of its overrun more.
                return self._queued_secs - head.secs + max(left, -left / 2)
            self._queued_secs -= self.prefills.pop(seat).secs
            self._head_since += head.secs
        return 0.0

    def silence_secs(self, now: float) -> float:
        """Return the seconds since its streams' last token, or 0 if all their clients lag."""
        endpoint = self._endpoint
        if len(self.running) <= endpoint.held_legs:
            return 0.0
        return now - endpoint.token_at

    def add_prefill(self, seat: object, tokens: int, now: float, is_seen: bool = True) -> None:
        self._account(now)
        prefill = _Prefill(tokens, self.prefill_times.at(tokens or 1), now, is_seen)
        if self.prefills:
            prefill.backlog_secs += self.backlog_secs(now)
        if not self.prefills:
            self._head_since, self._queued_secs = now, 0.0
        if self.running:
            prefill.silence_secs = 0.0
        self.prefills[seat], self.used_at = prefill, now
        self._queued_secs += prefill.secs

    def end_prefill(self, seat: object, now: float, tokens: int | None = None) -> None:
        """Remove a prefill. `tokens` is how many it computed, or None if it gives no timing."""
        if (prefill := self.prefills.get(seat)) is None:
            return
        self._account(now)
        is_head = seat is next(iter(self.prefills))
        secs = now - max(self._head_since, prefill.sent_at)
        if tokens is not None and prefill.is_seen:
            self._learn(prefill, tokens, secs, now)
        del self.prefills[seat]
        self._queued_secs -= prefill.secs
        if is_head or tokens is not None:
            self._head_since = now

    def add_answer(
        self, seat: object, is_stream: bool, now: float, target: StreamTarget = USUAL
    ) -> None:
        self.answers += 1
        if is_stream:
            self.streams.add(seat)
            self.guarded.add(seat)
            if target != USUAL:
                self._stream_targets[seat] = target
            self.joined_at = now

    def give_up_streams(self) -> None:
        """Stop guarding its streams: they will miss their ITL target, so prefills may go on."""
        self.guarded.clear()
        self.brief.clear()

    def begin_stream(self, seat: object, now: float) -> None:
        self._account(now)
        if not self.running:
            self._endpoint.token_at = now
        self.running[seat] = self._steps

    def end_answer(self, seat: object, now: float) -> float | None:
        """Remove a decoding request. Return how many steps it streamed, if it had begun to."""
        self._account(now)
        self.answers -= 1
        self.streams.discard(seat)
        self.guarded.discard(seat)
        self.brief.pop(seat, None)
        self._stream_targets.pop(seat, None)
        began = self.running.pop(seat, None)
        return None if began is None else self._steps - began

    def note_report(self, report: Report, others: int, now: float) -> None:
        """Count other replicas' requests: as streams if they get tokens, else as prefills."""
        self._account(now)
        earlier, own = self._reported, self._endpoint.tokens
        output = report.output_tokens
        self._reported = None if output is None else (now, output, own)
        self.latency.note_others(bool(others), now)
        had_others = self.other_prefills and others
        is_stuck = had_others and earlier is not None and output == earlier[1]
        self.stuck_secs = self.stuck_secs + now - earlier[0] if earlier and is_stuck else 0.0
        if not others:
            self.other_streams = self.other_prefills = 0
            return
        step_secs = self.step_times.at(max(1, self.batch))
        if earlier is None or output is None:
            is_decoding = report.running - len(self.running) > 1 or bool(self.running)
        else:
            theirs = output - earlier[1] - (own - earlier[2])
            is_decoding = theirs >= max(2, (now - earlier[0]) / step_secs / 3)
        itl_secs = self.latency.targets.token_gap_secs
        if is_decoding:
            self.joined_at = now if others > self.other_streams else self.joined_at
            self.other_streams, self._others_decoded_at = others, now
        elif now - self._others_decoded_at > 2 * max(step_secs, itl_secs):
            self.other_streams = 0
        self.other_streams = min(self.other_streams, others)
        self.other_prefills = others - self.other_streams

    def _learn(self, prefill: _Prefill, tokens: int, secs: float, now: float) -> None:
        was_queued = prefill.sent_at < self._head_since
        is_follower = was_queued and secs < _FOLLOWER_SHARE * min(self._batch_secs, prefill.secs)
        if prefill.silence_secs is not None:
            step_secs = self.step_times.at(max(1, self.batch - 1))
            # The wait for the next token has not included its step yet.
            stall_secs = max(prefill.silence_secs - step_secs, self.silence_secs(now))
            self.latency.note_stall(
                min(prefill.backlog_secs, now - prefill.sent_at), stall_secs, step_secs
            )
            if not was_queued:  # it waited for one of the streams' steps, and may have shared one
                secs = min(secs, max(stall_secs, secs - 2 * step_secs, _LEAST_OWN_SHARE * secs))
        if not is_follower:
            self._batch_secs, self._batch_tokens = secs, 0
        self._batch_tokens += (tokens := tokens or 1)
        # Prefills behind it may have shared its step, and then its time is not its own.
        if 2.5 * prefill.secs >= self._queued_secs and not self.other_prefills:
            self.prefill_times.note(tokens, self._batch_secs * tokens / self._batch_tokens, now)

    def _account(self, now: float) -> None:
        """Account for the decode steps and stalls since the engine's set of requests changed."""
        endpoint = self._endpoint
        tokens, self._accounted_tokens = endpoint.tokens - self._accounted_tokens, endpoint.tokens
        if (heard := len(self.running) - endpoint.held_legs) <= 0:
            endpoint.silence_secs, endpoint.token_at, self._decode_only_from = 0.0, now, now
            for prefill in self.prefills.values():
                prefill.silence_secs = None
            return
        silence_secs = max(self.silence_secs(now), endpoint.silence_secs)
        endpoint.silence_secs = 0.0
        self._steps += (steps := tokens / heard)
        for seat, most in [*self.brief.items()]:
            if self._steps - self.running.get(seat, self._steps) > most:
                del self.brief[seat]
        for prefill in self.prefills.values():
            if prefill.silence_secs is not None and prefill.silence_secs < silence_secs:
                prefill.silence_secs = silence_secs
        if self.prefills:
            self._decode_only_from = now
        elif tokens:
            self._time_steps(steps, endpoint.token_at - self._decode_only_from, now)
            self._decode_only_from = endpoint.token_at

    def _time_steps(self, steps: float, secs: float, now: float) -> None:
        """Learn the decode step time from an interval in which no prefill ran."""
        all_secs, all_steps, answers = self._decode_only
        self._decode_only = all_secs, all_steps, answers = (
            all_secs + secs,
            all_steps + steps,
            answers + steps * self.decoding,
        )
        if all_steps >= _SAMPLE_STEPS:
            self.step_times.note(max(1.0, answers / all_steps), all_secs / all_steps, now)
            self._decode_only = (0.0, 0.0, 0.0)
