"""Stand-in engines whose legs can overlap. The prefill engine has a real control socket."""

import asyncio

import msgspec

from baton_connector.ledger.leases import Open
from baton_connector.wire.signing import NO_SECRET
from baton_connector.wire.ticket import Ticket, requested_early_lease_id, write_ticket
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import StandIn, usage


class EarlyPrefill(Reporting):
    """A prompt begins when `may_begin` is set, and ends when `gate` is."""

    def __init__(self, lends_early=True):
        super().__init__(weights="same")
        self.abilities = {"lends_early": lends_early}
        self.more_metrics = [f'baton_control{{host="127.0.0.1",port="{self.control.port}"}} 1']
        self.may_begin, self.status, self.left = asyncio.Event(), 200, 0
        self.may_begin.set()
        self.gate.clear()

    def preempt(self):
        self._is_early = not self.control.withdraw(self._lease.lease_id)

    async def answer(self, seen, reply):
        await self.may_begin.wait()
        early_id = requested_early_lease_id(seen.body.get("kv_transfer_params"))
        self._lease = lease = Open(early_id, "request", "digest", ())
        ticket = Ticket("engine", "127.0.0.1", self.control.port, early_id, 600_000, "digest", {})
        early = write_ticket(msgspec.structs.replace(ticket, is_early=True), NO_SECRET)
        self._is_early = bool(early_id) and self.control.begin(lease, early)
        if not await passes(self.gate, reply):
            self.left += 1
            self.control.withdraw(early_id)
            return
        if not self._is_early:
            params = self.ticket_for(seen)
        else:
            params = write_ticket(ticket, NO_SECRET) if self.control.open(lease) else None
        await reply.json({"usage": usage(128), "kv_transfer_params": params}, self.status)


class GatedDecode(Reporting):
    """Answers when `gate` is set."""

    def __init__(self):
        super().__init__(weights="same")
        self.left = 0

    async def answer(self, seen, reply):
        if await passes(self.gate, reply):
            await StandIn.answer(self, seen, reply)
        else:
            self.left += 1


async def passes(gate, reply):
    """False if the caller leaves first."""
    waits = [asyncio.create_task(each) for each in (gate.wait(), reply.until_caller_leaves())]
    await asyncio.wait(waits, return_when=asyncio.FIRST_COMPLETED)
    for each in waits:
        each.cancel()
    await asyncio.wait(waits)
    return gate.is_set()
