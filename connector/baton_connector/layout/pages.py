"""Turns blocks, heads and tokens into byte ranges.

A page is one block of one layer. It has one plane, or two where keys and values lie apart. In a
plane each head is one run of bytes, its slab:

    offset          + block_stride      + 2 * block_stride
    | head 0 | head 1 |.| head 0 | head 1 |.| ...        the next plane starts plane_stride later
    |<------>| head_stride: at least a slab

The order within a slab belongs to the attention kernel. Where that is known to be token after
token, `token_bytes` says so, and a transfer can begin and end within a block.
"""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass

from baton_connector.layout.groups import NULL_BLOCK
from baton_connector.wire.failure import Reason, TransferError
from baton_connector.wire.messages import LayerInfo, Piece


@dataclass(frozen=True)
class Pages:
    """Where one layer's pages lie in its buffer. Offsets and strides are in bytes."""

    info: LayerInfo
    num_blocks: int
    offset: int
    block_stride: int
    head_stride: int
    planes: int = 1
    plane_stride: int = 0
    token_bytes: int = 0
    # Set if heads cannot be told apart. The page is then one "head", numbered by its rank, and
    # this names its inner order, which the other engine must share.
    whole_order: str = ""

    @property
    def slab_bytes(self) -> int:
        return self.info.head_bytes // self.planes

    def last_slab_bytes(self, num_tokens: int) -> int:
        """Return how much of a slab is valid in the last block of so many tokens."""
        return num_tokens * self.token_bytes % self.slab_bytes or self.slab_bytes

    def ranges(
        self, piece: Piece, block_ids: Sequence[int], num_tokens: int = 0, skipped_tokens: int = 0
    ) -> Iterator[tuple[int, int]]:
        """Yield the (start, stop) of the piece's heads in each block and plane, in wire order."""
        origin = self.offset + (piece.first_head - self.info.first_head) * self.head_stride
        for count, block_id in enumerate(block_ids, 1):
            is_last = count == len(block_ids)
            skipped = skipped_tokens * self.token_bytes if count == 1 else 0
            length = (self.last_slab_bytes(num_tokens) if is_last else self.slab_bytes) - skipped
            for plane in range(self.planes):
                first = origin + block_id * self.block_stride + plane * self.plane_stride + skipped
                if length == self.head_stride:
                    yield first, first + piece.num_heads * length
                    continue
                for head in range(piece.num_heads):
                    start = first + head * self.head_stride
                    yield start, start + length


@dataclass(frozen=True)
class Selection:
    """Some of a rank's KV: each piece in turn, in the blocks of its layer's cache group."""

    pieces: Sequence[Piece]
    block_ids: Sequence[Sequence[int]]  # for each cache group
    num_tokens: int = 0  # where in the prompt the last blocks end; 0 if they are full
    skipped_tokens: Sequence[int] = ()  # for each cache group: left out of its first block

    def skipped_in(self, group: int) -> int:
        return self.skipped_tokens[group] if self.skipped_tokens else 0


def measure(selection: Selection, layers: Mapping[str, Pages]) -> int:
    """Return the selection's size in bytes. Raises unless all of it lies in `layers`."""
    num_bytes = 0
    for piece in selection.pieces:
        pages = layers.get(piece.layer)
        if pages is None or pages.info.group >= len(selection.block_ids):
            raise TransferError(Reason.MALFORMED, f"this rank has no layer {piece.layer!r:.100}")
        info = pages.info
        if not 0 <= piece.first_head - info.first_head <= info.num_heads - piece.num_heads:
            raise TransferError(Reason.MALFORMED, f"this rank lacks some heads of {piece}")
        block_ids = selection.block_ids[info.group]
        if not block_ids:
            continue
        # Every request shares the null block, and it holds nobody's KV.
        if not NULL_BLOCK < min(block_ids) <= max(block_ids) < pages.num_blocks:
            raise TransferError(Reason.MALFORMED, "a block is null or lies outside the cache")
        last_bytes = pages.planes * pages.last_slab_bytes(selection.num_tokens)
        skipped = pages.planes * pages.token_bytes * selection.skipped_in(info.group)
        head_bytes = (len(block_ids) - 1) * info.head_bytes + last_bytes - skipped
        num_bytes += piece.num_heads * head_bytes
    return num_bytes
