"""A stand-in engine that takes steps as vLLM's scheduler does, or as vllm-rbln's.

It runs on any asyncio loop, so on one with virtual time too. Prompts are known by their blocks.
"""

import asyncio
import heapq
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Hashable, Mapping, Sequence
from itertools import count
from typing import NamedTuple

MAX_TOKENS = 4096


class Ask(NamedTuple):
    secs: float  # when it comes
    blocks: tuple[int, ...]  # equal ids mean an equal prefix
    tokens: int
    answer_tokens: int
    limit: int = MAX_TOKENS  # all that the proxy is told of that
    priority: int = 0


class Costs(NamedTuple):
    """In seconds."""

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
    traits: Mapping[str, str] | None = None  # its fingerprint. The benchmarks give no such hint.

    def prefill_secs(self, tokens: int) -> float:
        chunks = math.ceil(tokens / self.chunk_tokens)
        if self.mixes:
            return chunks * self.step + tokens * self.token
        return chunks * self.chunk_tokens * self.token  # each is padded

    def busy_secs(self, ask: Ask) -> float:
        """Of an engine's time, if its steps are full."""
        step_secs = self.step / self.slots + self.stream
        return self.prefill_secs(ask.tokens) + ask.answer_tokens * step_secs


class Job:
    """A leg. `on_token` is called for its first token, and `on_end` after its last."""

    __slots__ = (
        *("answer_tokens", "blocks", "cached_tokens", "has_ticket", "left_tokens"),
        *("longest_gap", "on_end", "on_token", "tokens"),
    )

    def __init__(
        self,
        blocks: Sequence[Hashable],
        tokens: int,
        answer_tokens: int,
        has_ticket: bool,
        on_token: Callable[[], None],
        on_end: Callable[[], None],
    ) -> None:
        self.blocks, self.tokens, self.answer_tokens = blocks, tokens, answer_tokens
        self.has_ticket, self.on_token, self.on_end = has_ticket, on_token, on_end
        self.cached_tokens = self.left_tokens = 0
        self.longest_gap = 0.0


class Stepped:
    def __init__(self, costs: Costs, on_step: Callable[["Stepped"], None]) -> None:
        """`on_step` is called when each of `streams` has a new token."""
        self.costs = costs
        self.streams: dict[Job, None] = {}
        self.prefilling: deque[Job] = deque()
        self.waiting: deque[Job] = deque()
        self.loading = 0
        self.output_tokens = self.stored_tokens = self.held_tokens = 0
        self._on_step = on_step
        self._loop = asyncio.get_running_loop()
        self._cache: OrderedDict[Hashable, None] = OrderedDict()
        self._ends: list[tuple[int, int, Job]] = []  # by the step
        self._order = count()
        self._fresh: list[tuple[Job, float]] = []  # that have had one token, and when
        self._steps = 0
        self._token_at = self._copy_secs = self._least_longest = 0.0
        self._is_stepping = False

    @property
    def running(self) -> int:
        return len(self.streams) + len(self.prefilling)

    def add(self, job: Job) -> None:
        if job.has_ticket:
            self.loading += 1
            missing = job.tokens - self._cached_tokens(job)
            self._loop.call_later(0.002 + missing * self.costs.link, self._loaded, job, missing)
        else:
            self._enqueue(job)

    def _loaded(self, job: Job, tokens: int) -> None:
        self.loading -= 1
        self._copy_secs += tokens * self.costs.load
        self._enqueue(job)

    def _enqueue(self, job: Job) -> None:
        self.waiting.append(job)
        if not self._is_stepping:
            self._is_stepping = True
            self._loop.call_soon(self._step)

    def _step(self) -> None:
        costs = self.costs
        parts = self._schedule()
        if not (parts or self.streams):
            self._is_stepping = False
            return
        tokens = sum(tokens for _, tokens in parts)
        decodes = costs.mixes or not any(not job.has_ticket for job, _ in parts)
        if decodes:
            secs = costs.step + costs.stream * len(self.streams) + costs.token * tokens
        else:
            secs = costs.chunk_tokens * costs.token
        copy_secs = min(self._copy_secs, 0.02)  # as BatonConnector bounds it
        self._copy_secs -= copy_secs
        self._loop.call_later(secs + copy_secs, self._end_step, parts, decodes)

    def _schedule(self) -> list[tuple[Job, int]]:
        """The prompts that the next step has a part of."""
        costs, parts = self.costs, []
        room = costs.chunk_tokens - (len(self.streams) if costs.mixes else 0)
        at = 0
        while room > 0:
            if at == len(self.prefilling):
                if not self.waiting or self.running >= costs.slots:
                    break
                self._admit(self.waiting.popleft())
            job, at = self.prefilling[at], at + 1
            part = (job, min(job.left_tokens, room))
            if not (costs.mixes or job.has_ticket):
                if job is self.prefilling[0] or not parts:
                    return [part]
                break
            parts.append(part)
            room -= part[1]
        return parts

    def _admit(self, job: Job) -> None:
        job.cached_tokens = self._cached_tokens(job)
        job.left_tokens = 1 if job.has_ticket else max(1, job.tokens - job.cached_tokens)
        self.stored_tokens += job.tokens - job.cached_tokens
        self.held_tokens += job.tokens
        self.prefilling.append(job)
        for block in reversed(job.blocks[: job.tokens // self.costs.block_tokens]):
            self._cache[block] = None
            self._cache.move_to_end(block)
        while len(self._cache) * self.costs.block_tokens > self.costs.cache_tokens:
            self._cache.popitem(last=False)

    def _cached_tokens(self, job: Job) -> int:
        misses = (n for n, block in enumerate(job.blocks) if block not in self._cache)
        return min(job.tokens, next(misses, len(job.blocks)) * self.costs.block_tokens)

    def _end_step(self, parts: list[tuple[Job, int]], decodes: bool) -> None:
        now = self._loop.time()
        if decodes and self.streams:
            self._decode(now)
        for job, tokens in parts:
            job.left_tokens -= tokens
            if not job.left_tokens:
                self.prefilling.remove(job)
                self.output_tokens += 1
                job.on_token()
                if job.answer_tokens > 1:
                    self.streams[job] = None
                    self._fresh.append((job, now))
                    last_step = self._steps + job.answer_tokens - 1
                    heapq.heappush(self._ends, (last_step, next(self._order), job))
                else:
                    self._end(job)
        self._step()

    def _decode(self, now: float) -> None:
        gap, self._token_at = now - self._token_at, now
        self._steps += 1
        self.output_tokens += len(self.streams)
        if gap > self._least_longest or self._fresh:  # seldom, so that most steps cost little
            for job in self.streams:
                job.longest_gap = max(job.longest_gap, gap)
            for job, since in self._fresh:
                job.longest_gap = now - since
            self._fresh.clear()
            self._least_longest = min(job.longest_gap for job in self.streams)
        self._on_step(self)
        while self._ends and self._ends[0][0] <= self._steps:
            job = heapq.heappop(self._ends)[2]
            del self.streams[job]
            self._end(job)

    def _end(self, job: Job) -> None:
        self.held_tokens -= job.tokens
        job.on_end()
