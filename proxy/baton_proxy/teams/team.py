"""Keeps a team's account, against its limits: its open requests, and its tokens a minute."""

import math
from collections.abc import Iterator

from msgspec import Struct

from baton_proxy.settings import DEFAULT_TEAM, Settings, TeamSettings

MAX_RUNNING, TOKENS_PER_MINUTE = LIMITS = ("max_running", "tokens_per_minute")  # metric labels
HEADER_NAMES = [
    f"x-ratelimit-{name}-{unit}"
    for name in ("limit", "remaining", "reset")
    for unit in ("requests", "tokens")
]

_MINUTE_SECS = 60.0
_WEIGHT = 0.1  # of the last request, in the means
_MAX_GUESS_SECS = 60
_MOST_ANSWER_TOKENS = 4096  # that are expected of an answer, until the team has had one


class Charge(Struct, eq=False):
    """What one request is expected to use, until it has ended."""

    tokens: int
    since: float
    is_foreign: bool = False  # the request is another replica's


class Team:
    def __init__(self, settings: TeamSettings, now: float) -> None:
        self.name = settings.name
        self._adopt(settings)
        self.running: dict[Charge, None] = {}  # oldest first
        self._used, self._used_at = 0.0, now  # tokens that have not been refilled yet
        self._mean_output: float | None = None
        self._mean_secs = 0.0

    def change(self, settings: TeamSettings, now: float) -> None:
        self._refill(now)
        self._adopt(settings)

    def estimate(self, prompt_tokens: int, answer_tokens: int, now: float) -> Charge:
        """Return a request's charge. `answer_tokens` is its limit, or else a guess."""
        answer_tokens = min(answer_tokens, math.ceil(self._mean_output or _MOST_ANSWER_TOKENS))
        return Charge(prompt_tokens + answer_tokens, now)

    def obstacle(self, charge: Charge, now: float) -> tuple[str, int] | None:
        """Return the limit that blocks a request for longest, if any does, and its seconds."""
        self._refill(now)
        if not (self.has_limits and (waits := dict(self._waits(charge)))):
            return None
        limit = max(waits, key=waits.__getitem__)
        return limit, max(1, math.ceil(waits[limit]))

    def open(self, charge: Charge, now: float) -> None:
        self._refill(now)
        self._used += charge.tokens
        self.running[charge] = None

    def debt(self, now: float) -> float:
        """Return the tokens that the team has used, and that have not been refilled."""
        self._refill(now)
        return self._used

    def owe(self, tokens: float, now: float) -> None:
        """Take on the debt that another replica knows of, if that is greater."""
        self._used = max(self.debt(now), tokens)

    def settle(self, charge: Charge, prompt_tokens: int, output_tokens: int, now: float) -> None:
        del self.running[charge]
        self._refill(now)
        self._used = max(0.0, self._used + prompt_tokens + output_tokens - charge.tokens)
        if output_tokens and self._mean_output is None:
            self._mean_output, self._mean_secs = output_tokens, now - charge.since
        elif output_tokens and self._mean_output is not None:
            self._mean_output += _WEIGHT * (output_tokens - self._mean_output)
            self._mean_secs += _WEIGHT * (now - charge.since - self._mean_secs)

    def headers(self, now: float) -> list[tuple[bytes, bytes]]:
        """Return OpenAI's rate-limit headers, for the limits that the team has."""
        states = []
        if most := self.settings.max_running:
            left = most - len(self.running)
            states.append((b"requests", most, left, 0 if left > 0 else self._secs_to_an_end(now)))
        if most := self.settings.tokens_per_minute:
            self._refill(now)
            refill_secs = self._used / most * _MINUTE_SECS
            states.append((b"tokens", most, int(most - self._used), refill_secs))
        return [
            (b"x-ratelimit-%b-%b" % (name, unit), value)
            for unit, limit, left, secs in states
            for name, value in (
                (b"limit", b"%d" % limit),
                (b"remaining", b"%d" % max(0, left)),
                (b"reset", b"%ds" % math.ceil(secs)),
            )
        ]

    def _adopt(self, settings: TeamSettings) -> None:
        self.settings = settings
        self.has_limits = bool(settings.max_running or settings.tokens_per_minute)
        ttft_ms, itl_ms = settings.first_token_target_ms, settings.token_gap_target_ms
        self.ttft_secs = ttft_ms / 1000 if ttft_ms else None  # its own targets, if it has any
        self.itl_secs = itl_ms / 1000 if itl_ms else None

    def _waits(self, charge: Charge) -> Iterator[tuple[str, float]]:
        """Yield each limit that blocks a request, with the seconds until it no longer will."""
        if len(self.running) >= (self.settings.max_running or math.inf):
            yield MAX_RUNNING, self._secs_to_an_end(charge.since)
        # A request larger than the limit must be served some time: when the allowance is full.
        most = self.settings.tokens_per_minute
        if most and (lack := self._used + min(charge.tokens, most) - most) > 0:
            yield TOKENS_PER_MINUTE, lack / most * _MINUTE_SECS

    def _secs_to_an_end(self, now: float) -> float:
        oldest = next(iter(self.running))
        return min(max(1.0, oldest.since + self._mean_secs - now), _MAX_GUESS_SECS)

    def _refill(self, now: float) -> None:
        most, secs, self._used_at = self.settings.tokens_per_minute, now - self._used_at, now
        self._used = max(0.0, self._used - most * secs / _MINUTE_SECS) if most else 0.0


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
