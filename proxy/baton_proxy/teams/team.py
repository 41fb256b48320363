"""Keeps a team's account, against its limits: its open answers, and its use in a minute.

Nobody knows an answer's length in advance, so a request counts twice against the token limit:

    what it is likely to use    must fit the allowance, or the request is refused
    the most that it could use  must fit twice the allowance, or it waits for others to end

So a burst stays within twice the limit, while short answers with a high limit can use all of it.
"""

import math
from collections.abc import Iterator
from typing import NamedTuple

from msgspec import Struct

from baton_proxy.settings import DEFAULT_TEAM, Settings, TeamSettings

LIMITS = ("max_running", "tokens_per_minute", "requests_per_minute")  # these are metric labels
MAX_RUNNING, TOKENS_PER_MINUTE, REQUESTS_PER_MINUTE = LIMITS
MUST_WAIT = TOKENS_PER_MINUTE, 0  # an obstacle that the end of any request may clear
HEADER_NAMES = [
    f"x-ratelimit-{name}-{unit}"
    for name in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
]

_MINUTE_SECS = 60.0
_WEIGHT = 0.1  # of the last request, in the means
_MAX_GUESS_SECS = 60
_FIRST_GUESS_TOKENS = 256  # of an answer without a limit, until the team has had one
_LONG_ANSWER_TOKENS = 4096  # about a minute of decoding
_TIMED_TOKENS = 16  # a shorter answer says little about the speed of decoding


class Answers(NamedTuple):
    """The answers that one request asks for, and the bounds on the length of each."""

    number: int
    least_tokens: int | None  # None if it runs on to its limit
    most_tokens: int | None

    def after(self, steps: int) -> int:
        """Return the most tokens that they have after so many decode steps."""
        return self.number * (steps if self.most_tokens is None else min(steps, self.most_tokens))


class Charge(Struct, eq=False):
    """What one request is expected to use, until it has ended."""

    tokens: int
    since: float
    is_foreign: bool = False  # the request is another replica's
    slots: int = 1
    risk_tokens: int = 0  # that it could use beyond `tokens`


class _Allowance:
    """So much a minute, which refills at an even rate."""

    def __init__(self, now: float) -> None:
        self.most: int | None = None
        self._used, self._at = 0.0, now

    def used(self, now: float) -> float:
        secs, self._at = now - self._at, now
        self._used = max(0.0, self._used - self.most * secs / _MINUTE_SECS) if self.most else 0.0
        return self._used

    def use(self, amount: float, now: float) -> None:
        self._used = max(0.0, self.used(now) + amount)

    def secs_until(self, amount: int, now: float) -> float:
        """Return the wait for an amount. One above the limit fits when the allowance is full."""
        if not self.most:
            return 0.0
        return (self.used(now) + min(amount, self.most) - self.most) / self.most * _MINUTE_SECS


class Team:
    def __init__(self, settings: TeamSettings, now: float) -> None:
        self.name = settings.name
        self.tokens, self.requests = _Allowance(now), _Allowance(now)
        self.change(settings, now)
        self.running: dict[Charge, None] = {}  # oldest first
        self.slots = self._risk_tokens = 0  # of those
        self.ended_at = -math.inf  # when the last of them did
        self._mean_output: float | None = None
        self._mean_secs = 0.0
        self._tokens_per_sec = 0.0  # of its fastest answers lately

    def change(self, settings: TeamSettings, now: float) -> None:
        self.settings = settings
        for allowance, most in (
            (self.tokens, settings.tokens_per_minute),
            (self.requests, settings.requests_per_minute),
        ):
            allowance.used(now)
            allowance.most = most
        self.has_limits = any(getattr(settings, limit) for limit in LIMITS)
        ttft_ms, itl_ms = settings.first_token_target_ms, settings.token_gap_target_ms
        self.ttft_secs = ttft_ms / 1000 if ttft_ms else None  # its own targets, if it has any
        self.itl_secs = itl_ms / 1000 if itl_ms else None

    def estimate(self, prompt_tokens: int, answers: Answers, now: float) -> Charge:
        count, least, limit = answers
        # An answer can take only so much of a minute's allowance, however high its limit is.
        a_minutes = max(_LONG_ANSWER_TOKENS, round(self._tokens_per_sec * _MINUTE_SECS))
        most = a_minutes if limit is None else limit
        least = most if least is None else min(least, most) if limit else least
        usual = self._mean_output or (_LONG_ANSWER_TOKENS if limit else _FIRST_GUESS_TOKENS)
        likely = max(least, min(most, math.ceil(usual)))
        risk = max(0, (min(most, a_minutes) if self._tokens_per_sec else most) - likely)
        return Charge(prompt_tokens + count * likely, now, False, count, count * risk)

    def obstacle(self, charge: Charge, now: float) -> tuple[str, int] | None:
        """Return the limit that blocks a request for longest, if any does, and its seconds."""
        if not self.has_limits:
            return None
        limit, secs = max(self._waits(charge, now), key=lambda wait: wait[1])
        if secs > 0:
            return limit, math.ceil(secs)
        at_worst = self.tokens.used(now) + self._risk_tokens + charge.tokens + charge.risk_tokens
        is_risky = self._risk_tokens and at_worst > 2 * (self.tokens.most or math.inf)
        return MUST_WAIT if is_risky else None

    def open(self, charge: Charge, now: float) -> None:
        self.tokens.use(charge.tokens, now)
        self.requests.use(1, now)
        self.hold(charge)

    def hold(self, charge: Charge) -> None:
        """Count a request as running, whose use is already among the team's."""
        self.running[charge] = None
        self.slots += charge.slots
        self._risk_tokens += charge.risk_tokens

    def drop(self, charge: Charge, now: float) -> None:
        del self.running[charge]
        self.slots -= charge.slots
        self._risk_tokens -= charge.risk_tokens
        self.ended_at = now

    def settle(self, charge: Charge, prompt_tokens: int, output_tokens: int, now: float) -> None:
        self.drop(charge, now)
        self.tokens.use(prompt_tokens + output_tokens - charge.tokens, now)
        output, secs = output_tokens / charge.slots, now - charge.since
        if output and self._mean_output is None:
            self._mean_output, self._mean_secs = output, secs
        elif output and self._mean_output is not None:
            self._mean_output += _WEIGHT * (output - self._mean_output)
            self._mean_secs += _WEIGHT * (secs - self._mean_secs)
        if output >= _TIMED_TOKENS and secs > 0:
            self._tokens_per_sec = max(output / secs, (1 - _WEIGHT) * self._tokens_per_sec)

    def secs_to_an_end(self, now: float) -> float:
        since = next((charge.since for charge in self.running), now)
        return min(max(1.0, since + self._mean_secs - now), _MAX_GUESS_SECS)

    def headers(self, now: float) -> list[tuple[bytes, bytes]]:
        """Return OpenAI's rate-limit headers, for the limits that the team has."""
        return [
            (b"x-ratelimit-%b-%b" % (name, unit), value)
            for unit, each in ((b"requests", self.requests), (b"tokens", self.tokens))
            if each.most
            for name, value in (
                (b"limit", b"%d" % each.most),
                (b"remaining", b"%d" % max(0, each.most - each.used(now))),
                (b"reset", b"%ds" % math.ceil(each.used(now) / each.most * _MINUTE_SECS)),
            )
        ]

    def _waits(self, charge: Charge, now: float) -> Iterator[tuple[str, float]]:
        """Yield each limit, with the seconds until it no longer blocks a request."""
        if self.slots + charge.slots > (self.settings.max_running or math.inf):
            yield MAX_RUNNING, self.secs_to_an_end(now)
        yield TOKENS_PER_MINUTE, self.tokens.secs_until(charge.tokens, now)
        yield REQUESTS_PER_MINUTE, self.requests.secs_until(1, now)


class Teams(dict[str, Team]):
    """The teams by name. The default team is always among them."""

    are_defined = False

    def follow(self, settings: Settings, now: float) -> None:
        """Apply new settings. Teams that stay keep their usage, and others' requests finish."""
        wanted = {team.name: team for team in (TeamSettings(DEFAULT_TEAM), *settings.teams)}
        for name in self.keys() - wanted.keys():
            del self[name]
        for name, each in wanted.items():
            self.setdefault(name, Team(each, now)).change(each, now)
        self.are_defined = bool(settings.teams)
