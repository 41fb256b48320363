"""A prompt as routing sees it: its size, and the hashes of some of its prefixes.

    text   |--512--|--512--|...|--- a quarter more each ---|--4,096--|--4,096--|-|-|-|-|.|
    cuts           ^       ^   ^                           ^         ^         ^ ^ ^ ^ ^ ^

Cuts thin out, so a long prompt costs few hashes, and crowd again near the end, where the next
question about the same text will part from this one. A hash covers all the text before its cut, so
two prompts agree on it whichever other cuts they have. Two more lie where a conversation's last
answer begins, which is where the prompt of its last turn ended, and a little before that.
"""

import copy
from bisect import bisect_left
from collections.abc import Callable, Iterable, Mapping, Sequence

import xxhash

from baton_proxy.fleet.engine import Engine

_MIN_STEP = 512
_MAX_STEP = 4096
_TAIL_STEP = 128
TAIL_BYTES = 512
_MAX_BYTES = 4 << 20  # about a million tokens


def _grid() -> list[int]:
    cuts = [_MIN_STEP]
    while (last := cuts[-1]) < _MAX_BYTES:
        cuts.append(last + min(max(_MIN_STEP, last // 4 // _TAIL_STEP * _TAIL_STEP), _MAX_STEP))
    return cuts


_GRID = _grid()


class Prompt:
    __slots__ = (
        *("cuts", "is_counted", "is_plain", "keys", "salt", "size", "space", "text", "token_ids"),
        *("lasting_keys", "output_tokens", "published", "tokens"),
    )

    def __init__(
        self, text: bytes, space: bytes = b"", tokens: int | None = None, answer_at: int = 0
    ) -> None:
        """Hash the prefixes of `text`. Prompts of different `space` share none.

        `answer_at` is where its last answer begins, or 0 if nothing shows that.
        """
        self.size = size = max(1, len(text))
        self.is_counted = tokens is not None
        self.tokens = tokens or 0  # the scheduler estimates it otherwise
        self.output_tokens = 0  # of a continued stream: its answer so far, which follows the text
        self.token_ids: Sequence[int] | None = None  # only to match KV events
        self.salt: str | None = None  # likewise
        # In place of those two, of another replica's prompt: the tokens that matched, by engine.
        self.published: Mapping[Engine, int] = {}
        self.is_plain = not answer_at
        self.text = text if self.is_plain else None  # until `cut_at_longest`
        tail = _tail(size)
        self.cuts = [*_GRID[: bisect_left(_GRID, tail)], *range(tail, size, _TAIL_STEP), size]
        if answer_at:
            self.cuts = sorted({*self.cuts, *_ends(answer_at)})
        self.space = xxhash.xxh3_64_digest(space)
        self.keys = self._hashes(text, self.cuts)
        # The keys of the empty prefix, and of the cuts that any longer text has too.
        lasting = self.keys[: bisect_left(_GRID, tail)] if self.is_plain else ()
        self.lasting_keys = [int.from_bytes(self.space, "big"), *lasting]

    def take_ids(self, ids: Sequence[int], salt: str | None) -> None:
        self.token_ids, self.salt, self.tokens, self.is_counted = ids, salt, len(ids), True

    def followed_by(self, output_tokens: int) -> "Prompt":
        prompt = copy.copy(self)
        prompt.output_tokens = output_tokens
        return prompt

    def cut_at_longest(self, sizes: Iterable[int], is_known: Callable[[int], bool]) -> None:
        """Add a cut at the last of `sizes` whose hash is known, and let go of the text."""
        text, self.text = self.text or b"", None
        cuts = sorted({cut for size in sizes if size < len(text) for cut in _ends(size)})
        for cut, key in reversed([*zip(cuts, self._hashes(text, cuts), strict=True)]):
            if is_known(key):
                if self.cuts[at := bisect_left(self.cuts, cut)] != cut:
                    self.cuts.insert(at, cut)
                    self.keys.insert(at, key)
                return

    def _hashes(self, text: bytes, cuts: Sequence[int]) -> list[int]:
        state, view = xxhash.xxh3_64(self.space), memoryview(text)
        pieces = map(view.__getitem__, map(slice, [0, *cuts], cuts))
        # Each digest is taken after its piece has been added, and all of that runs in C.
        steps = zip(map(state.update, pieces), iter(state.intdigest, None), strict=False)
        return [key for _, key in steps]


def _ends(size: int) -> tuple[int, int]:
    """Return where to look for an earlier prompt of that size, whose end may have changed."""
    return min(_tail(size), size), size


def _tail(size: int) -> int:
    """Return the offset at which the closely spaced last cuts begin."""
    return max(_TAIL_STEP, (size - TAIL_BYTES) // _TAIL_STEP * _TAIL_STEP + _TAIL_STEP)
