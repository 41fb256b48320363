"""Cuts a read into stripes, each of which crosses on a connection of its own.

A stripe is a run of heads, layer after layer, with all their tokens. So each is a whole read, and
all of them have work whenever a running prefill has computed more.

    | layer 0: heads 0-7 | layer 1: heads 0-3 : heads 4-7 | layer 2: heads 0-7 |
    |<-------------- stripe 0 --------------->:<---------- stripe 1 ---------->|
"""

from bisect import bisect
from collections.abc import Mapping, Sequence
from itertools import accumulate

from baton_connector.wire.messages import Piece


def cut_into_stripes(
    piece_bytes: Mapping[Piece, int], shares: Sequence[float]
) -> list[tuple[Piece, ...]]:
    """Return a stripe for each share in turn, as far as there are heads, with that part of all.

    No share is skipped however small it is, since a link that carries nothing is never timed.
    """
    if len(shares) == 1:
        return [tuple(piece_bytes)]
    scale = sum(piece_bytes.values()) / sum(shares)
    ends = [share * scale for share in accumulate(shares[:-1])]
    stripes: list[list[Piece]] = []
    done = 0.0
    for piece, num_bytes in piece_bytes.items():
        head_bytes, first = num_bytes / piece.num_heads, piece.first_head
        stop = first + piece.num_heads
        for head in range(first, stop):
            if bisect(ends, done + head_bytes / 2) >= len(stripes):
                if head > first:
                    stripes[-1].append(Piece(piece.layer, first, head - first))
                stripes.append([])
                first = head
            done += head_bytes
        stripes[-1].append(Piece(piece.layer, first, stop - first))
    return [tuple(stripe) for stripe in stripes]
