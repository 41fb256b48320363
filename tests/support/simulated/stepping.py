"""A stepped engine behind vLLM's completions route. A request says in `user` how long it is."""

import asyncio
import json
from collections import Counter
from weakref import WeakValueDictionary

from baton_connector.wire.fetching import read_hint
from baton_connector.wire.messages import Fetched
from baton_proxy.simulation.engine import Leg, Stepped
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import event

_TOKEN_BYTES = 100_000  # only its ratio to a link's speed matters
_VOCABULARY = 150_001
_lenders = WeakValueDictionary()  # the engines that are up, by card


def body_of(ask, text, **fields):
    return {
        "model": "model",
        "prompt": text,
        "user": json.dumps([ask.blocks, ask.tokens, ask.answer_tokens, ask.hidden_tokens]),
        "stream": ask.is_stream,
        **({"n": ask.choices} if ask.choices > 1 else {}),
        **({"include_reasoning": False} if ask.hidden_tokens else {}),
        **fields,
    }


class Stepping(Reporting):
    """Without `weights` it publishes no more than vLLM itself does, as with NixlConnector.

    With a fingerprint in its costs, it lends its cache to the others in its process, and fetches.
    """

    def __init__(self, costs, weights="same", lends=True, loop=None):
        blocks = costs.cache_tokens // costs.block_tokens
        cache = {"block_size": costs.block_tokens, "num_gpu_blocks": blocks}
        super().__init__(slots=costs.slots, weights=weights, **cache)
        self.steps, self._lends = Stepped(costs, loop or asyncio.get_running_loop()), lends
        self.steps.on_step = self._write
        self.card, self.fetched_tokens = None, Counter()  # by the lender's control port
        self._writers_of_tokens = {}
        if costs.fingerprint is not None and weights is not None:
            self.card, self.kernel = f"card-{self.control.port}", dict(costs.fingerprint)
            self.abilities = {"lends_cache": True, "fetches": True, "token_bytes": _TOKEN_BYTES}
            self.abilities["chunk_tokens"] = costs.chunk_tokens

    @property
    def metrics(self):
        steps = self.steps
        self.running = steps.running
        self.waiting = sum(leg.choices for leg in steps.waiting) + len(steps.loading)
        self.stored_tokens, self.kv_usage = steps.output_tokens, steps.kv_usage
        self.more_metrics = [
            f'num_requests_waiting_by_reason{{reason="capacity"}} {len(steps.waiting)}',
            f'prompt_tokens_by_source_total{{source="local_compute"}} {steps.stored_tokens}',
        ]
        if self.card:
            self.more_metrics += [
                f'baton_card{{card="{self.card}"}} 1',
                f'baton_control{{host="127.0.0.1",port="{self.control.port}"}} 1',
            ]
        for port, tokens in self.fetched_tokens.items():
            peer = f'{{peer="127.0.0.1:{port}"}}'
            self.more_metrics += [
                f"baton_link_bytes_total{peer} {tokens * _TOKEN_BYTES}",
                f"baton_link_seconds_total{peer} {tokens * steps.costs.link}",
            ]
        return Reporting.metrics.fget(self)

    @metrics.setter
    def metrics(self, _):
        pass

    async def start(self):
        if self.card:
            _lenders[self.card] = self
        return await super().start()

    def kill(self):
        _lenders.pop(self.card, None)
        super().kill()

    async def answer(self, seen, reply):
        if not seen.raw:  # vllm-router tries routes that vLLM has off
            await reply.json(None, 404)
            return
        if seen.path.endswith("/render"):  # its `cache_aware` policy matches prompts by tokens
            blocks, tokens, *_ = json.loads(seen.body["user"])
            size = self.steps.costs.block_tokens
            ids = [each for block in blocks for each in [block % _VOCABULARY] * size]
            await reply.json([{"token_ids": ids[:tokens]}])
            return
        body, ended = seen.body, asyncio.Event()
        leg = _leg_of(body, lambda: write(), ended.set)
        write = _token_writer(reply, body, leg) if body.get("stream") else lambda: None
        self._writers_of_tokens[leg] = write
        if body.get("stream"):
            await reply.start_stream()
        self._add(leg, self.card and read_hint(body.get("kv_transfer_params")))
        await ended.wait()
        del self._writers_of_tokens[leg]
        counts = {"prompt_tokens": leg.tokens, "completion_tokens": leg.answer_tokens * leg.choices}
        counts["prompt_tokens_details"] = {"cached_tokens": leg.cached_tokens}
        if body.get("stream"):
            await reply.chunk(event({"choices": [], "usage": counts}) + b"data: [DONE]\n\n")
            await reply.chunk(b"")
            return
        ticket = self.ticket_for(seen) if self._lends else None
        choice = {"text": self.url, "finish_reason": "length"}
        choices = [{"index": index, **choice} for index in range(leg.choices)]
        await reply.json({"choices": choices, "usage": counts, "kv_transfer_params": ticket})

    def _add(self, leg, hint):
        """Start a leg, and report its fetch once the KV has crossed."""
        if not hint or leg.has_ticket:
            self.steps.add(leg)
            return
        lender = next(filter(None, map(_lenders.get, hint.cards)), None)
        leg.lender, own = lender and lender.steps, self.steps.cached_tokens(leg)
        self.steps.add(leg)
        tokens = max(0, leg.cached_tokens - own)

        def tell():
            if tokens:
                self.fetched_tokens[lender.control.port] += tokens
            outcome = "loaded" if tokens else "missed" if lender else "failed"
            self.control.tell(Fetched(hint.id, outcome, tokens))

        asyncio.get_running_loop().call_later(tokens * self.steps.costs.link, tell)

    def _write(self):
        for leg in self.steps.streams:
            self._writers_of_tokens[leg]()


def _leg_of(body, on_token, on_end):
    blocks, tokens, answer_tokens, hidden_tokens = json.loads(body["user"])
    if isinstance(body["prompt"], list):  # a stream that goes on
        answer_tokens -= len(body["prompt"]) - tokens
        tokens, hidden_tokens = len(body["prompt"]), 0
    answer_tokens = min(answer_tokens, body.get("max_tokens") or answer_tokens)
    has_ticket = "baton" in (body.get("kv_transfer_params") or {})
    leg = Leg(blocks, tokens, answer_tokens, on_token, on_end, has_ticket)
    leg.choices, leg.hidden_tokens = body.get("n") or 1, min(hidden_tokens, answer_tokens - 1)
    return leg


def _token_writer(reply, body, leg):
    """Token `n` of a request, counted from the start of its prompt, is the text ` n`."""
    first, end = leg.tokens + leg.hidden_tokens, leg.tokens + leg.answer_tokens
    numbers = iter(range(first, end))
    has_ids = body.get("return_token_ids")
    prompt_ids = body["prompt"] if isinstance(body["prompt"], list) else [7] * leg.tokens

    def write():
        number = next(numbers)
        choice = {
            "text": f" {number}",
            "finish_reason": "length" if number == end - 1 else None,
            "prompt_token_ids": prompt_ids if has_ids and number == first else None,
            "token_ids": [number] if has_ids else None,
        }
        for index in range(leg.choices):
            reply.chunk_at_once(event({"id": "cmpl-1", "choices": [{"index": index, **choice}]}))

    return write
