"""Cuts a read into parts by token, so that each can cross as soon as it has been computed.

With blocks of 1,024 tokens, and parts that end at 512, 1,536 and 2,100:

    attention    | 1 : 2 | 2 : 3 | 3 |
    state        | 3 |                     every token rewrites it, so it goes with the last
"""

import math
from collections.abc import Iterable, Sequence

from baton_connector.layout.groups import Group
from baton_connector.layout.pages import Pages

Positions = Sequence[tuple[int, int]]  # for each cache group: first block, and last + 1


def part_of(
    positions: Positions, groups: Sequence[Group], tokens: range, num_tokens: int
) -> tuple[Positions, Sequence[int]]:
    """Return the blocks that hold `tokens`, and how many tokens to skip in each first block."""
    within, skipped = [], []
    for (first, stop), group in zip(positions, groups, strict=True):
        offset = 0
        if group.only_grows:
            block, offset = divmod(tokens.start, group.block_size)
            offset = offset if block >= first else 0
            first, stop = max(first, block), min(stop, group.num_blocks(tokens.stop))
        elif tokens.stop < num_tokens:
            stop = first
        within.append((first, stop) if first < stop else (0, 0))
        skipped.append(offset)
    return within, skipped


def grain_tokens(groups: Sequence[Group], layers: Iterable[Pages]) -> int:
    """Return the multiple at which a part may end, since some kernels' blocks cannot be cut."""
    uncut = {groups[pages.info.group] for pages in layers if not pages.token_bytes}
    return math.lcm(*(group.block_size for group in uncut if group.only_grows))
