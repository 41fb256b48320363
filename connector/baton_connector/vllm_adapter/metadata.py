"""What vLLM carries between the scheduler side and the ranks of one engine."""

from dataclasses import dataclass, field

from vllm.distributed.kv_transfer.kv_connector.v1.base import (
    KVConnectorHandshakeMetadata,
    KVConnectorMetadata,
    KVConnectorWorkerMetadata,
)

from baton_connector.ledger.leases import Order
from baton_connector.ledger.loads import Cancel, Outcome, Start
from baton_connector.wire.messages import LayerInfo, RankInfo

Rank = tuple[int, int]  # the pipeline stage, and the tensor-parallel rank


@dataclass
class Handshake(KVConnectorHandshakeMetadata):
    """What each rank tells the scheduler side, once, at start-up."""

    layers: tuple[LayerInfo, ...]
    kernel: str
    sender: RankInfo | None  # None on an engine that only loads
    whole_orders: frozenset[str]  # of the pages that cannot be split by head
    lends_early: bool  # the rank can stop a read before a step writes to the cache
    has_siblings: bool = False  # under MultiConnector
    has_lmcache: bool = False  # one of the siblings is LMCache's


@dataclass
class Orders(KVConnectorMetadata):
    """What the scheduler side tells every rank in each step."""

    leases: list[Order]
    loads: list[Start | Cancel]
    erasures: list[list[int]]  # block ids, for each cache group
    wants_handshake: bool
    computes: bool  # the step has a forward pass
    has_streams: bool  # some requests are decoding, and a copy would add to their ITL


@dataclass
class Reports(KVConnectorWorkerMetadata):
    """What the ranks tell the scheduler side, so that a request counts once, not once a rank."""

    outcomes: list[tuple[str, Outcome]] = field(default_factory=list)
    sent_bytes: int = 0
    handshakes: dict[Rank, Handshake] = field(default_factory=dict)
    unpinned: list[str] = field(default_factory=list)  # cached prefixes that a rank is done with

    def aggregate(self, other: KVConnectorWorkerMetadata) -> "Reports":
        assert isinstance(other, Reports)
        return Reports(
            self.outcomes + other.outcomes,
            self.sent_bytes + other.sent_bytes,
            self.handshakes | other.handshakes,
            self.unpinned + other.unpinned,
        )
