"""Tracks how busy one engine is: the requests in the books, plus what else its reports show."""

from baton_proxy.fleet.report import Report

# Assumed of an engine that does not say. It only weighs engines against each other.
_NOMINAL_CACHE_TOKENS = 1 << 17
_FIRST_HOLD_REPORTS = 8
_MAX_HOLD_REPORTS = 256
_MOST_DECAY = 0.05  # for each report with blocked requests, as longer ones leave room for fewer


class Workload:
    def __init__(self) -> None:
        self.tokens = 0  # KV tokens of the requests that are placed here to decode
        self.sent_tokens = 0  # the part of those whose legs have been sent
        self.more_choices = 0  # of those requests, beyond the first of each; each takes a slot
        self.is_prefilling = False  # for one of them
        self.asked_at = 0.0  # when the scrape for its last report began
        self.reset()

    def reset(self) -> None:
        self.report: Report | None = None
        self.others = 0  # requests on it that are in no books: those of other callers
        self.slots: int | None = None
        self.cache_tokens = _NOMINAL_CACHE_TOKENS
        self.surplus_tokens = 0.0  # KV that it reported beyond `sent_tokens`; may be negative
        self._hold = 0  # reports until a higher limit is tried
        self._next_hold = _FIRST_HOLD_REPORTS
        self._last_limit = 0
        self._step = 1
        self._most = 0.0  # the most requests that it has lately run at once

    def note(self, report: Report, own_legs: int, may_prefill: bool = False) -> None:
        """Take in a scrape. `may_prefill` is for an engine whose steps a prompt can fill."""
        self.report = report
        self.others = max(0, report.running + report.waiting - own_legs - self.more_choices)
        self.cache_tokens = report.cache_tokens or _NOMINAL_CACHE_TOKENS
        if report.kv_usage is not None:
            self.surplus_tokens = report.kv_usage * self.cache_tokens - self.sent_tokens
        if report.slots is not None:
            self.slots = report.slots
        elif not (may_prefill and report.blocked) or (
            self._most <= report.running and not self.is_prefilling
        ):
            self._learn_slots(report)  # or else they may be blocked by a prompt that fills a step
        self._most = max(report.running, self._most - bool(report.blocked) * _MOST_DECAY)

    def has_room(self, load: int, tokens: int, insists: bool = False) -> bool:
        """Whether a request would start at once, beside the `load` that is in the books.

        If it `insists`, other callers count for half of the engine at most. It then waits its turn
        in the engine's own queue, as theirs do.
        """
        if (report := self.report) is None or (not load and (insists or not report.blocked)):
            return True
        if (slots := self.slots) is not None:
            others = min(self.others, slots // 2) if insists else self.others
            if load + self.more_choices + others >= slots:
                return False
        if (size := report.cache_tokens) is None or report.kv_usage is None:
            return True
        surplus = min(self.surplus_tokens, size / 2) if insists else self.surplus_tokens
        return self.tokens + surplus + tokens <= size

    def _learn_slots(self, report: Report) -> None:
        """Infer vLLM's unpublished slot limit: it runs exactly that many while others are blocked.

        It also blocks requests for lack of memory or of room in a step. So a higher limit is tried
        now and then, and the more rarely the more often the same one has come back.
        """
        if report.blocked and report.running:
            if report.running != self._last_limit:
                self._hold, self._next_hold = 1, _FIRST_HOLD_REPORTS
            elif report.running != self.slots or self._hold <= 1:
                self._hold = self._next_hold
                self._next_hold = min(2 * self._next_hold, _MAX_HOLD_REPORTS)
            self.slots = self._last_limit = report.running
            self._step = 1
        elif self.slots is not None and report.running >= self.slots:
            self._hold -= 1
            if self._hold < 0 or report.running > self.slots:
                self.slots = report.running + self._step
                self._step *= 2
