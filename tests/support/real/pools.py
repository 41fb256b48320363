"""Engines on tiny models that play either role, so that a few of them make many pairs."""

import contextlib
import json
from itertools import count

from baton_connector.wire.fetching import write_hint
from baton_connector.wire.ticket import new_lease_id
from baton_proxy.fleet.report import read_report
from tests.support.cluster import Cluster, assert_same, complete
from tests.support.engines import baton_engine, plain_engine, proxy
from tests.support.real.models import CONTEXT

STAGED = ("--worker-extension-cls", "tests.support.real.staging.Saboteur")
CHUNK_TOKENS = 128
IN_CHUNKS = ("--max-num-batched-tokens", str(CHUNK_TOKENS), "--max-num-seqs", "16")

_seeds = count()


class Engines(contextlib.ExitStack):
    """Starts engines side by side, and stops them all at the end."""

    def __init__(self, logs):
        super().__init__()
        self._logs = logs

    def plain(self, model, *flags):
        return self._own(plain_engine(self._logs / "plain.log", model, CONTEXT, flags))

    def baton(self, name, model, *flags, blocks=64, **settings):
        transfer = {
            "kv_connector": "BatonConnector",
            "kv_role": "kv_both",
            "kv_load_failure_policy": "recompute",
            "kv_connector_extra_config": {"lease_secs": 600, **settings},
        }
        flags += ("--kv-transfer-config", json.dumps(transfer))
        flags += ("--num-gpu-blocks-override", str(blocks))
        return self._own(baton_engine(self._logs / f"{name}.log", "prefill", *flags, model=model))

    def _own(self, server):
        return self.enter_context(contextlib.closing(server))


def ready(*servers):
    return [server.wait_until_ready() for server in servers]


def hint_for(holder):
    """As the proxy writes it."""
    return write_hint(
        new_lease_id(), read_report(holder.http.get("/metrics").content).signed_addresses, 60
    )


class Pair(Cluster):
    """Two engines and the plain one that they must equal, with the test in the proxy's place."""

    def __new__(cls, plain, prefill, decode):
        return super().__new__(cls, plain, prefill, decode, None)

    def fresh(self, length):
        return self.plain.tokens(f"fresh {next(_seeds)}", length)

    def split(self, prompt, ticket=None, **options):
        """Check the answer for a prompt, and return the work that it took."""
        with self.watch() as work:
            ticket = ticket or self.ticket(prompt)
            answer = complete(self.decode, prompt, kv_transfer_params=ticket, **options)
        assert_same(answer, complete(self.plain, prompt, **options))
        return work

    def check_overlaps(self, logs, lengths):
        """Through a proxy. The prefill engine must compute in chunks, and slowly."""
        with contextlib.closing(proxy(logs / "proxy.log", self.prefill, self.decode)) as front:
            front.wait_until_ready()
            for length in lengths:
                prompt = self.fresh(length)
                with self.watch() as work:
                    assert_same(complete(front, prompt), complete(self.plain, prompt))
                assert (work.loaded >= length - 1, work.recomputes()) == (True, 0)
                assert work.received_bytes == work.sent_bytes > work.early_bytes > 0

    def check_crosses(self, lengths, stops_early=()):
        for length in lengths:
            work = self.split(self.fresh(length))
            assert (work.loaded, work.recomputes()) == (length - (length in stops_early), 0), length
            assert work.computed <= 1
            assert work.received_bytes == work.sent_bytes > 0

    def check_fetches(self, held, length, fetched):
        """The prefill engine has read `held` tokens of a prompt, and is idle when it is asked."""
        prompt = self.fresh(length)
        complete(self.prefill, prompt[:held], max_tokens=1)
        work = self.split(prompt, hint_for(self.prefill))
        assert (work.loaded, work.computed, work.recomputes()) == (fetched, length - fetched, 0)
        assert work.received_bytes == work.sent_bytes > 0
