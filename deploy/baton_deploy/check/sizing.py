"""Times one engine's prefills and decode steps, and keeps the result in a file for `baton plan`."""

import asyncio
import math
import statistics
import time
from collections.abc import Sequence
from pathlib import Path
from typing import NamedTuple

import msgspec
from msgspec.structs import replace

from baton_connector.wire.traits import is_rbln
from baton_deploy.check.engine import Engine
from baton_deploy.check.findings import Fault, SizeResult, Status
from baton_deploy.check.prompts import Prompt
from baton_deploy.check.stalls import time_stall
from baton_proxy.fleet.report import Report
from baton_proxy.scheduler.tuning import MIXED_SHARE
from baton_proxy.simulation.profile import Profile

_ROUNDS, _ENOUGH_SECS = 5, 5.0  # of timing one length of prompt
_LENGTHS = (1 / 8, 1, 4)  # times the typical one
_LEAST_TOKENS, _LEAST_STEPS, _LONE_STEPS = 4, 16, 64
_LEAST_SECS = 1e-9
_GB_PER_SEC = 1.0  # assumed of a link that no pair has measured: 10 Gbit/s
_MOST_FILE_CHARS = 1 << 20


class Workload(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    concurrency: int
    file: Path


def read_profile(path: Path) -> Profile:
    """Read a file of costs. Raises `ValueError`."""
    try:
        with path.open(encoding="utf-8-sig") as file:
            return msgspec.json.decode(file.read(_MOST_FILE_CHARS), type=Profile)
    except OSError as error:
        raise ValueError(f"{path} cannot be read: {error.strerror}") from None
    except (ValueError, RecursionError) as error:
        raise ValueError(f"{path} is no file of costs from `baton check --size`: {error}") from None


def batch_size(work: Workload, report: Report) -> int:
    """Return how many requests the engine runs at once, within its slots and its KV memory."""
    block = report.block_tokens or 1
    tokens = -(-(work.prompt_tokens + work.answer_tokens) // block) * block
    room = report.cache_tokens and max(1, report.cache_tokens // tokens)
    return min(filter(None, (work.concurrency, report.slots, room)))


def fit_prefills(timings: Sequence[tuple[int, float]]) -> tuple[float, float, float]:
    """Return the seconds for a prompt, for a token and for a pair of tokens, and none below 0.

    `timings` has three lengths of prompt, in order, with their seconds.
    """
    (short, least), (usual, secs), (long, most) = timings
    pair_secs = 0.0
    if short < usual < long:
        slopes = (secs - least) / (usual - short), (most - secs) / (long - usual)
        pair_secs = min(max(0.0, 2 * (slopes[1] - slopes[0]) / (long - short)), secs / usual**2)
    least, secs = least - pair_secs * short**2 / 2, secs - pair_secs * usual**2 / 2
    # The line goes through the typical prompt's time in any case.
    token_secs = (secs - least) / (usual - short) if short < usual else math.inf
    token_secs = max(_LEAST_SECS, min(token_secs, secs / usual))
    return max(0.0, secs - token_secs * usual), token_secs, pair_secs


async def measure(
    engine: Engine, model: str, work: Workload, gb_per_sec: Sequence[float], result: SizeResult
) -> str:
    context = engine.context_tokens(model)
    if context is not None and work.prompt_tokens + work.answer_tokens > context:
        raise Fault(
            "too_long",
            f"{work.prompt_tokens} + {work.answer_tokens} tokens exceed the context of {context}",
            "lower --prompt-tokens or --answer-tokens, or raise the engines' --max-model-len",
        )
    timer = Timer(engine, model)
    await timer.prefill_secs(_LEAST_TOKENS)  # its traits come with its first step
    before = await engine.scrape_until(lambda metrics: not metrics.report.owes_traits)
    report, timer.generated = before.report if before else Report(), 0
    result.concurrency, result.slots = batch_size(work, report), report.slots
    result.costs = await _profile(timer, work, report, min(gb_per_sec, default=_GB_PER_SEC))
    after = await engine.scrape()
    result.costs = await timer.with_stalls(result.costs, work.prompt_tokens)
    _save(result.costs, work.file)
    result.file = str(work.file)
    if before and after and after.generated_tokens - before.generated_tokens > timer.generated + 1:
        raise Fault(
            "other_traffic",
            "the engine served other requests meanwhile, so its costs are too high",
            "time an engine that no proxy sends requests to",
            Status.WARN,
        )
    return f"timed {result.concurrency} requests at once"


class Timer:
    """Times requests on one engine, with prompts that it has not seen."""

    def __init__(self, engine: Engine, model: str) -> None:
        self.engine, self.model, self.generated = engine, model, 0
        self.context_tokens = engine.context_tokens(model) or 1 << 15

    async def prompt(self, tokens: int) -> Prompt:
        return Prompt.cold(self.model, await self.engine.tokens(self.model, tokens))

    async def prefill_secs(self, tokens: int, rounds: int = 1) -> float:
        timings: list[float] = []
        while len(timings) < rounds and sum(timings) < _ENOUGH_SECS:
            timings.append(await self._time([await self.prompt(tokens)], 1))
        return statistics.median_low(timings)

    async def step_secs(self, batch: int, prompt_tokens: int, steps: int) -> float:
        """Time a decode step, by how much longer the same prompts take with an answer."""
        prompts = [await self.prompt(prompt_tokens) for _ in range(batch)]
        steps = max(1, min(steps, self.context_tokens - prompt_tokens - 1))
        await self._time(prompts, 1)  # after which they are cached, if the engine caches
        without_secs = await self._time(prompts, 1)
        return max(_LEAST_SECS, (await self._time(prompts, 1 + steps) - without_secs) / steps)

    async def with_stalls(self, profile: Profile, prompt_tokens: int) -> Profile:
        """For an engine that has not told its chunk, see whether streams go on during a prefill."""
        if profile.chunk_tokens is not None:
            return profile
        tokens = min(int(_LENGTHS[-1] * prompt_tokens), self.context_tokens - 1)
        prompts = await self.prompt(_LEAST_TOKENS), await self.prompt(tokens)
        stall = await time_stall(self.engine.server, *prompts, self.context_tokens - _LEAST_TOKENS)
        if (share := stall.longest_gap_secs / (stall.answered_at - stall.sent_at)) > MIXED_SHARE:
            return profile
        return replace(profile, mixes_steps=True, chunk_tokens=math.ceil(share * tokens))

    async def _time(self, prompts: Sequence[Prompt], tokens: int) -> float:
        began = time.monotonic()
        calls = (self.engine.complete(each, tokens, patience=len(prompts)) for each in prompts)
        answers = await asyncio.gather(*calls)
        if any(each.usage.completion_tokens != tokens for each in answers):
            raise Fault(
                "spoiled",
                "an answer ended early, so its time is of no use",
                "lower --answer-tokens; the engine's log may say why",
            )
        self.generated += tokens * len(prompts)
        return time.monotonic() - began


async def _profile(timer: Timer, work: Workload, report: Report, gb_per_sec: float) -> Profile:
    traits, batch = report.traits, batch_size(work, report)
    chunk = traits.chunk_tokens if traits else 0
    mixes = bool(traits and chunk and not is_rbln(traits.fingerprint))
    steps = max(_LEAST_STEPS, work.answer_tokens - 1)
    lone_secs = await timer.step_secs(1, work.prompt_tokens, min(steps, _LONE_STEPS))
    stream_secs = 0.0
    if batch > 1:
        full_secs = await timer.step_secs(batch, work.prompt_tokens, steps)
        stream_secs = min(max(0.0, (full_secs - lone_secs) / (batch - 1)), lone_secs - _LEAST_SECS)
    step_secs, timings = lone_secs - stream_secs, []
    for share in _LENGTHS:
        tokens = min(max(_LEAST_TOKENS, int(share * work.prompt_tokens)), timer.context_tokens - 1)
        secs = await timer.prefill_secs(tokens, _ROUNDS)
        if mixes:  # each chunk is part of a decode step
            secs = max(_LEAST_SECS, secs - math.ceil(tokens / chunk) * step_secs)
        timings.append((tokens + -tokens % chunk if chunk and not mixes else tokens, secs))
    prompt_secs, token_secs, attention_secs = fit_prefills(timings)
    return Profile(
        models=tuple(timer.engine.models),
        step_secs=max(_LEAST_SECS, step_secs),
        stream_secs=stream_secs,
        prompt_secs=prompt_secs,
        token_secs=token_secs,
        attention_secs=attention_secs,
        transfer_secs=(traits.token_bytes if traits else 0) / gb_per_sec / 1e9,
        mixes_steps=mixes,
        fetches=bool(traits and traits.fetches),
        chunk_tokens=chunk or None,
        slots=report.slots,
        cache_tokens=report.cache_tokens,
        block_tokens=report.block_tokens,
        context_tokens=timer.engine.context_tokens(timer.model),
    )


def _save(profile: Profile, path: Path) -> None:
    """Write the costs. Only a file that is empty, or has earlier costs, is replaced."""
    try:
        if path.is_file() and path.stat().st_size:
            read_profile(path)
        path.write_bytes(msgspec.json.format(msgspec.json.encode(profile)) + b"\n")
    except (OSError, ValueError) as error:
        fix = "name another file with --costs, or save the `costs` that --json prints"
        raise Fault("not_saved", f"the costs were not saved: {error}", fix, Status.WARN) from None
