"""One engine: the calls that it takes, and the checks that need no second engine."""

import asyncio
from collections.abc import Callable, Mapping
from dataclasses import replace
from typing import Annotated, Any

import msgspec

from baton_connector.wire.traits import Traits
from baton_deploy.check import causes
from baton_deploy.check.calls import Refusal, Server
from baton_deploy.check.findings import EngineResult, Fault, Status
from baton_deploy.check.metrics import Metrics, read_metrics
from baton_deploy.check.prompts import Prompt, words
from baton_proxy.fleet.engine import Pool
from baton_proxy.upstream.endpoint import split_rank

COMPLETIONS, POOLING, _SPEECH = "/v1/completions", "/pooling", "/v1/audio/transcriptions"

Fields = Mapping[str, object]

# An engine's metrics follow its steps, and can trail an answer.
_POLLS = 20
_POLL_SECS = 0.15


class _Model(msgspec.Struct):
    id: str
    parent: str | None = None  # an adapter's model
    max_model_len: int | None = None


class _Models(msgspec.Struct):
    data: Annotated[list[_Model], msgspec.Meta(min_length=1)]


class _Tokens(msgspec.Struct):
    tokens: list[int]


class Logprobs(msgspec.Struct):
    tokens: list[str]
    top_logprobs: list[Annotated[dict[str, float], msgspec.Meta(min_length=1)]]


class _Choice(msgspec.Struct):
    logprobs: Logprobs | None = None


class _Details(msgspec.Struct):
    cached_tokens: int | None = None


class _Usage(msgspec.Struct):
    completion_tokens: int
    prompt_tokens_details: _Details | None = None


class Completion(msgspec.Struct):
    choices: Annotated[list[_Choice], msgspec.Meta(min_length=1)]
    usage: _Usage
    kv_transfer_params: dict[str, Any] | None = None

    @property
    def cached_tokens(self) -> int | None:
        """The cached count. None without --enable-prompt-tokens-details, or for 0 on old vLLMs."""
        return (self.usage.prompt_tokens_details or _Details()).cached_tokens


class Engine:
    def __init__(self, server: Server, role: Pool) -> None:
        self.server, self.role, self.url = server, role, server.url
        self.result = EngineResult(server.url, role.value)
        self.models: dict[str, _Model] = {}
        self.traits: Traits | None = None
        self.block_tokens: int | None = None
        self.has_nixl = False
        self.other_route = ""  # the one that it serves in place of completions
        self.turn = asyncio.Lock()  # one pair at a time, so that its metrics speak of that pair

    async def check_reach(self) -> str:
        await self.server.fetch("/health")
        listed = (await self.server.ask("/v1/models", _Models)).data
        self.models = {entry.id: entry for entry in listed}
        for route in (POOLING, _SPEECH):
            if await self._has_route(route) and not await self._has_route(COMPLETIONS):
                self.other_route = route
        return f"serves {', '.join(self.models)}"

    async def _has_route(self, route: str) -> bool:
        """vLLM has only the routes that suit its model, and none of them takes a GET."""
        try:
            await self.server.fetch(route)
        except Refusal as refusal:
            return refusal.code == 405
        return False

    async def check_without_kv(self, server: Server) -> str:
        """Send a request to an engine that needs no connector, or to a proxy in front of it."""
        if self.other_route != POOLING:
            detail = "its model takes only speech, so no request was sent"
            raise Fault("undecided", detail, f"try {self.other_route} yourself", Status.WARN)
        model = next(iter(self.models))
        await server.fetch(POOLING, {"model": model, "input": words(4)})
        return f"{model} answers unsplit, as a pooling model has no KV to move"

    async def check_connector(self, model: str) -> str:
        # The connector shows itself with the engine's first step.
        await self.complete(Prompt.cold(model, await self.tokens(model, 2)), 1)
        metrics = await self.scrape_until(lambda metrics: not metrics.report.owes_traits)
        if metrics is None:
            raise Fault(
                "no_metrics",
                "it publishes no metrics, so its layout, speed and reasons for failing are unknown",
                "start it without --disable-log-stats",
                Status.WARN,
            )
        if not metrics.report.connectors:
            raise causes.no_connector()
        if metrics.report.owes_traits:
            raise causes.never_built()
        self.traits, self.block_tokens = metrics.report.traits, metrics.report.block_tokens
        self.has_nixl = "BatonConnector" not in metrics.report.connectors
        return "it was started with NixlConnector" if self.has_nixl else "BatonConnector is running"

    def context_tokens(self, model: str) -> int | None:
        entry = self.models[model]
        return self.models.get(entry.parent or model, entry).max_model_len

    async def tokens(self, model: str, count: int) -> list[int]:
        """Return a new prompt of exactly `count` tokens."""
        body = {"model": model, "prompt": words(count)}
        tokens = (await self.server.ask("/tokenize", _Tokens, body)).tokens
        if len(tokens) < count:
            raise self.server.misread("/tokenize", f"{count} words are {len(tokens)} tokens")
        return tokens[:count]

    async def complete(
        self, prompt: Prompt, answer_tokens: int, fields: Fields | None = None, patience: int = 1
    ) -> Completion:
        """Ask for a completion, which may take `patience` times the time limit."""
        server = replace(self.server, timeout_secs=self.server.timeout_secs * patience)
        body = {**prompt.body(answer_tokens), **(fields or {})}
        return await server.ask(COMPLETIONS, Completion, body)

    async def scrape(self) -> Metrics | None:
        try:
            return read_metrics(await self.server.fetch("/metrics"), split_rank(self.url)[1] or 0)
        except Refusal as refusal:
            if refusal.code == 404:
                return None
            raise

    async def scrape_until(self, is_final: Callable[[Metrics], bool]) -> Metrics | None:
        """Scrape until `is_final` holds or a few seconds pass, and return the last metrics."""
        for _ in range(_POLLS):
            if (metrics := await self.scrape()) is None or is_final(metrics):
                break
            await asyncio.sleep(_POLL_SECS)
        return metrics
