"""`baton probe`: whether an engine's core still works, which vLLM's `/health` does not tell.

An engine is alive if its metrics show a step, or if it generates a token. A busy one passes on its
metrics, so it need not have room for a request, and its streams do not wait for one more prompt.
Every data-parallel rank must pass, since only a restart brings back one that hangs.
"""

import asyncio
import contextlib
import os
import time
from itertools import chain

import click

from baton_connector.wire.address import Address
from baton_proxy.fleet.report import read_reports
from baton_proxy.upstream.calls import CallError, Calls, CallTimeoutError
from baton_proxy.upstream.endpoint import Endpoint, rank_url, tls_context

_POLL_SECS = 1.0
_QUIET_SECS = 2.5  # without progress in its metrics, before an engine is asked for a token
_QUEUE_IS_FULL = 429


def run(address: Address, patience_secs: float, ports: int = 1) -> None:
    try:
        servers = [
            Endpoint(f"http://{Address(address.host, address.port + n)}") for n in range(ports)
        ]
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    click.echo("\n".join(asyncio.run(_probe_all(servers, patience_secs))))


async def _probe_all(servers: list[Endpoint], patience_secs: float) -> list[str]:
    key = os.environ.get("VLLM_API_KEY", "")
    with contextlib.closing(Calls(lambda: key, tls_context())) as calls:
        deadline = time.monotonic() + patience_secs
        found = await asyncio.gather(*(_ranks_of(calls, each, patience_secs) for each in servers))
        ranks = chain.from_iterable(found)
        return await asyncio.gather(*(_probe(calls, e, patience_secs, deadline) for e in ranks))


async def _ranks_of(calls: Calls, server: Endpoint, patience_secs: float) -> list[Endpoint]:
    with contextlib.suppress(CallError, asyncio.TimeoutError):  # the probe finds the cause
        page = await asyncio.wait_for(calls.metrics(server), patience_secs / 4)
        if (count := len(read_reports(page))) > 1:
            return [Endpoint(rank_url(server.url, rank)) for rank in range(count)]
    return [server]


async def _probe(calls: Calls, engine: Endpoint, patience_secs: float, deadline: float) -> str:
    name = f"The engine at {engine.url.removeprefix('http://')}"
    signs = [
        asyncio.create_task(_steps(calls, engine)),
        asyncio.create_task(_generates(calls, engine, patience_secs)),
    ]
    try:
        secs = deadline - time.monotonic()
        done, _ = await asyncio.wait(signs, timeout=secs, return_when=asyncio.FIRST_COMPLETED)
    finally:
        for sign in signs:
            sign.cancel()
        await asyncio.gather(*signs, return_exceptions=True)
    if not done:
        raise click.ClickException(f"{name} is hung: it made no progress in {patience_secs:g} s.")
    try:
        return f"{name} {done.pop().result()}."
    except CallError as error:
        raise click.ClickException(f"{name} is down: {error}.") from None


async def _steps(calls: Calls, engine: Endpoint) -> str:
    with contextlib.suppress(CallTimeoutError):  # a slow front end gets the same patience
        await calls.health(engine)
    earlier: list[str] = []
    while True:
        reading = await calls.work_done(engine)
        if earlier and reading and reading != earlier:
            return "is at work"
        earlier = reading or earlier
        await asyncio.sleep(_POLL_SECS)


async def _generates(calls: Calls, engine: Endpoint, patience_secs: float) -> str:
    while True:
        await asyncio.sleep(min(_QUIET_SECS, patience_secs / 2))
        try:
            await calls.generate(engine, None, patience_secs)
        except CallError as error:
            # A restart would not mend a wrong key, and an idle engine has no other sign to give.
            if error.status and error.status < 500 and error.status != _QUEUE_IS_FULL:
                return f"answers, but its core cannot be tested: it refuses with {error.status}"
        else:
            return "generated a token"
