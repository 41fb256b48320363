"""Serves vLLM's routes that load and unload LoRA adapters, for all engines of a model at once."""

from collections.abc import Awaitable, Callable, Sequence

from fastapi import FastAPI, Request, Response

from baton_proxy.fleet.adapters import LOAD, UNLOAD, Adapters, Result
from baton_proxy.fleet.registry import Fleet
from baton_proxy.formats import errors, loose_json
from baton_proxy.formats.body import Body
from baton_proxy.server.keys import Keys
from baton_proxy.server.workers import read_body
from baton_proxy.upstream.calls import Calls


def add_adapter_routes(
    app: FastAPI,
    fleet: Fleet,
    adapters: Adapters,
    keys: Keys,
    calls: Callable[[], Calls],
    reach_peers: Callable[[], Awaitable[object]],
) -> None:
    @app.post(LOAD)
    @app.post(UNLOAD)
    async def change(request: Request) -> Response:
        keys.check_admin_key(request.headers)
        body, path = Body(await read_body(request)), request.scope["path"]
        if not (isinstance(name := body.value("lora_name"), str) and name):
            raise errors.bad_request("Give the adapter's name in `lora_name`.")
        model = _base_model(fleet, body.model(), name)
        results = await adapters.carry_out(calls(), model, name, path, body)
        await reach_peers()
        status, fields = _sum_up(results)
        fields["engines"] = [
            {"url": r.url, "success": r.is_in_line, "status": r.status, "message": r.message}
            for r in results
        ]
        return Response(loose_json.encode(fields), status, media_type="application/json")


def _base_model(fleet: Fleet, named: str | None, adapter: str) -> str:
    """Return the model that is named, or else that has the adapter, or else the only one."""
    engines = [each for each in fleet if each.first_model is not None]
    if not engines:
        raise errors.no_engine()
    having = [each for each in engines if (named or adapter) in each.models]
    if named and not having:
        raise errors.no_such_model(named)
    model, *others = sorted({each.first_model or "" for each in having or engines})
    if others:
        names = ", ".join([model, *others])
        raise errors.bad_request(f"Name the adapter's base model in `model`: one of {names}.")
    return model


def _sum_up(results: Sequence[Result]) -> tuple[int, dict[str, object]]:
    done = [each for each in results if each.status == 200]
    if done and all(each.is_in_line for each in results):
        return 200, {"success": True, "message": done[0].message}
    failed = min((each for each in results if each not in done), key=lambda each: each.status)
    status, message = failed.status, failed.message
    if done:
        failures = [f"{each.url} ({each.message})" for each in results if not each.is_in_line]
        status, message = 502, f"It failed on {', '.join(failures)}, and will be tried again there."
    match loose_json.decode(b"" if done else failed.body):
        case {"error": dict(error)}:  # as one engine says it
            return status, {"success": False, "error": error}
    status = status if status in (400, 404, 503) else 502
    return status, {"success": False, **loose_json.decode(errors.error_body(status, message))}
