"""Tracks this replica's open legs on a prefill engine, and that engine's prefill speed."""

_HALF_LIFE_SECS = 30.0  # so an engine that was slow once is soon tried again
LEG_TOKENS = 32  # what a leg costs besides its prompt


class Backlog:
    def __init__(self) -> None:
        self.tokens = 0  # that it has yet to compute
        self._legs: dict[object, int] = {}  # oldest first
        self._head_since = 0.0
        self._computed_tokens = 0.0  # with `_prefill_secs`, its speed; older legs count less
        self._prefill_secs = 0.0
        self._timed_at = 0.0

    def add(self, leg: object, tokens: int, now: float) -> None:
        if not self._legs:
            self._head_since = now
        self._legs[leg] = tokens + LEG_TOKENS
        self.tokens += tokens + LEG_TOKENS

    def remove(self, leg: object, now: float, computed_tokens: int | None = None) -> None:
        """Remove a leg. With `computed_tokens` it succeeded, and updates the engine's speed."""
        is_head = leg is next(iter(self._legs))
        self.tokens -= self._legs.pop(leg)
        if computed_tokens is not None:
            # The time since the last answer, so that legs which share a step are not timed twice.
            tokens, secs = self.throughput(now)
            self._computed_tokens = tokens + computed_tokens + LEG_TOKENS
            self._prefill_secs = secs + now - self._head_since
            self._timed_at = now
        if is_head or computed_tokens is not None:
            self._head_since = now

    def throughput(self, now: float) -> tuple[float, float]:
        """Return the tokens that it has prefilled lately, and the seconds that they took."""
        weight = 0.5 ** ((now - self._timed_at) / _HALF_LIFE_SECS)
        return self._computed_tokens * weight, self._prefill_secs * weight

    def secs_left(self, now: float, secs_per_token: float) -> float:
        if not self._legs:
            return 0.0
        head = next(iter(self._legs.values()))
        # A leg that is overdue is taken to need as long again, so a stuck engine looks ever worse.
        head_secs = abs(head * secs_per_token - (now - self._head_since))
        return head_secs + (self.tokens - head) * secs_per_token
