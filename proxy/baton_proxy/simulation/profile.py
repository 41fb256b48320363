"""What one kind of engine costs, as `/status` shows it and as `baton check --size` saves it."""

import time
from typing import Annotated, Literal

from msgspec import Meta, Struct

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.scheduler.scheduler import Scheduler
from baton_proxy.scheduler.sizing import MAX_BATCH
from baton_proxy.simulation.engine import Costs

_Secs = Annotated[float, Meta(ge=0, le=3600)]
_SomeSecs = Annotated[float, Meta(ge=1e-9, le=3600)]
_Count = Annotated[int, Meta(ge=1, le=1 << 40)]

_CHUNK_TOKENS, _LEAST_BLOCK_TOKENS = 2048, 16  # vLLM's defaults
_AMPLE_TOKENS = 1 << 26  # a cache that does not tell its size limits nothing


class Profile(Struct, frozen=True, kw_only=True, forbid_unknown_fields=True):
    """An engine's times and sizes. docs/planning.md#the-costs-file describes each."""

    format: Literal[1] = 1
    models: tuple[str, ...] = ()
    step_secs: _SomeSecs
    stream_secs: _Secs = 0.0
    prompt_secs: _Secs = 0.0
    token_secs: _SomeSecs
    attention_secs: _Secs = 0.0
    transfer_secs: _Secs = 0.0
    mixes_steps: bool
    fetches: bool = False
    chunk_tokens: _Count | None = None
    slots: _Count | None = None
    cache_tokens: _Count | None = None
    block_tokens: _Count | None = None
    context_tokens: _Count | None = None

    def costs(self, least_block_tokens: int = 0) -> Costs:
        """Return a simulated engine's costs. Larger blocks make a simulation quicker."""
        block_tokens = max(self.block_tokens or 0, least_block_tokens, _LEAST_BLOCK_TOKENS)
        slots, chunk_tokens = self.slots or MAX_BATCH, self.chunk_tokens or _CHUNK_TOKENS
        kernel = {"kernel": "simulated" if self.mixes_steps else "rbln-simulated"}
        return Costs(
            mixes=self.mixes_steps,
            step=self.step_secs,
            stream=self.stream_secs,
            token=self.token_secs,
            chunk_tokens=chunk_tokens,
            slots=slots,
            load=0.0,
            link=self.transfer_secs,
            cache_tokens=max(self.cache_tokens or _AMPLE_TOKENS, block_tokens),
            block_tokens=block_tokens,
            fingerprint=kernel if self.fetches else None,
            prompt=self.prompt_secs,
            attention=self.attention_secs,
            pads=self.chunk_tokens is not None,
        )


def learnt_profiles(scheduler: Scheduler) -> dict[str, Profile | None]:
    """Return each model's costs, or None while the scheduler has only its guesses of them."""
    engines: dict[str, list[Engine]] = {}
    for (model, _), pool in scheduler.fleet.model_pools().items():
        engines.setdefault(model, []).extend(each for each in pool if each.is_healthy)
    return {model: _learnt(scheduler, model, own) for model, own in engines.items()}


def _learnt(scheduler: Scheduler, model: str, engines: list[Engine]) -> Profile | None:
    if not engines or (traffic := scheduler.traffics.get(model)) is None:
        return None
    world, decodes = scheduler.world, [each for each in engines if each.role is Role.DECODE]
    first, last = engines[0], (decodes or engines)[-1]  # in fixed pools, one of each
    prefilling, decoding = world.ranks[first].latency, world.ranks[last].latency
    if not (prefilling.prefill.is_measured and decoding.step.is_measured):
        return None
    transfer_secs = world.links.secs(first, last, 1, time.monotonic())
    if decoding.handover.is_measured:
        # The rest of a hand-over is the step under way and the request's own first one.
        tokens = max(1, round(traffic.per_request(traffic.tokens)))
        transfer_secs = max(0.0, decoding.handover_secs(tokens) - 1.5 * decoding.step_secs(1))
        transfer_secs /= tokens
    prompt_secs, token_secs, attention_secs = prefilling.prefill.secs
    slots, report = [each.work.slots for each in decodes or engines], last.work.report
    return Profile(
        models=tuple(last.models),
        step_secs=max(1e-9, decoding.step.secs[0]),
        stream_secs=decoding.step.secs[1],
        prompt_secs=prompt_secs,
        token_secs=max(1e-9, token_secs),
        attention_secs=attention_secs,
        transfer_secs=transfer_secs,
        mixes_steps=prefilling.mixes,
        fetches=last.fetches,
        chunk_tokens=prefilling.likely_chunk_tokens(),
        slots=max(filter(None, slots), default=None),
        cache_tokens=report.cache_tokens if report else None,
        block_tokens=report.block_tokens if report else None,
        context_tokens=last.context_tokens,
    )
