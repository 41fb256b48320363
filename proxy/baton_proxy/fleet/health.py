"""Probes that let an engine in, and keep it in."""

import asyncio
import contextlib
from collections.abc import AsyncIterator
from typing import Any

import httpx

from baton_proxy.fleet.engine import Engine, tls_context
from baton_proxy.fleet.registry import Fleet

_TIMEOUT_SECS = 5.0
# A busy engine can be slow once; a refused connection or an error status needs no second opinion.
_MAX_TIMEOUTS = 3
_UNHEALTHY_INTERVAL_SECS = 0.5
_FIRST_ROUND_SECS = 1.0


class _UnwellError(Exception):
    pass


@contextlib.asynccontextmanager
async def watch_health(fleet: Fleet, engine_key: str, interval_secs: float) -> AsyncIterator[None]:
    """Probe every engine for as long as the context lasts."""
    async with httpx.AsyncClient(
        headers={"authorization": f"Bearer {engine_key}"} if engine_key else None,
        timeout=_TIMEOUT_SECS,
        # A kept connection would idle for about as long as vLLM waits before closing it.
        limits=httpx.Limits(max_connections=None, max_keepalive_connections=0),
        # Probes must reach an engine as its legs do: past any HTTP_PROXY, with the same trust.
        trust_env=False,
        verify=tls_context(),
    ) as client:
        probes = [_Probe(client, engine, interval_secs) for engine in fleet]
        tasks = [asyncio.create_task(probe.run()) for probe in probes]
        try:
            # Engines that are up already should be in before the first request arrives.
            with contextlib.suppress(asyncio.TimeoutError):
                first_round = asyncio.gather(*(probe.ran_once.wait() for probe in probes))
                await asyncio.wait_for(first_round, _FIRST_ROUND_SECS)
            yield
        finally:
            for task in tasks:
                task.cancel()
            await asyncio.gather(*tasks, return_exceptions=True)


class _Probe:
    def __init__(self, client: httpx.AsyncClient, engine: Engine, interval_secs: float) -> None:
        self._client = client
        self._engine = engine
        self._interval_secs = interval_secs
        self._timeouts = 0
        self.ran_once = asyncio.Event()

    async def run(self) -> None:
        while True:
            await self._check()
            self.ran_once.set()
            # In short naps, because a failed leg can put the engine out at any moment.
            left = self._interval_secs
            while left > 0:
                await asyncio.sleep(min(left, _UNHEALTHY_INTERVAL_SECS))
                left = left - _UNHEALTHY_INTERVAL_SECS if self._engine.is_healthy else 0

    async def _check(self) -> None:
        engine = self._engine
        try:
            await self._get("/health")
            engine.mark_healthy(_model_cards(await self._get("/v1/models")))
            self._timeouts = 0
        except httpx.TimeoutException:
            self._timeouts += 1
            if self._timeouts >= _MAX_TIMEOUTS or not engine.is_healthy:
                engine.mark_unhealthy(f"no answer to a probe in {_TIMEOUT_SECS:g} s")
        except httpx.HTTPError as error:
            engine.mark_unhealthy(f"cannot be reached: {str(error) or type(error).__name__}")
        except _UnwellError as error:
            engine.mark_unhealthy(str(error))

    async def _get(self, path: str) -> httpx.Response:
        response = await self._client.get(self._engine.url + path)
        if response.status_code != 200:
            hint = "; check --engine-api-key" if response.status_code in (401, 403) else ""
            raise _UnwellError(f"{path} answered {response.status_code}{hint}")
        return response


def _model_cards(response: httpx.Response) -> dict[str, dict[str, Any]]:
    try:
        return {card["id"]: card for card in response.json()["data"]}
    except (ValueError, KeyError, TypeError):
        raise _UnwellError("/v1/models is not an OpenAI model list") from None
