"""Runs an attempt's decode leg beside its prefill leg, from the moment that the prefill begins."""

import asyncio
from typing import Any

from baton_proxy.loop.jobs import abandon, first_of
from baton_proxy.request.decode_leg import DecodeLeg
from baton_proxy.request.lease import Lease
from baton_proxy.request.prefill_leg import PrefillLeg
from baton_proxy.upstream.control import Subscription


class Overlap:
    """Runs both legs at once. Output is held until the prefill leg returns its token counts."""

    def __init__(self, prefill: PrefillLeg, decode: DecodeLeg) -> None:
        self.has_decode_leg = False  # it was given the early ticket, and that still holds
        self._prefill, self._decode = prefill, decode
        self._tasks: list[asyncio.Task[Any]] = []  # the prefill leg's, then the decode leg's

    async def run(self, lease: Lease) -> bool:
        """Return true once the prefill leg is answered, or false if the decode leg has an error.

        Raises the failure of either. That of the prefill comes first, as it causes the other's.
        """
        leg, request = self._prefill, self._prefill.request
        news = request.services.controls.subscribe(
            request.controls(leg.engine), lease.early_id or ""
        )
        prefilling = asyncio.create_task(leg.run(lease))
        decoding = asyncio.create_task(self._decode_early(lease, news, prefilling))
        self._tasks = [prefilling, decoding]
        try:
            await first_of(prefilling, news.withdrawn, decoding)
            if not (prefilling.done() or news.withdrawn.done()):
                if decoding.result():
                    prefilling.cancel()
                    return False
                await first_of(prefilling, news.withdrawn)
        finally:
            news.close()
        if news.withdrawn.done():
            self._drop_decode_leg(lease)
        await prefilling
        # The news of a withdrawal can be lost, and the answer then has another ticket.
        if not (self.has_decode_leg and leg.prefilled and lease.keeps_early_ticket(leg.ticket)):
            self._drop_decode_leg(lease)
        return True

    async def finish(self) -> None:
        """Wait until the decode leg is open, now that the prefill has ended."""
        self._decode.note_prefill_ended()
        if not self._decode.is_open:
            await self._tasks[1]
        self._tasks[1].cancel()

    def close(self) -> None:
        for task in self._tasks:
            abandon(task)
        self._tasks.clear()  # they refer back to us, and the cycle would keep the request's body
        self._decode.hang_up()

    async def _decode_early(
        self, lease: Lease, news: Subscription, prefilling: "asyncio.Task[None]"
    ) -> bool:
        """Send the decode leg with the early ticket. Return whether it fails during the prefill."""
        leg, ticket = self._decode, await news.begun
        if prefilling.done() or news.withdrawn.done() or not leg.engine.is_healthy:
            return False
        lease.lend_early(ticket)
        self.has_decode_leg = leg.is_early = True
        await leg.open(lease)
        return leg.is_early and await leg.ends_badly()

    def _drop_decode_leg(self, lease: Lease) -> None:
        """Cancel the decode leg, whose ticket is void. Its seat is kept for the final ticket."""
        self._tasks[1].cancel()
        if self.has_decode_leg:
            self.has_decode_leg = False
            self._decode.hang_up("its ticket was withdrawn")
            self._decode.request.timeline.end("decode_leg", is_cut=True)
            lease.end_loan()
