"""Requests in the format of Mooncake's traces, and the prefill engine that they are replayed on."""

import json
import random
import statistics
from collections import OrderedDict
from collections.abc import Callable, Hashable, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

BLOCK_TOKENS = 512
BLOCK_CHARS = 2048
CACHE_BLOCKS = 2000
BLOCK_SECS = 0.0045
SPEED = 22  # times the trace's own


class Arrival(NamedTuple):
    secs: float
    blocks: tuple[int, ...]  # equal ids mean an equal prefix

    def text(self) -> str:
        return "".join(f"block {block:9} " * (BLOCK_CHARS // 16) for block in self.blocks)


def load(path: Path | None) -> list[Arrival]:
    if path is None:
        return _conversations()
    rows = [json.loads(line) for line in path.read_text("utf-8-sig").splitlines() if line.strip()]
    start = min(row["timestamp"] for row in rows)
    return sorted(
        Arrival((r["timestamp"] - start) / 1000 / SPEED, tuple(r["hash_ids"])) for r in rows
    )


def _conversations(length: int = 3000) -> list[Arrival]:
    """Chats behind one system prompt, some of which go on, arriving in bursts."""
    chance, ids = random.Random(0), count(1)
    arrivals: list[Arrival] = []
    for number in range(length):
        if arrivals and chance.random() < 0.3:
            earlier = arrivals[-1 - min(len(arrivals) - 1, int(chance.expovariate(1 / 300)))]
            known, new = earlier.blocks[:-1] or (0,), chance.randint(1, 4)
        else:
            known, new = (0,), min(240, 1 + int(chance.lognormvariate(2.7, 1)))
        arrivals.append(
            Arrival(number // 9 * 3 / SPEED, (*known, *(next(ids) for _ in range(new))))
        )
    return arrivals


class Cache:
    """Least recently used, and a prompt's last blocks go first, as in vLLM."""

    def __init__(self) -> None:
        self._blocks: OrderedDict[Hashable, None] = OrderedDict()

    def count(self, blocks: Sequence[Hashable]) -> int:
        return next((n for n, block in enumerate(blocks) if block not in self._blocks), len(blocks))

    def use(self, blocks: Sequence[Hashable], on_evicted: Callable = lambda block: None) -> int:
        """Return how many were there already."""
        cached = self.count(blocks)
        for block in reversed(blocks):
            self._blocks[block] = None
            self._blocks.move_to_end(block)
        while len(self._blocks) > CACHE_BLOCKS:
            on_evicted(self._blocks.popitem(last=False)[0])
        return cached


class Result(NamedTuple):
    mean_ms: float
    p99_ms: float
    reused: float  # share of all blocks

    @classmethod
    def of(cls, secs: Sequence[float], reused: float) -> "Result":
        return cls(statistics.mean(secs) * 1e3, statistics.quantiles(secs, n=100)[98] * 1e3, reused)

    def __str__(self) -> str:
        return (
            f"mean {self.mean_ms:6,.0f} ms   p99 {self.p99_ms:6,.0f} ms   reused {self.reused:5.1%}"
        )
