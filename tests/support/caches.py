"""KV caches in plain memory, and the two ends of a transfer around them."""

import random

from baton_connector.layout.groups import Group, Kind
from baton_connector.layout.pages import Pages
from baton_connector.layout.plan import first_head
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.memory.host import HostMemory
from baton_connector.transfer.calls import dial_for_leases
from baton_connector.transfer.control import ControlServer
from baton_connector.transfer.options import Options
from baton_connector.transfer.receiver import Receiver
from baton_connector.transfer.sender import Sender
from baton_connector.wire.address import Address, Endpoint
from baton_connector.wire.client import LeaseClient
from baton_connector.wire.messages import LayerInfo
from baton_connector.wire.ticket import Ticket, new_lease_id
from tests.support.waiting import until

LAYERS = ("layer.0", "layer.1", "layer.2")
GROUPS = (Group(Kind.FULL, 100),)


class Cache:
    """One rank's cache, full of random bytes."""

    def __init__(self, seed, rank=0, ranks=1, heads=4, head_bytes=40_000, blocks=8, padding=0):
        self.first = first_head(rank, ranks, heads)
        self.heads = range(self.first, self.first + max(1, heads // ranks))
        self.head_bytes, self._head_stride = head_bytes, head_bytes + padding
        self._block_stride = len(self.heads) * self._head_stride + padding
        self._layer_bytes = blocks * self._block_stride
        self.data = bytearray(random.Random(seed).randbytes(len(LAYERS) * self._layer_bytes))
        self.memory = HostMemory(
            [
                (
                    Pages(
                        LayerInfo(name, 0, self.first, len(self.heads), head_bytes),
                        blocks,
                        index * self._layer_bytes,
                        self._block_stride,
                        self._head_stride,
                    ),
                    memoryview(self.data),
                )
                for index, name in enumerate(LAYERS)
            ]
        )

    def at(self, layer, block, head):
        start = (
            layer * self._layer_bytes
            + block * self._block_stride
            + (head - self.first) * self._head_stride
        )
        return slice(start, start + self.head_bytes)

    def after_load(self, sources, block_pairs):
        """What this cache must hold after a load: the sources' heads there, and no other change."""
        expected = bytearray(self.data)
        for layer in range(len(LAYERS)):
            for head in self.heads:
                source = next(source for source in sources if head in source.heads)
                for theirs, ours in block_pairs:
                    expected[self.at(layer, ours, head)] = source.data[
                        source.at(layer, theirs, head)
                    ]
        return expected


class Prefill:
    """A prefill engine's connector without the engine: `step` does what a vLLM step would."""

    def __init__(
        self, caches, signer, host="127.0.0.1", port=0, lease_secs=600, more=(), **options
    ):
        """`more` has further hosts for its KV ports."""
        self.host, self._lease_secs = host, lease_secs
        endpoints = [Endpoint(Address(each, 0), each) for each in (host, *more)]
        self.senders = [
            Sender(cache.memory, endpoints, Options(signer, **options), GROUPS) for cache in caches
        ]
        self.ranks = [sender.info for sender in self.senders]
        self._start = lambda: ControlServer(Address(host, port), self.ranks, signer, lease_secs)
        self.control = self._start()

    def describe_instead(self, ranks):
        self.control.close()
        self.ranks = ranks
        self.control = self._start()

    def lease(self, block_ids, request_id="request", step=True):
        lease_id = new_lease_id()
        assert self.control.open(Open(lease_id, request_id, "digest", (tuple(block_ids),)))
        if step:
            self.step()
        lease_ms = int(self._lease_secs * 1000)
        control = self.control
        return Ticket(control.engine_id, self.host, control.port, lease_id, lease_ms, "digest", {})

    def step(self):
        """Return the requests that each rank reports as sent."""
        orders, _ = self.control.take_orders()
        for sender in self.senders:
            sender.apply(orders)
        return [sender.take_finished()[0] for sender in self.senders]

    def close(self):
        for sender in self.senders:
            sender.close()
        self.control.close()


def receiving(memory, rank, signer, stall_secs=10, transport="tcp", groups=GROUPS, **options):
    options = Options(signer, transport, stall_secs=stall_secs, **options)
    return Receiver(memory, rank, options, groups)


def lease_client(signer):
    return LeaseClient(lambda address: dial_for_leases(address, signer))


def start(receiver, ticket, block_ids=(1, 2, 3), first=0, request_id="request"):
    receiver.apply([Start(request_id, ticket, (first,), (tuple(block_ids),))])


def load(receiver, ticket, block_ids=(1, 2, 3), first=0):
    start(receiver, ticket, block_ids, first)
    return until(receiver.take_finished)["request"]
