"""Charges a request to its team: an estimate on arrival, and the actual tokens at the end."""

import time

from baton_proxy.formats.usage import Usage
from baton_proxy.request.services import Services
from baton_proxy.routing.fair_queue import NO_SHARE, Share
from baton_proxy.routing.reservation import PriorityReservation
from baton_proxy.teams.team import Charge, Team


class Account:
    __slots__ = ("_open", "_services", "model", "priority", "prompt_tokens", "team")

    def __init__(self, services: Services, team: Team, model: str | None, priority: int) -> None:
        self.team, self.model, self.priority = team, model, priority
        self.prompt_tokens = 0  # an estimate
        self._services = services
        # It stays None on the routes that need no engine core.
        self._open: tuple[Charge, PriorityReservation] | None = None

    @property
    def is_open(self) -> bool:
        return self._open is not None

    @property
    def share(self) -> Share:
        if self._open is None:
            return NO_SHARE
        return Share(self.team.name, self.team.settings.priority, self._open[0].tokens)

    def open(self, prompt_tokens: int, answer_tokens: int) -> None:
        """Charge the estimated tokens to the team. Raises a 429 if it is over a limit."""
        self.prompt_tokens, now = prompt_tokens, time.monotonic()
        charge = self.team.admit(prompt_tokens, answer_tokens, now)
        self._open = charge, self._services.router.reservation(self.model)
        self._open[1].note_arrival(self.priority, prompt_tokens, now)

    def close(self, used: Usage, has_reached_an_engine: bool) -> None:
        assert self._open is not None
        charge, reservation = self._open
        reservation.note_end(self.priority)
        self.team.settle(charge, used.prompt, used.output, time.monotonic())
        if has_reached_an_engine:
            more = used.prompt + used.output - charge.tokens
            self._services.queue.charge(self.model or None, self.priority, self.team.name, more)
