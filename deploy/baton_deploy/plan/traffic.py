"""The traffic of a plan, and how a part of it is played at any scale.

Only one busy stretch is played, as a loop. At twice the scale, single requests come twice as
fast, and their bursts with them. Conversations keep their pace, and a second copy of them plays
from another point of the loop, since the caches must then keep twice as many.
"""

import math
import random
from bisect import bisect_left
from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import accumulate, count
from operator import attrgetter

from msgspec import Struct

from baton_proxy.settings import GOOD_SHARE
from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.engine import Costs

Parts = tuple[tuple[int, int], ...]

_GOLDEN = (math.sqrt(5) - 1) / 2  # its multiples spread any number of copies evenly
_ID_BITS, _PLACE_BITS = 38, 22  # of a block's id, which must be short enough for `Ask.text`
_BLOCKS_A_PROMPT, _MOST_BLOCK_TOKENS = 32, 256  # finer blocks would only cost CPU time
LEAST_REQUESTS = 1000  # of a run, unless the user asks for fewer


class TrafficError(ValueError):
    pass


class Row(Struct, gc=False):
    """One request."""

    secs: float
    # The prompt's pieces: each one's text, as a number, and the token at which it ends. Two prompts
    # are equal wherever they have the same text. One below 0 is the same for all users.
    parts: Parts
    answer_tokens: int
    session: int
    known_tokens: int = 0  # of the prompt, which an earlier request had too
    age_secs: float = 0.0  # since that one
    is_stream: bool = True
    priority: int = 0

    @property
    def tokens(self) -> int:
        return self.parts[-1][1]

    def busy_secs(self, costs: Costs) -> float:
        known = self.known_tokens
        return costs.busy_secs(self.tokens - known, self.answer_tokens, known)


def in_order(rows: Sequence[Row]) -> list[Row]:
    """Sort requests by time, and find their known prefixes. Those before time 0 serve only that."""
    seen: dict[int, tuple[int, float]] = {}  # by text: its furthest token, and its last use
    rows = sorted(rows, key=lambda row: row.secs)
    for row in rows:
        start = 0
        for text, end in row.parts:
            reach, at = seen.get(text, (0, row.secs))
            if row.known_tokens == start < reach:
                row.known_tokens, row.age_secs = min(end, reach), row.secs - at
            seen[text], start = (max(end, reach), row.secs), end
        row.known_tokens = min(row.known_tokens, row.tokens - 1)
    return [row for row in rows if row.secs >= 0]


def block_tokens(rows: Sequence[Row]) -> int:
    """Return the largest block that still shows these prompts' sizes and prefixes well."""
    mean = sum(row.tokens for row in rows) // len(rows)
    return min(1 << max(0, (mean // _BLOCKS_A_PROMPT).bit_length() - 1), _MOST_BLOCK_TOKENS)


class Traffic:
    def __init__(self, rows: Sequence[Row], costs: Costs, most_requests: int) -> None:
        """Keep `most_requests` in a row, which are busier than nine in ten such stretches."""
        size = min(len(rows), most_requests)
        work = [0.0, *accumulate(row.busy_secs(costs) for row in rows)]
        spans = [rows[at + size - 1].secs - rows[at].secs for at in range(len(rows) - size + 1)]
        if not any(spans):
            raise TrafficError(
                f"the traffic has no rate, because {size:,} of its requests come at the same moment"
                if size > 1
                else "the traffic has only one request, which shows no rate"
            )
        starts = [at for at, secs in enumerate(spans) if secs]
        starts.sort(key=lambda at: (work[at + size] - work[at]) / spans[at])
        first = starts[int(GOOD_SHARE * len(starts))]
        self.rows, self.secs = rows[first : first + size], spans[first] * size / (size - 1)
        self.rate = size / self.secs
        self.load = (work[first + size] - work[first]) / self.secs  # in engines that never idle
        self.run_requests = min(max(size, LEAST_REQUESTS), most_requests)
        turns, self._began = Counter(row.session for row in self.rows), rows[first].secs
        self._singles = [row for row in self.rows if turns[row.session] == 1]
        self._turns = [row for row in self.rows if turns[row.session] > 1]
        self._block_tokens = costs.block_tokens
        nexts, self._stays = dict[int, float](), list[tuple[int, float]]()
        for row in reversed(self.rows):  # how long each one's KV stays, if nothing evicts it
            self._stays.append((row.tokens, nexts.get(row.session, math.inf) - row.secs))
            nexts[row.session] = row.secs

    def play(self, scale: float, start: float, end: float, cache_tokens: int) -> list[Ask]:
        """Return the requests between two times. The fleet's caches hold `cache_tokens` in all."""
        asks, seen, kept_secs = [], set[int](), self._kept_secs(scale, cache_tokens)
        singles = self._loop(self._singles, 0, start * scale, end * scale)
        played = [(secs / scale, salt, row) for secs, salt, row in singles]
        for copy in range(math.ceil(scale) if self._turns else 0):
            for secs, salt, row in self._loop(self._turns, copy, start, end):
                if copy + 1 <= scale or copy + random.Random(salt + row.session).random() < scale:
                    played.append((secs, salt, row))
        for secs, salt, row in sorted(played, key=lambda each: each[0]):
            parts = [(hash((text, text >= 0 and salt)), last) for text, last in row.parts]
            known = next(text for text, last in parts if last >= row.known_tokens)
            # A prefix from a part of the trace that is not played would still be cached.
            is_kept = known not in seen and row.age_secs < kept_secs
            seen.update(text for text, _ in parts)
            ask = Ask(
                secs - start,
                self._blocks(parts),
                row.tokens,
                row.answer_tokens,
                limit=max(row.answer_tokens, Ask._field_defaults["limit"]),
                priority=row.priority,
                is_stream=row.is_stream,
                known_tokens=row.known_tokens if is_kept else 0,
            )
            asks.append(ask)
        return asks

    def _loop(
        self, rows: Sequence[Row], copy: int, start: float, end: float
    ) -> Iterator[tuple[float, int, Row]]:
        """Yield the requests between two times, with their times and the salt of their lap."""
        shift, secs_of = copy * _GOLDEN % 1 * self.secs, attrgetter("secs")
        for lap in count(math.floor((start + shift) / self.secs)):
            if (began := lap * self.secs - shift) >= end:
                return
            salt, offset = random.Random(f"{copy} {lap}").getrandbits(_ID_BITS), began - self._began
            first, last = (bisect_left(rows, at - offset, key=secs_of) for at in (start, end))
            yield from ((row.secs + offset, salt, row) for row in rows[first:last])

    def _blocks(self, parts: Sequence[tuple[int, int]]) -> tuple[int, ...]:
        """Name each block by its place and the text of its last token."""
        blocks, size = list[int](), self._block_tokens
        for text, end in parts:
            base = (text & (1 << _ID_BITS) - 1) << _PLACE_BITS
            blocks += range(base + len(blocks), base + end // size)
        if end % size:  # no other prompt has an incomplete block
            blocks.append(hash((text, end)) & (1 << _ID_BITS + _PLACE_BITS) - 1)
        return tuple(blocks)

    def _kept_secs(self, scale: float, cache_tokens: int) -> float:
        """Estimate how long an unused prefix stays: until what was used since fills the caches."""
        secs = 1.0
        while secs < 86400:
            used = sum(tokens * min(secs, stay) for tokens, stay in self._stays) / self.secs
            if scale * used > cache_tokens:
                break
            secs *= 2
        return secs / 1.5
