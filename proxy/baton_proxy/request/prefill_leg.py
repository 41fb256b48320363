"""The leg that has a prompt's KV computed, and brings back a ticket for it."""

from baton_connector.wire.ticket import LeaseOf, lease_of
from baton_proxy.formats.tickets import Prefilled, read_prefilled
from baton_proxy.formats.usage import Usage, read_usage
from baton_proxy.request.lease import Lease
from baton_proxy.request.leg import Leg
from baton_proxy.scheduler.job import Outcome


class PrefillLeg(Leg):
    lease: Lease | None = None  # once it has begun
    # The rest are known once the engine has answered, unless it has rejected the request.
    prefilled: Prefilled | None = None
    ticket: LeaseOf | None = None  # if that has one of BatonConnector's
    usage: Usage | None = None

    @property
    def could_lend_early(self) -> bool:
        """Whether the legs can overlap. A prompt of one chunk takes one step, so it cannot."""
        if (report := self.engine.work.report) is None or (traits := report.traits) is None:
            return False
        is_long = (
            prompt := self._payload.prompt
        ) and prompt.tokens + prompt.output_tokens > traits.chunk_tokens
        return bool(is_long and traits.lends_early and report.controls)

    async def begin(self, is_early: bool) -> Lease:
        self.request.timeline.begin("prefill_leg")
        await self._prepare()
        self.lease = Lease(self.engine, is_early)
        return self.lease

    async def run(self, lease: Lease) -> None:
        """Send the leg, and read its answer."""
        request, overrides, body = self.request, self.request.stream.overrides, self._payload.body
        body = self._with_fetch_hint(body.changed(overrides) if overrides else body)
        request.caller.goes_on = None if lease.early_id else lease.see_through
        try:
            await self._send(request.route.prefill_body(body, lease.id, lease.early_id))
        finally:
            request.caller.goes_on = None
        if self.answer.status == 200:
            self.engine.note_answer()
            self.prefilled = prefilled = read_prefilled(self.data)
            self.ticket = lease_of(prefilled.kv_transfer_params)
            self.usage = read_usage(prefilled.usage or {})
            self.seat.outcome = Outcome(self.usage.prompt, self.usage.cached)
            request.services.metrics.note_prefill(self.usage.prompt, self.usage.cached)
