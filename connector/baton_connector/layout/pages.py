"""From blocks and heads to byte ranges.

A page is one block of one layer. In it, each head is one run of bytes whose inner order belongs to
the attention kernel and is never looked into:

    offset          + block_stride      + 2 * block_stride
    | head 0 | head 1 |.| head 0 | head 1 |.| ...
    |<------>| head_stride: at least head_bytes
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import LayerInfo, Piece


@dataclass(frozen=True)
class Pages:
    """Where one layer's pages lie in its buffer. All figures are in bytes but `num_blocks`."""

    info: LayerInfo
    num_blocks: int
    offset: int
    block_stride: int
    head_stride: int

    def ranges(self, piece: Piece, block_ids: Sequence[int]) -> Iterator[tuple[int, int]]:
        """The (start, stop) of the piece's heads in each block, in wire order."""
        head_bytes = self.info.head_bytes
        first = self.offset + (piece.first_head - self.info.first_head) * self.head_stride
        if self.head_stride == head_bytes:
            starts, length = [first], piece.num_heads * head_bytes
        else:
            starts = [first + head * self.head_stride for head in range(piece.num_heads)]
            length = head_bytes
        for block_id in block_ids:
            for start in starts:
                start += block_id * self.block_stride
                yield start, start + length


@dataclass(frozen=True)
class Selection:
    """Some of a rank's KV: each piece in turn, in the blocks of its layer's cache group."""

    pieces: Sequence[Piece]
    block_ids: Sequence[Sequence[int]]  # for each cache group


def measure(selection: Selection, layers: Mapping[str, Pages]) -> int:
    """The selection's size in bytes. Raises unless all of it lies in `layers`."""
    num_bytes = 0
    for piece in selection.pieces:
        pages = layers.get(piece.layer)
        if pages is None or pages.info.group >= len(selection.block_ids):
            raise TransferError(Reason.MALFORMED, f"this rank has no layer {piece.layer!r:.100}")
        info = pages.info
        if not 0 <= piece.first_head - info.first_head <= info.num_heads - piece.num_heads:
            raise TransferError(Reason.MALFORMED, f"this rank lacks some heads of {piece}")
        block_ids = selection.block_ids[info.group]
        # Block 0 is vLLM's null block: every request shares it, and it holds nobody's KV.
        if block_ids and not 0 < min(block_ids) <= max(block_ids) < pages.num_blocks:
            raise TransferError(Reason.MALFORMED, "a block is null or lies outside the cache")
        num_bytes += len(block_ids) * piece.num_heads * info.head_bytes
    return num_bytes
