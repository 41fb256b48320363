"""What would happen on one engine if it were given a request's prompt, or its answer."""

from baton_proxy.fleet.engine import Engine, Role

# A token that is computed again delays its own request once, and those that queue behind it too.
_MISS_WEIGHT = 4.0
_UNTIMED_TOKENS = 128  # are taken to fit in a gap, until any read has been timed
_MEASURED_SHARE = 0.97  # of the gap target, for a stall that needs no estimate
STEP_SHARE = 0.85  # likewise, for a step without a prompt


class Outlook:
    __slots__ = (
        *("can_read", "cost", "engine", "fits", "harm", "intact", "is_open", "read_secs"),
        *("stalls", "step_secs", "streams", "wait_secs"),
    )

    def __init__(
        self, engine: Engine, tokens: int, most_tokens: int, others_secs: float, now: float
    ) -> None:
        """It would compute `tokens` or, if it has lost what it should have cached, `most_tokens`.

        `others_secs` is taken to be left of each prompt that another replica has there.
        """
        self.engine = engine
        activity = engine.activity
        pace, gap_secs = activity.pace, activity.pace.targets.token_gap_secs
        own_secs = activity.backlog_secs(now)
        self.wait_secs = own_secs + activity.other_reads * others_secs
        self.read_secs = activity.reading.at(tokens or 1)
        self.cost = self.wait_secs + _MISS_WEIGHT * self.read_secs
        self.step_secs = step_secs = activity.stepping.at(activity.batch + 1)
        silence_secs = activity.silence_secs(now)
        self.streams = len(activity.streams) + activity.other_streams
        self.intact = len(activity.intact) + activity.other_streams
        self.can_read = engine.takes(Role.PREFILL)
        # Whether one more stream would take nothing from the engines that are free to read.
        self.is_open = self.streams > len(activity.brief) or not self.can_read
        self.fits = not self.intact or step_secs <= STEP_SHARE * gap_secs
        self.stalls = False  # the prompt would hold its streams up for too long
        is_writer = self.streams or not self.can_read
        if is_writer and step_secs + pace.chunk_secs > _MEASURED_SHARE * gap_secs:
            if not pace.reading.is_known:
                queued = sum(read.tokens for read in activity.reads.values())
                self.stalls = most_tokens + queued > _UNTIMED_TOKENS
            else:
                ahead_secs = self._ahead_secs(own_secs, silence_secs, now)
                most_secs = self.read_secs
                if most_tokens != tokens:
                    most_secs = activity.reading.at(most_tokens)
                self.stalls = ahead_secs + most_secs + step_secs > pace.budget_secs
        self.harm = self.intact if self.stalls else 0  # streams that would miss their target

    def _ahead_secs(self, own_secs: float, silence_secs: float, now: float) -> float:
        """How much of its streams' next gap is spent already."""
        activity = self.engine.activity
        pace = activity.pace
        if not (activity.running or activity.other_streams):
            # A stream has no gap before its first token.
            return sum(read.secs for read in activity.reads.values()) - next(
                (read.secs for seat, read in activity.reads.items() if seat in activity.streams), 0
            )
        if now < pace.shared_until and (own_secs or silence_secs > 1.5 * self.step_secs):
            # Another replica may be spending the same gap, so half of it is left alone.
            return own_secs + silence_secs + pace.budget_secs / 2
        return own_secs + (silence_secs if own_secs or silence_secs > self.step_secs else 0.0)
