"""Loading and unloading adapters through the proxy. `tests/models` does it on real engines."""

import asyncio

import pytest

from tests.support.simulated.replicas import ADMIN
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

KEY = ADMIN["authorization"].removeprefix("Bearer ")


class Adapting(StandIn):
    def __init__(self, model="model"):
        super().__init__(model)
        self.other_routes, self.orders, self.fails = self._take, [], False

    async def _take(self, seen, reply):
        if not seen.path.endswith("_lora_adapter"):
            return False
        self.orders.append(seen.body)
        name, is_load = seen.body["lora_name"], seen.path == "/v1/load_lora_adapter"
        if self.fails:
            await reply.json({"error": {"message": "No such folder"}}, 404)
        elif is_load == (name in self.adapters) and not seen.body.get("load_inplace"):
            await reply.json({"error": {"message": "No change"}}, 400 if is_load else 404)
        else:
            (self.adapters.add if is_load else self.adapters.remove)(name)
            await reply.text("Success", 200)
        return True


async def order(cluster, what="load", headers=ADMIN, **fields):
    body = {"lora_name": "legal", **({"lora_path": "/a"} if what == "load" else {}), **fields}
    return await cluster.http.post(f"/v1/{what}_lora_adapter", json=body, headers=headers)


async def test_only_an_admin_changes_adapters_and_each_engine_is_reported(serve):
    engines = [Adapting(), Adapting()]
    cluster = await serve(engines[:1], engines[1:], admin_key=KEY, api_key=("client",))
    for headers in ({}, {"authorization": "Bearer client"}):
        assert (await order(cluster, headers=headers)).status_code == 401
    engines[0].adapters.add("legal")  # by hand, which is as good
    answer = (await order(cluster)).json()
    told = [(each["url"], each["success"], each["status"]) for each in answer["engines"]]
    assert told == [(engines[0].url, True, 400), (engines[1].url, True, 200)]
    assert answer["success"] and all("legal" in each.models for each in cluster.proxy.fleet)
    again = await order(cluster)
    assert (again.status_code, again.json()["error"]["message"]) == (400, "No change")
    assert (await order(cluster, "unload")).status_code == 200
    assert not any(each.adapters for each in engines)


async def test_an_engine_that_fails_is_named_and_tried_again(serve):
    cluster = await serve(0, engines := [Adapting(), Adapting()], admin_key=KEY)
    engines[1].fails = True
    answer = await order(cluster)
    assert answer.status_code == 502
    assert f"{engines[1].url} (No such folder)" in answer.json()["error"]["message"]
    engines[1].fails = False
    await asyncio.sleep(31)
    assert engines[1].adapters == {"legal"}


async def test_an_adapter_that_no_engine_takes_is_not_remembered(serve):
    cluster = await serve(0, [engine := Adapting()], admin_key=KEY)
    engine.fails = True
    assert (await order(cluster)).status_code == 404
    await asyncio.sleep(40)
    assert len(engine.orders) == 1


async def test_an_engine_that_was_out_gets_what_it_has_missed(serve):
    cluster = await serve(0, engines := [Adapting(), Adapting()], admin_key=KEY)
    for name in ("old", "changed"):
        await order(cluster, lora_name=name)
    engines[1].health = 503
    await eventually(lambda: not cluster.known(engines[1]).is_healthy)
    await order(cluster, "unload", lora_name="old")
    await order(cluster, lora_name="changed", load_inplace=True)
    await order(cluster)
    engines[1].health = 200
    await eventually(lambda: engines[1].adapters == {"changed", "legal"})
    assert {"lora_name": "changed", "lora_path": "/a", "load_inplace": True} in engines[1].orders


async def test_replicas_that_start_later_bring_a_restarted_engine_into_line(linked):
    group = await linked(1, prefill=0, decode=[engine := Adapting()])
    await order(first := group[0])
    await group.add()
    await first.stop()
    engine.health = 503
    await eventually(lambda: not group[1].known(engine).is_healthy)
    engine.adapters, engine.health = set(), 200
    await eventually(lambda: engine.adapters == {"legal"})


async def test_with_several_models_an_adapter_goes_to_the_one_that_is_named(serve):
    cluster = await serve(0, engines := [Adapting("one"), Adapting("two")], admin_key=KEY)
    assert "one of one, two" in (await order(cluster)).text
    assert (await order(cluster, model="three")).status_code == 404
    assert (await order(cluster, model="two")).status_code == 200
    assert [each.orders for each in engines] == [[], [{"lora_name": "legal", "lora_path": "/a"}]]
    assert (await order(cluster, "unload")).status_code == 200
