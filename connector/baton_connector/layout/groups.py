"""Which tokens and blocks of a prompt cross, for each kind of cache group.

Block tables are positional: entry `i` covers the tokens from `i * block_size`. For 700 tokens in
blocks of 128, with `.` for vLLM's null block:

    full            | 0 | 1 | 2 | 3 | 4 | 5 |
    window of 256   | . | . | . | 3 | 4 | 5 |
    state           | . | . | . | . | . | 5 |    or one block, however long the prompt
"""

from collections.abc import Sequence
from enum import Enum
from typing import NamedTuple

NULL_BLOCK = 0


class Kind(str, Enum):
    FULL = "full"
    WINDOW = "window"  # a token sees the last `span` tokens
    CHUNKED = "chunked"  # a token sees its own chunk of `span` tokens
    STATE = "state"  # every token rewrites it: recurrent state, or a window shifted in place
    LOCAL = "local"  # vLLM says that it must not cross


class Group(NamedTuple):
    kind: Kind
    block_size: int  # 0 if one block serves a request of any length
    span: int = 0

    def num_blocks(self, num_tokens: int) -> int:
        """Return the length of the block table for so many tokens."""
        return -(-num_tokens // self.block_size) if self.block_size else 1

    def can_repeat_last(self, num_tokens: int) -> bool:
        """Whether the last token can be computed again from what an engine keeps after it."""
        if self.kind is Kind.STATE:
            return False
        return self.first_seen(num_tokens) == self.first_seen(num_tokens - 1)

    def missing(
        self, table: Sequence[int], num_local_tokens: int, num_tokens: int
    ) -> tuple[int, tuple[int, ...]]:
        """Return the first position and the ids of the blocks in use that are not hits."""
        if self.kind is Kind.LOCAL:
            return 0, ()
        first = num_local_tokens // self.block_size if self.block_size else 0
        first, stop = max(first, self.first_seen(num_tokens)), self.num_blocks(num_tokens)
        while first < min(stop, len(table)) and table[first] == NULL_BLOCK:
            first += 1
        return first, tuple(table[first:stop])

    @property
    def only_grows(self) -> bool:
        """Whether a token's entry, once computed, stays as it is."""
        return self.kind not in (Kind.STATE, Kind.LOCAL)

    def kept_blocks(self, table: Sequence[int], num_tokens: int) -> tuple[int, ...]:
        """Return a running prefill's table with only the blocks that it will hold at its end."""
        if not self.only_grows:
            return ()
        first = min(self.first_seen(num_tokens), len(table))
        return (NULL_BLOCK,) * first + tuple(table[first:])

    def first_seen(self, position: int) -> int:
        """Return the first block that a token attends to. No block before it crosses."""
        if self.kind is Kind.WINDOW:
            return max(0, position - self.span + 1) // self.block_size
        if self.kind is Kind.CHUNKED:
            return position // self.span * self.span // self.block_size
        return 0


def tokens_to_cross(groups: Sequence[Group], num_prompt_tokens: int) -> int:
    """Return how many of a prompt's tokens have their KV transferred.

    Decode always computes the last token, for its logits. Where that cannot be done twice, prefill
    stops one token early. Elsewhere the whole prompt crosses, so that the prefill engine's own
    answer and cache counts are a plain engine's.
    """
    if num_prompt_tokens == 1 or all(g.can_repeat_last(num_prompt_tokens) for g in groups):
        return num_prompt_tokens
    return num_prompt_tokens - 1
