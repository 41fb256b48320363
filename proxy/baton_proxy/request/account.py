"""Charges a request to its team: an estimate on arrival, and the actual tokens at the end."""

from baton_proxy.formats.usage import Usage
from baton_proxy.replicas.accounts import Accounts
from baton_proxy.teams.team import Answers, Charge, Team


class Account:
    __slots__ = ("_accounts", "_charge", "priority", "prompt_tokens", "team")

    def __init__(self, accounts: Accounts, team: Team, priority: int) -> None:
        self._accounts, self.team, self.priority = accounts, team, priority
        self.prompt_tokens = 0  # an estimate
        self._charge: Charge | None = None  # it stays None on the routes that need no engine core

    @property
    def is_open(self) -> bool:
        return self._charge is not None

    @property
    def charged_tokens(self) -> int:
        return self._charge.tokens if self._charge else 0

    async def open(self, prompt_tokens: int, answers: Answers) -> None:
        """Charge the estimated tokens to the team. Raises a 429 if it is over a limit."""
        self.prompt_tokens = prompt_tokens
        self._charge = await self._accounts.admit(self.team, prompt_tokens, answers)

    def close(self, used: Usage) -> None:
        assert self._charge is not None
        self._accounts.settle(self._charge, used.prompt, used.output)
