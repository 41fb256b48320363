"""A stand-in engine that lends its cache and fetches, as far as the proxy can see."""

import asyncio
import time

from baton_connector.wire.fetching import read_hint
from baton_connector.wire.messages import Fetched
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import writes


class Sharing(Reporting):
    """Its streams are `writes`'. `outcome` is what it tells of each hint; None tells nothing."""

    def __init__(self, weights="same", slots=1000, can_share=True, **options):
        super().__init__(weights=weights, slots=slots)
        self.abilities = {"lends_cache": can_share, "fetches": can_share, "token_bytes": 1000}
        self.signed_address, self.outcome, self.left = f"card-{self.control.port}", "loaded", 0
        self.more_metrics = [f'baton_control{{host="127.0.0.1",port="{self.control.port}"}} 1']
        self.more_metrics += [f'baton_card{{card="{self.signed_address}"}} 1'] * can_share
        self.write(**options)

    @property
    def hints(self):
        found = (read_hint(seen.body.get("kv_transfer_params")) for seen in self.seen)
        return [hint for hint in found if hint]

    def write(self, pause_secs=0.01, **options):
        writes(self, pause_secs=pause_secs, **options)
        stream = self.behave

        async def behave(seen, reply):
            if (hint := read_hint(seen.body.get("kv_transfer_params"))) and self.outcome:
                self.control.tell(Fetched(hint.id, self.outcome, 96, (1, 1)))
                # The rest of the prompt takes a step. Threads carry the result, in real time.
                await asyncio.to_thread(time.sleep, 0.1)
            try:
                await stream(seen, reply)
            except ConnectionError:
                self.left += 1
                raise

        self.behave = behave
