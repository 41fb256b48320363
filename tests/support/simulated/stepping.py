"""A stepped engine behind vLLM's completions route. A request says in `user` how long it is."""

import asyncio
import json

from bench.stepped import Job, Stepped
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import event


def body_of(ask, text, **fields):
    return {
        "model": "model",
        "prompt": text,
        "user": json.dumps(ask[1:4]),
        "stream": True,
        **fields,
    }


class Stepping(Reporting):
    """Without `weights` it publishes no more than vLLM itself does, as with NixlConnector."""

    def __init__(self, costs, weights="same", lends=True):
        blocks = costs.cache_tokens // costs.block_tokens
        cache = {"block_size": costs.block_tokens, "num_gpu_blocks": blocks}
        super().__init__(slots=costs.slots, weights=weights, **cache)
        self.steps, self._lends = Stepped(costs, self._write), lends
        self._writers_of_tokens = {}

    @property
    def metrics(self):
        steps = self.steps
        self.running, self.waiting = steps.running, len(steps.waiting) + steps.loading
        self.stored_tokens = steps.output_tokens
        self.kv_usage = steps.held_tokens / steps.costs.cache_tokens
        self.more_metrics = [
            f'num_requests_waiting_by_reason{{reason="capacity"}} {len(steps.waiting)}',
            f'prompt_tokens_by_source_total{{source="local_compute"}} {steps.stored_tokens}',
        ]
        return Reporting.metrics.fget(self)

    @metrics.setter
    def metrics(self, _):
        pass

    async def answer(self, seen, reply):
        body = seen.body
        blocks, tokens, answer_tokens = json.loads(body["user"])
        if isinstance(body["prompt"], list):  # a stream that goes on
            answer_tokens -= len(body["prompt"]) - tokens
            tokens = len(body["prompt"])
        answer_tokens = min(answer_tokens, body.get("max_tokens", answer_tokens))
        has_ticket = "baton" in (body.get("kv_transfer_params") or {})
        ended = asyncio.Event()
        job = Job(blocks, tokens, answer_tokens, has_ticket, lambda: write(), ended.set)
        write = _token_writer(reply, body, job) if body.get("stream") else lambda: None
        self._writers_of_tokens[job] = write
        if body.get("stream"):
            await reply.start_stream()
        self.steps.add(job)
        await ended.wait()
        del self._writers_of_tokens[job]
        counts = {"prompt_tokens": tokens, "completion_tokens": answer_tokens}
        counts["prompt_tokens_details"] = {"cached_tokens": job.cached_tokens}
        if body.get("stream"):
            await reply.chunk(event({"choices": [], "usage": counts}) + b"data: [DONE]\n\n")
            await reply.chunk(b"")
            return
        ticket = self.ticket_for(seen) if self._lends else None
        choices = [{"text": self.url, "finish_reason": "length"}]
        await reply.json({"choices": choices, "usage": counts, "kv_transfer_params": ticket})

    def _write(self, steps):
        for job in steps.streams:
            self._writers_of_tokens[job]()


def _token_writer(reply, body, job):
    """Token `n` of a request, counted from the start of its prompt, is the text ` n`."""
    numbers = iter(range(job.tokens, end := job.tokens + job.answer_tokens))
    has_ids = body.get("return_token_ids")
    prompt_ids = body["prompt"] if isinstance(body["prompt"], list) else [7] * job.tokens

    def write():
        number = next(numbers)
        choice = {
            "index": 0,
            "text": f" {number}",
            "finish_reason": "length" if number == end - 1 else None,
            "prompt_token_ids": prompt_ids if has_ids and number == job.tokens else None,
            "token_ids": [number] if has_ids else None,
        }
        reply.chunk_at_once(event({"id": "cmpl-1", "choices": [choice]}))

    return write
