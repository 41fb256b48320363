"""Measures how many prefill engines keep a decode engine busy, timing each role alone."""

import asyncio
import contextlib
import time
from collections.abc import Awaitable, Iterable
from fractions import Fraction
from typing import NamedTuple, TypeVar

from baton_deploy.check.findings import Advice, Fault, SizeResult, Status
from baton_deploy.check.metrics import Metrics
from baton_deploy.check.pairs.handover import Handover, Lease, shows_load
from baton_deploy.check.prompts import Prompt
from baton_proxy.fleet.engine import Role
from baton_proxy.fleet.report import Report

_T = TypeVar("_T")
_PREFILL_LEGS = 4  # enough that the engine never waits, and few enough that none waits long
_MAX_SMALLER_POOL = 4  # in an advised ratio; the timings are no finer


class Workload(NamedTuple):
    prompt_tokens: int
    answer_tokens: int
    concurrency: int


def advise(prefill_rate: float, decode_rate: float, engines: tuple[int, int]) -> Advice:
    """Advise a ratio at which both pools serve alike. Rates are one engine's requests a second."""
    exact = decode_rate / prefill_rate
    larger = Fraction(max(exact, 1 / exact)).limit_denominator(_MAX_SMALLER_POOL)
    ratio = larger if exact >= 1 else 1 / larger
    pools = {Role.PREFILL: engines[0] * prefill_rate, Role.DECODE: engines[1] * decode_rate}
    slower = min(pools, key=pools.__getitem__)
    return Advice(
        prefill_requests_per_sec=prefill_rate,
        decode_requests_per_sec=decode_rate,
        prefill_per_decode=exact,
        ratio=(ratio.numerator, ratio.denominator),
        engines=engines,
        requests_per_sec=pools[slower],
        bottleneck=slower.value,
    )


def batch_size(work: Workload, prefill: Report, decode: Report) -> int:
    """Return how many requests the decode engine runs at once, within both engines' KV memory."""

    def room(report: Report, tokens: int, share: float) -> int | None:
        if report.cache_tokens is None:
            return None
        block = report.block_tokens or 1
        return int(report.cache_tokens * share) // (-(-tokens // block) * block)

    limits = (
        work.concurrency,
        decode.slots,
        room(decode, work.prompt_tokens + work.answer_tokens, 1),
        room(prefill, work.prompt_tokens + 1, 0.5),  # all their leases are held at once
    )
    return max(1, min(limit for limit in limits if limit is not None))


async def measure(
    pair: Handover, work: Workload, engines: tuple[int, int], result: SizeResult
) -> str:
    context = pair.context_tokens
    if context is not None and work.prompt_tokens + work.answer_tokens > context:
        raise Fault(
            "too_long",
            f"{work.prompt_tokens} + {work.answer_tokens} tokens exceed the context of {context}",
            "lower --prompt-tokens or --answer-tokens, or raise the engines' --max-model-len",
        )
    before = await pair.prefill.scrape(), await pair.decode.scrape()
    reports = [metrics.report if metrics else Report() for metrics in before]
    result.concurrency = count = batch_size(work, *reports)
    result.slots = reports[1].slots
    prompts = [await pair.new_prompt(work.prompt_tokens) for _ in range(count)]
    prefill_secs = await _time_prefill(pair, prompts)
    decode_secs = await _time_decode(pair, prompts, work.answer_tokens)
    result.advice = advise(count / prefill_secs, count / decode_secs, engines)

    after = await pair.prefill.scrape(), await pair.decode.scrape()
    own_tokens = 2 * count, count * work.answer_tokens
    if any(map(_served_others, before, after, own_tokens)):
        raise Fault(
            "other_traffic",
            "the engines served other requests meanwhile, so the rates are too low",
            "size a pair that no proxy sends requests to",
            Status.WARN,
        )
    return f"timed {count} requests at once"


async def _time_prefill(pair: Handover, prompts: list[Prompt]) -> float:
    started = time.monotonic()
    await _gather((pair.prefill.complete(prompt, 1) for prompt in prompts), _PREFILL_LEGS)
    return time.monotonic() - started


async def _time_decode(pair: Handover, prompts: list[Prompt], answer_tokens: int) -> float:
    """Time the decode legs alone, by getting all their tickets first.

    The prefill engine has these prompts cached by now, so no ticket waits long for the last.
    """
    async with contextlib.AsyncExitStack() as stack:

        async def hold(prompt: Prompt) -> Lease:
            lease = await stack.enter_async_context(pair.lease(prompt))
            if ticket := lease.ticket:
                pair.leases.keep(ticket.address, ticket.lease_id, ticket.lease_ms / 1000)
            return lease

        async def decode(lease: Lease) -> None:
            answer = await pair.decode.complete(
                lease.prompt, answer_tokens, lease.fields(), patience=len(prompts)
            )
            is_whole = answer.usage.completion_tokens == answer_tokens
            if shows_load(answer, lease.prompt) is False or not is_whole:
                raise Fault(
                    "spoiled",
                    "a request of the batch loaded no KV or ended early, so its time is of no use",
                    "lower --concurrency or raise --lease-secs; the decode engine's log says why",
                )

        leases = await _gather(map(hold, prompts), _PREFILL_LEGS)
        started = time.monotonic()
        await _gather(map(decode, leases), len(leases))
        return time.monotonic() - started


async def _gather(calls: Iterable[Awaitable[_T]], width: int) -> list[_T]:
    """Run `width` calls at a time, in any order. A failure cancels the rest."""
    queue = iter(calls)

    async def work() -> list[_T]:
        return [await call for call in queue]

    workers = [asyncio.ensure_future(work()) for _ in range(width)]
    try:
        return [result for results in await asyncio.gather(*workers) for result in results]
    finally:
        for worker in workers:
            worker.cancel()
        await asyncio.wait(workers)


def _served_others(before: Metrics | None, after: Metrics | None, own_tokens: int) -> bool:
    return bool(before and after and after.generated_tokens - before.generated_tokens > own_tokens)
