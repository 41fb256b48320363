"""What one request costs its team: expected when it comes, and counted when it has ended."""

import time

from baton_proxy.formats.usage import Usage
from baton_proxy.request.request import Request
from baton_proxy.request.services import Services
from baton_proxy.routing.line import Share
from baton_proxy.teams.team import Team


class Account:
    def __init__(self, services: Services, request: Request, team: Team) -> None:
        """Raises a 429 if the team is over a limit."""
        self._services, self._request, self._team = services, request, team
        demand, now = request.demand, time.monotonic()
        self._prompt_tokens = request.rough_tokens
        if demand.prompt is not None:
            services.router.caches.estimate(demand.prompt, demand.model)
            self._prompt_tokens = demand.prompt.tokens
        self._charge = team.admit(self._prompt_tokens, request.answer_tokens, now)
        request.share = Share(team.name, team.settings.priority, self._charge.tokens)
        self._headroom = services.router.headroom(demand.model)
        self._headroom.note_arrival(demand.priority, self._prompt_tokens, now)

    def settle(self) -> None:
        """Once the record has its outcome."""
        request, services, team = self._request, self._services, self._team
        demand, record = request.demand, request.record
        prompt, cached, output = self._usage()
        self._headroom.note_end(demand.priority)
        team.settle(self._charge, prompt, output, time.monotonic())
        if record.legs:
            more = prompt + output - self._charge.tokens
            services.queue.charge(demand.model or None, demand.priority, team.name, more)
        if prompt or output:
            record.prompt_tokens, record.cached_tokens, record.output_tokens = (
                prompt,
                cached,
                output,
            )
            services.metrics.teams.note_usage(record)

    def _usage(self) -> Usage:
        request, record = self._request, self._request.record
        told = request.usage or request.stream.usage.read()
        if told is not None and record.outcome == "ok":
            return told if told.cached is not None else told._replace(cached=record.cached_tokens)
        was_abandoned = record.outcome == "client_left" and bool(record.legs)
        if not (was_abandoned or record.outcome == "ok" or request.stream.usage.tokens):
            return Usage(0, None, 0)  # an error costs nothing
        record.estimated = True
        prompt, cached, output = told or Usage(0, record.cached_tokens, 0)
        output = max(output, request.stream.usage.tokens, request.unseen_tokens)
        return Usage(prompt or record.prompt_tokens or self._prompt_tokens, cached, output)
