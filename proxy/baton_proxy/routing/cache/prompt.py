"""A prompt as routing sees it: its size, and the hashes of some of its prefixes.

    text   |--512--|--512--|...|--- a quarter more each ---|--4,096--|--4,096--|-|-|-|-|.|
    cuts           ^       ^   ^                           ^         ^         ^ ^ ^ ^ ^ ^

Cuts thin out, so a long prompt costs few hashes, and crowd again near the end, where the next
question about the same text will part from this one. A hash covers all the text before its cut, so
two prompts agree on it whichever other cuts they have.
"""

from bisect import bisect_left
from collections.abc import Sequence

import xxhash

_MIN_STEP = 512
_MAX_STEP = 4096
_TAIL_STEP = 128
_TAIL_BYTES = 512
# The last cuts of a prompt: those that crowd, and one that its next turn will have too.
END_CUTS = _TAIL_BYTES // _TAIL_STEP + 2
_MAX_BYTES = 4 << 20  # about a million tokens


def _grid() -> list[int]:
    cuts = [_MIN_STEP]
    while (last := cuts[-1]) < _MAX_BYTES:
        cuts.append(last + min(max(_MIN_STEP, last // 4 // _TAIL_STEP * _TAIL_STEP), _MAX_STEP))
    return cuts


_GRID = _grid()


class Prompt:
    __slots__ = ("cuts", "is_counted", "keys", "salt", "size", "token_ids", "tokens")

    def __init__(self, text: bytes, space: bytes = b"", tokens: int | None = None) -> None:
        """Prompts of different `space` share no prefix. `tokens` is their number, if known."""
        self.size = size = max(1, len(text))
        self.is_counted = tokens is not None
        self.tokens = tokens or 0  # the router estimates it otherwise
        self.token_ids: Sequence[int] | None = None  # only to match KV events
        self.salt: str | None = None  # likewise
        tail = max(_TAIL_STEP, (size - _TAIL_BYTES) // _TAIL_STEP * _TAIL_STEP + _TAIL_STEP)
        self.cuts = [*_GRID[: bisect_left(_GRID, tail)], *range(tail, size, _TAIL_STEP), size]
        self.keys: list[int] = []
        state, view, start = xxhash.xxh3_64(xxhash.xxh3_64_digest(space)), memoryview(text), 0
        for cut in self.cuts:
            state.update(view[start:cut])
            self.keys.append(state.intdigest())
            start = cut

    def take_ids(self, ids: Sequence[int], salt: str | None) -> None:
        self.token_ids, self.salt, self.tokens, self.is_counted = ids, salt, len(ids), True
