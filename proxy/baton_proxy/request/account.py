"""Charges a request to its team: an estimate on arrival, and the actual tokens at the end."""

import time

from baton_proxy.formats.usage import Usage
from baton_proxy.teams.team import Charge, Team


class Account:
    __slots__ = ("_charge", "priority", "prompt_tokens", "team")

    def __init__(self, team: Team, priority: int) -> None:
        self.team, self.priority = team, priority
        self.prompt_tokens = 0  # an estimate
        self._charge: Charge | None = None  # it stays None on the routes that need no engine core

    @property
    def is_open(self) -> bool:
        return self._charge is not None

    @property
    def charged_tokens(self) -> int:
        return self._charge.tokens if self._charge else 0

    def open(self, prompt_tokens: int, answer_tokens: int) -> None:
        """Charge the estimated tokens to the team. Raises a 429 if it is over a limit."""
        self.prompt_tokens = prompt_tokens
        self._charge = self.team.admit(prompt_tokens, answer_tokens, time.monotonic())

    def close(self, used: Usage) -> None:
        assert self._charge is not None
        self.team.settle(self._charge, used.prompt, used.output, time.monotonic())
