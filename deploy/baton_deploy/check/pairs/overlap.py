"""Checks that KV crosses while the prefill is still running, and is right when it does."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import msgspec

from baton_connector.wire.ticket import ask_for_ticket, new_lease_id, unverified_ticket
from baton_deploy.check.findings import Fault, Status
from baton_deploy.check.pairs import answers
from baton_deploy.check.pairs.answers import Reference, References
from baton_deploy.check.pairs.handover import Handover, Lease
from baton_deploy.check.prompts import Prompt
from baton_proxy.upstream.control import ControlClient

_SHORT_TOKENS = 16
_TRIES = 3
_LATE_SECS = 1.0  # a very short prefill can end before its early ticket arrives


def can_overlap(pair: Handover) -> bool:
    theirs, ours = pair.prefill.traits, pair.decode.traits
    return bool(theirs and theirs.lends_early and ours)


async def check_overlap(pair: Handover, references: References, tolerance: float) -> str:
    """Check early transfers, within the `tolerance` of this pair's other answers."""
    chunk_tokens = pair.prefill.traits.chunk_tokens if pair.prefill.traits else 0
    most = (pair.context_tokens or 8 * chunk_tokens) - answers.ANSWER_TOKENS
    # The first part must hold a whole block, and something must be left after it.
    least = max(chunk_tokens, pair.prefill.block_tokens or 0) + chunk_tokens // 8
    has_chunks = least < most
    length = least + 1 if has_chunks else min(most, _SHORT_TOKENS)
    gaps: list[float] = []
    for _ in range(_TRIES):
        key = (pair.prefill, pair.model, length)
        if gaps or key not in references:
            references[key] = await answers.make_reference(*key)
        gap, early_bytes = await _follow(pair, references[key])
        if gap > tolerance:
            gaps.append(gap)  # rounding has rare large effects, and wrong KV recurs
        elif not has_chunks:
            return "the decode leg began early; no prompt of this context takes two chunks"
        elif early_bytes:
            return f"of {length} tokens' KV, {early_bytes:,} bytes crossed before the prefill's end"
        else:
            length = min(most, 2 * length)  # the prefill was quicker than the decode leg
    if len(gaps) == _TRIES:
        raise Fault(
            "wrong_kv",
            f"with KV that crossed early, log-probabilities differ by {min(gaps):.2g} from one "
            f"engine's, and rounding explains {tolerance:.2g}",
            "start the proxy with --no-overlap, and report this with the chips, releases and flags "
            "of both engines",
        )
    raise Fault(
        "undecided",
        f"no try showed both right and early KV, with prompts of up to {length} tokens",
        "check again when the engines are less busy",
        Status.WARN,
    )


async def _follow(pair: Handover, reference: Reference) -> tuple[float, int]:
    """Run one overlapped request. Return its gap to the reference, and its early bytes."""
    async with _early_lease(pair, Prompt.cold(pair.model, reference.tokens)) as lease:
        load = await pair.load(lease, answers.ANSWER_TOKENS, answers.WITH_LOGPROBS)
    return reference.gap_to(answers.logprobs_of(pair.decode, load.completion)), load.early_bytes


@contextlib.asynccontextmanager
async def _early_lease(pair: Handover, prompt: Prompt) -> AsyncIterator[Lease]:
    metrics = await pair.prefill.scrape()
    controls, ids = metrics.report.controls if metrics else (), (new_lease_id(), new_lease_id())
    fields = {"kv_transfer_params": ask_for_ticket(*ids)}
    async with contextlib.aclosing(ControlClient()) as client:
        news = client.subscribe(controls, ids[1])
        prefill = asyncio.ensure_future(pair.prefill.complete(prompt, 1, fields))
        try:
            either: list[asyncio.Future[Any]] = [prefill, news.begun]
            await asyncio.wait(either, return_when=asyncio.FIRST_COMPLETED)
            if prefill.done():
                prefill.result()
                await asyncio.wait([news.begun], timeout=_LATE_SECS)
            if not news.begun.done():
                raise Fault(
                    "no_early_ticket",
                    "the prefill engine's control port gave this host no early ticket",
                    f"open {', '.join(map(str, controls)) or 'that port'} to the proxies and to "
                    "this host, or check again when no other long prefill is running",
                    Status.WARN,
                )
            params = msgspec.json.decode(news.begun.result())
            yield Lease(prompt, params, unverified_ticket(params))
            await prefill
        finally:
            prefill.cancel()
            await asyncio.gather(prefill, return_exceptions=True)
            for address in controls:
                for lease_id in ids:
                    pair.leases.release(address, lease_id)
