"""Admits a request with the output that another engine has generated for it.

    front end:  gets the earlier tokens as output, one by one, as if they had just been sampled
    core:       gets them as the end of the prompt, with the limits and the grammar moved on

So the engine's own detokenizer, stop strings and parsers come to the state that they had on the
other engine, on any route. The proxy drops the events that its client already has.
`wire/output.py` has the protocol.
"""

import asyncio
import copy
import dataclasses
import functools
from collections.abc import Callable, Iterator
from contextvars import ContextVar
from typing import Any

from starlette.responses import StreamingResponse
from starlette.types import Message, Send
from vllm.config import VllmConfig
from vllm.sampling_params import RequestOutputKind, SamplingParams
from vllm.v1.engine.async_llm import AsyncLLM
from vllm.v1.engine.detokenizer import IncrementalDetokenizer
from vllm.v1.engine.output_processor import RequestOutputCollector

from baton_connector.vllm_adapter import internals
from baton_connector.wire.output import EMPTY_EVENT, OUTPUT_KEY, with_ids
from baton_connector.wire.ticket import requested_lease_id

# That of the response which this task streams.
_TELLER: ContextVar["_Teller | None"] = ContextVar("baton_teller", default=None)
_MOST_UNTOLD = 8  # tokens that may wait for an event
# With any of these, the sampler or the answer depends on which of the tokens are output.
_OF_THE_OUTPUT = (
    *("presence_penalty", "frequency_penalty", "bad_words", "repetition_detection"),
    *("logprob_token_ids", "trace_decode_token_ids"),
)
_COUNTS_OF_THE_OUTPUT = ("logprobs", "prompt_logprobs", "thinking_token_budget")  # 0 is one too


def extend_front_end(is_ours: Callable[[VllmConfig], object]) -> None:
    def build(init: Any, engine: Any, *args: Any, **named: Any) -> None:
        init(engine, *args, **named)
        if is_ours(config := engine.vllm_config):
            outputs = engine.output_processor
            internals.around(outputs, "add_request", functools.partial(_admit, config, outputs))

    internals.around(AsyncLLM, "__init__", build)
    internals.around(StreamingResponse, "stream_response", _stream)


def extend_grammars(manager: Any) -> None:
    """Have the core move a new grammar past the earlier output, on the thread that compiles it."""

    def create(method: Any, request: Any, *args: Any) -> Any:
        grammar, params = method(request, *args), request.kv_transfer_params
        if (earlier := _earlier(params)) and not requested_lease_id(params):
            then, own = copy.copy(request), request.structured_output_request
            then.prompt_token_ids = request.prompt_token_ids[: -len(earlier)]
            then.structured_output_request = state = copy.copy(own)
            state.grammar = grammar
            if not manager.accept_tokens(then, earlier):
                raise ValueError(f"the request's grammar does not allow its {OUTPUT_KEY}")
            own.reasoning_ended = state.reasoning_ended
        return grammar

    internals.around(manager, internals.CREATES_GRAMMAR, create)


def _earlier(params: object) -> list[int] | None:
    return params.get(OUTPUT_KEY) if isinstance(params, dict) else None


def _admit(
    config: VllmConfig,
    outputs: Any,
    add: Any,
    request: Any,
    prompt: str | None,
    parent: object = None,
    index: int = 0,
    queue: Any = None,
) -> None:
    """Register a request with the front end as it is, and then change it for the core."""
    sampling = request.sampling_params
    params = (sampling.extra_args or {}).get("kv_transfer_params") if sampling else None
    earlier = _earlier(params)
    can_go_on = earlier is not None and parent is None and _can_go_on(config, request)
    is_prefill_leg = bool(earlier and requested_lease_id(params))
    if earlier:
        _check(config, request, earlier, can_go_on, is_prefill_leg)
    add(request, prompt, parent, index, queue)
    if earlier is None or not can_go_on:
        return
    queue.__class__, queue.teller = _Collector, _TELLER.get()
    queue.prompt_tokens = len(request.prompt_token_ids)
    if not earlier:
        return
    if not is_prefill_leg:
        state = outputs.request_states[request.request_id]
        state.detokenizer.update(earlier, False)
        state.detokenizer.get_next_output_text(False, True)
        state.sent_tokens_offset = len(earlier)
        tokenizer = outputs.tokenizer if sampling.detokenize else None
        queue.earlier = _again(IncrementalDetokenizer.from_new_request(tokenizer, request), earlier)
        request.sampling_params = left = copy.copy(sampling)
        left.max_tokens -= len(earlier)
        left.min_tokens = max(0, left.min_tokens - len(earlier))
    request.prompt_token_ids = internals.extended(request.prompt_token_ids, earlier)


def _can_go_on(config: VllmConfig, request: Any) -> bool:
    sampling: SamplingParams = request.sampling_params
    return not (
        request.prompt_embeds is not None
        or request.resumable
        or config.model_config.logits_processors
        or getattr(config, "watermark_config", None)
        or any(getattr(sampling, name, None) for name in _OF_THE_OUTPUT)
        or any(getattr(sampling, name, None) is not None for name in _COUNTS_OF_THE_OUTPUT)
    )


def _check(
    config: VllmConfig, request: Any, earlier: object, can_go_on: bool, is_prefill_leg: bool
) -> None:
    """Refuse what the core must not get. It would die of a bad id, or of too long a prompt."""
    model, sampling = config.model_config, request.sampling_params
    vocabulary = range(model.get_vocab_size())
    if not (isinstance(earlier, list) and all(type(i) is int and i in vocabulary for i in earlier)):
        raise ValueError(f"{OUTPUT_KEY} is not a list of this model's token ids")
    if not (can_go_on and (is_prefill_leg or sampling.output_kind is RequestOutputKind.DELTA)):
        raise ValueError(f"this request cannot go on from {OUTPUT_KEY}")
    room = model.max_model_len - len(request.prompt_token_ids)
    if len(earlier) >= (room if is_prefill_leg else min(room, sampling.max_tokens)):
        raise ValueError(f"{OUTPUT_KEY} leaves no room for another token")


def _again(detokenizer: IncrementalDetokenizer, ids: list[int]) -> Iterator[tuple[int, str]]:
    for token_id in ids:
        detokenizer.update([token_id], False)
        yield token_id, detokenizer.get_next_output_text(False, True)


class _Collector(RequestOutputCollector):
    """Hands out the earlier tokens once the core has shown that it goes on, and then the new."""

    teller: "_Teller | None"
    prompt_tokens: int
    earlier: Iterator[tuple[int, str]] | None = None
    _first: Any = None  # of the core's outputs

    def get_nowait(self) -> Any:
        return None if self.earlier else self._noted(super().get_nowait())

    async def get(self) -> Any:
        if self.earlier is None:
            if self.teller is not None:
                await self.teller.catch_up()
            return self._noted(await super().get())
        self._first = self._first or await super().get()
        first: Any = self._first
        has_failed = first.outputs[0].finish_reason in ("abort", "error")
        if has_failed or (token := next(self.earlier, None)) is None:
            self.earlier = self._first = None
            return self._noted(first)
        await asyncio.sleep(0)  # for the engine's other streams
        output, rest = copy.copy(first), {"finish_reason": None, "stop_reason": None}
        output.outputs = [
            dataclasses.replace(first.outputs[0], token_ids=[token[0]], text=token[1], **rest)
        ]
        output.finished, output.kv_transfer_params = False, None
        return self._counted(output)

    def _noted(self, output: Any) -> Any:
        # An answer cannot go on from its last token, so that is not told.
        if output is not None and not output.finished and self.teller is not None:
            self.teller.untold += output.outputs[0].token_ids
        return output and self._counted(output)

    def _counted(self, output: Any) -> Any:
        """Keep the cache's counts to the client's prompt, of which the core's is longer."""
        cached = output.num_cached_tokens = min(output.num_cached_tokens or 0, self.prompt_tokens)
        created = output.num_cache_creation_tokens or 0
        output.num_cache_creation_tokens = min(created, self.prompt_tokens - cached)
        return output


class _Teller:
    """Adds to each event of a response the ids that have been generated since the last."""

    def __init__(self, send: Send) -> None:
        self.untold: list[int] = []
        self._send = send

    async def send(self, message: Message) -> None:
        if self.untold and message.get("body", b"").startswith((b"data:", b"event:")):
            message = self._telling(message)
        await self._send(message)

    async def catch_up(self) -> None:
        if len(self.untold) >= _MOST_UNTOLD:
            message = {"type": "http.response.body", "body": EMPTY_EVENT, "more_body": True}
            await self._send(self._telling(message))

    def _telling(self, message: Message) -> Message:
        ids, self.untold = self.untold, []
        return {**message, "body": with_ids(message["body"], ids)}


def _stream(method: Any, response: StreamingResponse, send: Send) -> Any:
    """Return vLLM's own coroutine, so that its errors have no frame of ours."""
    _TELLER.set(teller := _Teller(send))
    return method(response, teller.send)
