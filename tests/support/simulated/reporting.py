"""A stand-in engine with slots, a prefix cache, and the metrics that tell of them."""

import asyncio
import json
from collections import Counter

import msgspec

from baton_connector.wire.traits import Traits
from tests.support.stand_in import StandIn, event
from tests.support.waiting import eventually


class Reporting(StandIn):
    """Requests run until `gate` is set, and then for `secs`. `weights` makes it a Baton engine."""

    def __init__(self, model="model", slots=1000, weights=None, secs=0, **cache):
        super().__init__(model)
        self.weights, self.secs, self.slots = weights, secs, slots
        self.cache = {"block_size": 16, "num_gpu_blocks": 10_000, **cache}
        self.gate, self._free = asyncio.Event(), asyncio.Semaphore(slots)
        self.gate.set()
        self.running = self.waiting = self.most_waiting = self.stored_tokens = self.scrapes = 0
        self.kv_usage, self.peer_loads = 0, Counter()
        self.has_stepped, self.usage = True, None
        self.kernel, self.abilities = {}, {}  # more of its fingerprint, and of its traits
        self.more_metrics = []
        self.peers = {}  # by control port: the prefill engines whose KV it can judge
        self.unreachable = set()

    @property
    def metrics(self):
        self.scrapes += 1
        cache = ",".join(f'{name}="{value}"' for name, value in self.cache.items())
        lines = [
            f'num_requests_running{{engine="0"}} {self.running}',
            f'num_requests_waiting{{engine="0"}} {self.waiting}',
            f'kv_cache_usage_perc{{engine="0"}} {self.kv_usage}',
            f"cache_config_info{{{cache}}} 1.0",
            f"generation_tokens_total {self.stored_tokens}",
            *self.more_metrics,
        ]
        if self.weights is not None:
            lines.append(f"baton_slots {self.slots}")
            if self.has_stepped or self.probes_for_tokens:
                traits = msgspec.json.encode(
                    Traits({"weights": self.weights, **self.kernel}, **self.abilities)
                ).decode()
                lines.append(f"baton_traits{{traits={json.dumps(traits)}}} 1.0")
        for (peer, outcome), count in self.peer_loads.items():
            lines.append(f'baton_peer_loads_total{{outcome="{outcome}",peer="{peer}"}} {count}')
        return "".join(f"vllm:{line}\n" for line in lines)

    @metrics.setter
    def metrics(self, _):
        pass

    @property
    def tickets(self):
        """Those that it was sent."""
        params = (seen.body.get("kv_transfer_params") or {} for seen in self.seen)
        return [each["baton"] for each in params if "baton" in each]

    @property
    def recomputes(self):
        return sum(count for (_, outcome), count in self.peer_loads.items() if outcome != "ok")

    def kill(self):
        super().kill()
        self.gate.set()

    async def answer(self, seen, reply):
        self.waiting += 1
        self.most_waiting = max(self.most_waiting, self.waiting + self.running - self.slots)
        async with self._free:
            self.waiting -= 1
            self.running += 1
            try:
                self._load((seen.body.get("kv_transfer_params") or {}).get("baton"))
                await self.gate.wait()
                await asyncio.sleep(self.secs)
            finally:
                self.running -= 1
        choices = [{"text": self.url, "finish_reason": "stop"}]
        if not seen.body.get("stream"):
            answer = {"choices": choices, "kv_transfer_params": self.ticket_for(seen)}
            await reply.json(answer | ({"usage": self.usage} if self.usage else {}))
            return
        await reply.start_stream()
        await reply.chunk(event({"choices": choices}) + b"data: [DONE]\n\n")
        await reply.chunk(b"")

    def _load(self, ticket):
        if ticket and (peer := self.peers.get(ticket["port"])):
            outcome = "ok" if peer.weights == self.weights else "other_fingerprint"
            outcome = "unreachable" if peer in self.unreachable else outcome
            self.peer_loads[f"127.0.0.1:{ticket['port']}", outcome] += 1


async def next_reports(*engines):
    """A page is in the proxy's hands once the next has been asked for."""
    wanted = [engine.scrapes + 2 for engine in engines]
    await eventually(lambda: all(e.scrapes >= n for e, n in zip(engines, wanted, strict=True)))
