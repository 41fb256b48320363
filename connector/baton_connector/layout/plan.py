"""Plans which prefill rank gives which heads to a decode rank."""

from collections.abc import Sequence

from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import LayerInfo, Piece, RankInfo

Plan = list[tuple[RankInfo, tuple[Piece, ...]]]


def first_head(rank: int, num_ranks: int, total_heads: int) -> int:
    """Return a tensor-parallel rank's first KV head. If ranks outnumber heads, they share."""
    return rank * total_heads // num_ranks


def plan_reads(wanted: Sequence[LayerInfo], sources: Sequence[RankInfo], rank: int) -> Plan:
    """Cover each wanted head exactly once. `rank` picks among sources that hold the same head."""
    held = [{layer.name: layer for layer in source.layers} for source in sources]
    pieces: dict[int, list[Piece]] = {}
    for layer in wanted:
        head, stop = layer.first_head, layer.first_head + layer.num_heads
        while head < stop:
            holders = [
                index
                for index, layers in enumerate(held)
                if _holds(layers.get(layer.name), layer, head)
            ]
            if not holders:
                raise TransferError(
                    Reason.OTHER_FINGERPRINT,
                    f"no prefill rank holds head {head} of {layer.name} in {layer.head_bytes} "
                    "bytes a block; start both engines with the same model and cache flags",
                )
            index = holders[rank % len(holders)]
            theirs = held[index][layer.name]
            count = min(stop, theirs.first_head + theirs.num_heads) - head
            pieces.setdefault(index, []).append(Piece(layer.name, head, count))
            head += count
    return [(sources[index], tuple(some)) for index, some in pieces.items()]


def _holds(theirs: LayerInfo | None, ours: LayerInfo, head: int) -> bool:
    return (
        theirs is not None
        and (theirs.group, theirs.head_bytes) == (ours.group, ours.head_bytes)
        and theirs.first_head <= head < theirs.first_head + theirs.num_heads
    )
