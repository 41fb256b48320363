"""A simulated engine, which takes steps as vLLM's scheduler does, or as vllm-rbln's.

It runs in virtual time or on an event loop. Prompts are known by the ids of their blocks.
"""

import heapq
import math
from collections import deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count
from typing import Any, NamedTuple, Protocol

from msgspec import Struct

from baton_proxy.simulation.cache import BlockCache

_ROUND_TRIP_SECS = 0.002
_COPY_STALL_SECS = 0.02  # that BatonConnector adds to one step at most


class Loop(Protocol):
    def time(self) -> float: ...
    def call_later(self, secs: float, action: Callable[..., None], /, *arguments: Any) -> Any: ...


class Costs(NamedTuple):
    """An engine's sizes, and its times in seconds."""

    mixes: bool  # a step holds the streams' tokens and a chunk of prompts, or else one of the two
    step: float
    stream: float  # for each in a step
    token: float  # of a prompt
    chunk_tokens: int
    slots: int
    load: float  # of a step's time, for each token of KV that is copied in
    link: float  # of waiting, for each token of KV that crosses
    cache_tokens: int = 1 << 20
    block_tokens: int = 512
    tells_slots: bool = True  # as BatonConnector does, and NixlConnector does not
    fingerprint: Mapping[str, str] | None = None  # with one, it has traits and fetches prefixes
    prompt: float = 0.0  # for each, whatever its length
    attention: float = 0.0  # for each pair of a prompt's tokens
    pads: bool = True  # a prompt's last chunk takes as long as a full one, unless it mixes

    def prefill_secs(self, tokens: int, cached_tokens: int = 0) -> float:
        """Return the time that an idle engine takes for the `tokens` which follow those cached."""
        secs = self.prompt + self.part_secs(tokens, cached_tokens)
        return secs + self.mixes * math.ceil(tokens / self.chunk_tokens) * self.step

    def part_secs(self, tokens: int, earlier_tokens: int) -> float:
        if self.pads and not self.mixes:
            tokens += -tokens % self.chunk_tokens
        return tokens * self.token + tokens * (earlier_tokens + tokens / 2) * self.attention

    def busy_secs(self, tokens: int, answer_tokens: int, cached_tokens: int = 0) -> float:
        """Return the engine's time that a request takes, if its steps are full."""
        decode_secs = answer_tokens * (self.step / self.slots + self.stream)
        return self.prefill_secs(tokens, cached_tokens) + decode_secs


class Leg(Struct, eq=False):
    blocks: Sequence[Hashable]  # of the prompt, and then perhaps of the answer
    tokens: int
    answer_tokens: int
    on_token: Callable[[], None]  # for the first that its client sees
    on_end: Callable[[], None]
    has_ticket: bool = False
    lender: "Stepped | None" = None  # from which it fetches a prefix
    choices: int = 1
    hidden_tokens: int = 0  # of reasoning, at the answer's start

    # The engine sets the rest.
    cached_tokens: int = 0
    left_tokens: int = 0
    held: Sequence[Hashable] = ()
    longest_gap: float = 0.0
    has_failed: bool = False


class Stepped:
    def __init__(self, costs: Costs, loop: Loop) -> None:
        self.costs, self.cache = costs, BlockCache(costs.cache_tokens // costs.block_tokens)
        self.on_step: Callable[[], None] | None = None  # when each of `streams` has a new token
        self.streams: dict[Leg, None] = {}  # that are past their hidden tokens
        self.prefilling: deque[Leg] = deque()
        self.waiting: deque[Leg] = deque()
        self.loading: dict[Leg, None] = {}
        self.running = 0  # in slots
        self.output_tokens = self.stored_tokens = self.computed_tokens = 0
        self.is_dead = False
        self._loop, self._order = loop, count()
        self._turns: list[tuple[int, int, Leg]] = []  # by the step of a first token, or of an end
        self._fresh: list[tuple[Leg, float]] = []  # that have shown one token, and when
        self._steps = self._batch = 0
        self._token_at = self._copy_secs = self._least_longest = 0.0
        self._is_stepping = False

    @property
    def kv_usage(self) -> float:
        return min(1.0, len(self.cache.held) / self.cache.capacity)

    def generated_tokens(self) -> int:
        return self.output_tokens

    def add(self, leg: Leg) -> None:
        if self.is_dead:
            leg.has_failed = True
            leg.on_end()
            return
        own = self.cached_tokens(leg)
        lent = leg.tokens if leg.has_ticket else leg.lender.lend(leg) if leg.lender else 0
        if leg.has_ticket or lent > own:
            self.loading[leg], leg.cached_tokens = None, lent
            secs = _ROUND_TRIP_SECS + (lent - own) * self.costs.link
            self._loop.call_later(secs, self._loaded, leg, lent - own)
        else:
            self._enqueue(leg)

    def cached_tokens(self, leg: Leg) -> int:
        size = self.costs.block_tokens
        return self.cache.prefix(leg.blocks[: (leg.tokens - 1) // size]) * size

    def lend(self, leg: Leg) -> int:
        """Return how much of a prompt another engine can fetch: what is cached and computed."""
        size, tokens = self.costs.block_tokens, 0 if self.is_dead else self.cached_tokens(leg)
        for other in self.prefilling:
            done = (other.tokens - other.left_tokens) // size
            if other.blocks[done : done + 1] == leg.blocks[done : done + 1]:
                tokens = min(tokens, done * size)
        self.cache.touch(leg.blocks[: tokens // size])
        return tokens

    def die(self) -> None:
        self.is_dead = True
        decoding = (leg for *_, leg in self._turns)
        for leg in [*decoding, *self.prefilling, *self.waiting, *self.loading]:
            leg.has_failed = True
            leg.on_end()

    def _loaded(self, leg: Leg, tokens: int) -> None:
        if not self.is_dead:
            del self.loading[leg]
            self._copy_secs += tokens * self.costs.load
            self._enqueue(leg)

    def _enqueue(self, leg: Leg) -> None:
        self.waiting.append(leg)
        if not self._is_stepping:
            self._is_stepping = True
            self._loop.call_later(0, self._step)

    def _step(self) -> None:
        costs, parts = self.costs, self._schedule() if self.prefilling or self.waiting else []
        if not (parts or self._batch):
            self._is_stepping = False
            return
        decodes = costs.mixes or all(leg.has_ticket for leg, _ in parts)
        secs = costs.step + costs.stream * self._batch if decodes else 0.0
        for leg, tokens in parts:
            if leg.has_ticket:
                secs += costs.token * tokens
            else:
                secs += costs.part_secs(tokens, leg.tokens - leg.left_tokens)
                secs += costs.prompt if tokens == leg.left_tokens else 0.0
        copy_secs = min(self._copy_secs, _COPY_STALL_SECS)
        self._copy_secs -= copy_secs
        self._take(secs + copy_secs, parts, decodes)

    def _take(self, secs: float, parts: list[tuple[Leg, int]], decodes: bool) -> None:
        self._loop.call_later(secs, self._end_step, parts, decodes)

    def _schedule(self) -> list[tuple[Leg, int]]:
        """Return the prompts that the next step has a part of."""
        costs, parts = self.costs, list[tuple[Leg, int]]()
        room = costs.chunk_tokens - (self._batch if costs.mixes else 0)
        while room > 0 and (len(parts) < len(self.prefilling) or self._admit()):
            leg = self.prefilling[len(parts)]
            part = (leg, min(leg.left_tokens, room))
            if not (costs.mixes or leg.has_ticket):
                return parts or [part]
            parts.append(part)
            room -= part[1]
        return parts

    def _admit(self) -> bool:
        if not self.waiting:
            return False
        leg, size = self.waiting[0], self.costs.block_tokens
        total = leg.tokens + leg.answer_tokens * leg.choices
        named = leg.blocks[: (leg.tokens + leg.answer_tokens) // size]
        leg.held = [*named, *(object() for _ in range(-(-total // size) - len(named)))]
        if self.running and self.running + leg.choices > self.costs.slots:
            return False
        if not self.cache.has_room(leg.held):
            return False
        own = self.cached_tokens(leg)
        leg.cached_tokens = max(leg.cached_tokens, own)
        leg.left_tokens = max(1, leg.tokens - leg.cached_tokens)
        self.cache.hold(leg.held)
        self.stored_tokens += leg.tokens - own
        self.computed_tokens += leg.left_tokens
        self.running += leg.choices
        self.prefilling.append(self.waiting.popleft())
        return True

    def _end_step(self, parts: list[tuple[Leg, int]], decodes: bool) -> None:
        if self.is_dead:
            return
        now = self._loop.time()
        if decodes and self._batch:
            self._decode(now)
        for leg, tokens in parts:
            leg.left_tokens -= tokens
            if not leg.left_tokens:
                self.prefilling.remove(leg)
                self.output_tokens += leg.choices
                self._batch += leg.choices
                self._turn(leg, leg.hidden_tokens, now)
        self._step()

    def _decode(self, now: float) -> None:
        gap, self._token_at = now - self._token_at, now
        self._steps += 1
        self.output_tokens += self._batch
        if gap > self._least_longest or self._fresh:  # seldom, so that most steps cost little
            for leg in self.streams:
                leg.longest_gap = max(leg.longest_gap, gap)
            for leg, since in self._fresh:
                leg.longest_gap = now - since
            self._fresh.clear()
            self._least_longest = min((leg.longest_gap for leg in self.streams), default=0.0)
        if self.on_step is not None:
            self.on_step()
        while self._turns and self._turns[0][0] <= self._steps:
            self._turn(heapq.heappop(self._turns)[2], 0, now)

    def _turn(self, leg: Leg, steps: int, now: float) -> None:
        """After so many steps, have a leg show its first token or, if it has, end."""
        if not steps and leg not in self.streams:
            self.streams[leg], steps = None, leg.answer_tokens - leg.hidden_tokens - 1
            if steps:
                self._fresh.append((leg, now))
            leg.on_token()
        if steps:
            heapq.heappush(self._turns, (self._steps + steps, next(self._order), leg))
            return
        del self.streams[leg]
        self._batch -= leg.choices
        self.running -= leg.choices
        self.cache.release(leg.held)
        leg.on_end()
