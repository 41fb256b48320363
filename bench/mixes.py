"""The engines, the targets and the traffic of `bench.goodput`."""

import csv
import math
import random
from collections.abc import Callable, Iterator
from itertools import count, islice
from pathlib import Path
from typing import NamedTuple

import msgspec

from baton_proxy.settings import Targets
from baton_proxy.simulation.asks import Ask
from baton_proxy.simulation.engine import Costs

SHIFT_SECS = 25.0
CYCLE_SECS = 2 * SHIFT_SECS
_BLOCK_TOKENS = 512
_MAX_TOKENS = 4096

KINDS = {
    # Near the published costs of Llama-3.2-1B on ATOM.
    "rbln": Costs(False, 0.022, 0.0004, 0.00015, 256, 8, 0.000017, 0.00003),
    # A full chunk takes longer than the gap target, as with vLLM's default on a GPU.
    "gpu": Costs(True, 0.012, 0.0003, 0.00008, 4096, 32, 0.0, 0.00001),
    # And one that is tuned so that it does not.
    "gpu-small-chunks": Costs(True, 0.012, 0.0003, 0.00008, 1024, 32, 0.0, 0.00001),
}
TARGETS = Targets(2.0, 0.25)
TRACE_TARGETS = Targets(10.0, 0.25)  # its prompts take up to 18 s alone


class Mix(NamedTuple):
    """Medians, of log-normal lengths."""

    tokens: int
    answer_tokens: int
    spread: float = 0.5
    follow_ups: float = 0.0  # the share of requests that go on with a recent conversation

    def asks(
        self, times: Iterator[float], chance: random.Random, ids: Iterator[int]
    ) -> Iterator[Ask]:
        recent: list[Ask] = []
        for secs in times:
            tokens, answer_tokens = (
                max(2, round(chance.lognormvariate(math.log(median), self.spread)))
                for median in self[:2]
            )
            known: tuple[int, ...] = ()
            if len(recent) > 50 and chance.random() < self.follow_ups:
                earlier = recent.pop(chance.randrange(len(recent) - 30))
                known = earlier.blocks[: earlier.tokens // _BLOCK_TOKENS]
                tokens = earlier.tokens + earlier.answer_tokens + tokens // 8
            new = (next(ids) for _ in range(math.ceil(tokens / _BLOCK_TOKENS) - len(known)))
            ask = Ask(secs, (*known, *new), tokens, min(answer_tokens, _MAX_TOKENS))
            recent = [*recent[-200:], ask]
            yield ask


MIXES = {
    "prompt-heavy": Mix(4000, 16),
    "answer-heavy": Mix(120, 300),
    "chat": Mix(1500, 150, spread=0.7, follow_ups=0.3),
}
Traffic = Callable[[float, float], list[Ask]]  # by requests a second, and for how long


def steady(mix: Mix, seed: int = 0) -> Traffic:
    def make(rate: float, secs: float) -> list[Ask]:
        return list(
            mix.asks(_times(rate, 0, secs, random.Random(seed)), random.Random(~seed), count())
        )

    return make


def shifting(mixes: list[tuple[Mix, float]], seed: int = 0) -> Traffic:
    """The mixes in turn, each at its own multiple of the rate."""

    def make(rate: float, secs: float) -> list[Ask]:
        asks, ids = list[Ask](), count()
        for number in range(math.ceil(secs / SHIFT_SECS)):
            (mix, weight), start = mixes[number % len(mixes)], number * SHIFT_SECS
            chances = [random.Random(f"{seed} {number} {use}") for use in "ab"]
            times = _times(rate * weight, start, start + SHIFT_SECS, chances[0])
            asks += mix.asks(times, chances[1], ids)
        return asks

    return make


class _Row(msgspec.Struct):
    input_length: int
    output_length: int
    hash_ids: tuple[int, ...]


def traced(path: Path) -> Traffic:
    """A trace of Mooncake's or Azure's, in its order, with arrivals at random at a given rate."""
    text, ids = path.read_text("utf-8-sig"), count()
    if path.suffix.lower() == ".csv":
        sizes = [(int(row[1]), int(row[2])) for row in [*csv.reader(text.splitlines())][1:]]
        rows = [_Row(*each, tuple(islice(ids, -(-each[0] // _BLOCK_TOKENS)))) for each in sizes]
    else:
        rows = msgspec.json.Decoder(_Row).decode_lines(text)

    def make(rate: float, secs: float) -> list[Ask]:
        times = _times(rate, 0, secs, random.Random(0))
        return [
            Ask(at, row.hash_ids, row.input_length, max(2, row.output_length))
            for at, row in zip(times, rows, strict=False)
        ]

    return make


def _times(rate: float, start: float, end: float, chance: random.Random) -> Iterator[float]:
    while (start := start + chance.expovariate(1) / rate) < end:
        yield start
