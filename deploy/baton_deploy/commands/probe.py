"""`baton probe`: whether an engine's core still works, which vLLM's `/health` does not tell.

An engine is alive if its metrics show a step, or if it generates a token. A busy one passes on its
metrics, so it need not have room for a request, and its streams do not wait for one more prompt.
"""

import asyncio
import contextlib
import os

import click

from baton_connector.wire.address import Address
from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.upstream.calls import CallError, Calls, CallTimeoutError
from baton_proxy.upstream.endpoint import tls_context

_POLL_SECS = 1.0
_QUIET_SECS = 2.5  # without progress in its metrics, before an engine is asked for a token
_QUEUE_IS_FULL = 429


def run(address: Address, patience_secs: float) -> None:
    try:
        engine = Engine(f"http://{address}", Role.DECODE)  # the role makes no difference to a call
    except ValueError as error:
        raise click.UsageError(str(error)) from None
    try:
        click.echo(f"The engine at {address} {asyncio.run(_sign_of_life(engine, patience_secs))}.")
    except CallError as error:
        raise click.ClickException(f"The engine at {address} is down: {error}.") from None
    except TimeoutError:
        raise click.ClickException(
            f"The engine at {address} is hung: it made no progress in {patience_secs:g} s."
        ) from None


async def _sign_of_life(engine: Engine, patience_secs: float) -> str:
    key = os.environ.get("VLLM_API_KEY", "")
    with contextlib.closing(Calls(lambda: key, tls_context())) as calls:
        signs = [
            asyncio.create_task(_steps(calls, engine)),
            asyncio.create_task(_generates(calls, engine, patience_secs)),
        ]
        done, _ = await asyncio.wait(
            signs, timeout=patience_secs, return_when=asyncio.FIRST_COMPLETED
        )
        for sign in signs:
            sign.cancel()
        await asyncio.gather(*signs, return_exceptions=True)
    if not done:
        raise TimeoutError
    return done.pop().result()


async def _steps(calls: Calls, engine: Engine) -> str:
    with contextlib.suppress(CallTimeoutError):  # a slow front end gets the same patience
        await calls.health(engine)
    earlier: list[str] = []
    while True:
        reading = await calls.work_done(engine)
        if earlier and reading and reading != earlier:
            return "is at work"
        earlier = reading or earlier
        await asyncio.sleep(_POLL_SECS)


async def _generates(calls: Calls, engine: Engine, patience_secs: float) -> str:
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
