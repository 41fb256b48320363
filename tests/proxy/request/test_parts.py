"""What new features can build on: legs that overlap, and a route in one file."""

import asyncio
import importlib
import sys

import pytest

from baton_proxy import dialects
from baton_proxy.dialects import table
from baton_proxy.fleet.engine import Role
from baton_proxy.formats.body import Body
from baton_proxy.request.failure import EngineFailedError
from baton_proxy.request.leg import Leg
from baton_proxy.request.request import Request
from baton_proxy.routing.policy import Demand
from baton_proxy.upstream.connection import read_all
from tests.support.stand_in import WITH_USAGE, event
from tests.support.waiting import eventually


@pytest.mark.parametrize("is_one_engine", [False, True])
async def test_two_legs_are_open_at_once_and_end_apart(serve, is_one_engine):
    cluster, may_fail, may_end = await serve(), asyncio.Event(), asyncio.Event()

    async def behave(seen, reply):
        if not seen.body["stream"]:
            await may_fail.wait()
            await reply.json({}, 500)
            return
        await reply.start_stream()
        await reply.chunk(event("first"))
        await may_end.wait()
        await reply.chunk(event("last"))
        await reply.chunk(b"")

    cluster.prefill.behave = cluster.decode.behave = behave
    services, answerer = cluster.proxy._services, cluster.known(cluster.decode)
    if is_one_engine:
        answerer = cluster.proxy.membership.add(Role.DECODE, cluster.prefill.url)
    demand = Demand(None, None, is_split=True)
    request = Request(table.ROUTES["/v1/completions"], b"", Body(b"{}"), demand)
    places = services.router.place([answerer], demand, (), may_wait=False)
    prefill, decode = Leg(request, places.prefill), Leg(request, places.answer)

    reading = asyncio.create_task(prefill.send(services.legs, "POST", b'{"stream": false}'))
    await eventually(lambda: cluster.prefill.seen)
    await decode.send(services.legs, "POST", b'{"stream": true}')
    assert prefill in prefill.engine.waits and decode in answerer.waits
    may_fail.set()
    with pytest.raises(EngineFailedError) as caught:
        await reading
    assert (caught.value.role, caught.value.in_prefill_leg) == (Role.PREFILL, True)
    prefill.close()
    assert (list(answerer.waits), answerer.load) == ([decode], 1)
    may_end.set()
    assert await read_all(decode.answer) == event("first") + event("last")
    decode.close()
    assert [(leg.role, leg.status, leg.problem) for leg in request.record.legs] == [
        ("prefill", 500, "status 500"),
        ("decode", 200, None),
    ]


NEW_ROUTE = """
from baton_proxy.dialects.choices import Choices
from baton_proxy.dialects.route import Route

class Poems(Route):
    limit_keys = ("max_lines",)

    def plan(self, body, min_tokens):
        return None

ROUTES = [Poems("/v1/poems", Choices)]
"""


@pytest.fixture
def with_new_route(tmp_path, monkeypatch):
    (tmp_path / "poems.py").write_text(NEW_ROUTE)
    monkeypatch.setattr(dialects, "__path__", [*dialects.__path__, str(tmp_path)])
    importlib.reload(table)
    yield
    monkeypatch.undo()
    del sys.modules["baton_proxy.dialects.poems"], dialects.poems
    importlib.reload(table)


async def test_one_new_file_is_a_route_that_splits(with_new_route, serve):
    cluster = await serve()
    response = await cluster.ask("/v1/poems", max_lines=14, **WITH_USAGE)
    (prefill,), (decode,) = cluster.prefill.seen, cluster.decode.seen
    assert (prefill.path, prefill.body["max_lines"]) == ("/v1/poems", 1)
    assert (decode.body["max_lines"], "baton" in decode.body["kv_transfer_params"]) == (14, True)
    assert '"cached_tokens":128' in response.text
