"""Many faults at once, by a seed. Every token is checked, and every count returns to zero.

At any time at most one engine is dead or frozen, and it is back before the next goes, so that no
request can be taken for their killer. With several replicas, one of those dies, drains or is cut
off meanwhile. `CHAOS_SEEDS` names other seeds.
"""

import asyncio
import contextlib
import gzip
import json
import os
import random
from collections import Counter

import aiohttp
import pytest

from baton_connector.wire.ticket import requested_lease_id
from baton_proxy.settings import TeamSettings
from baton_proxy.upstream import connection_pool, sockets
from tests.support.answers import events_of, text_of
from tests.support.simulated.fronts import behind_a_front, refuses, vanish, vllm_error
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import story, writes
from tests.support.waiting import eventually

pytestmark = [pytest.mark.full, pytest.mark.slow]

NUM_CLIENTS = 24
PATH = "/v1/completions"


def mark(replica):
    return {"user": replica.proxy.peers.me.id}


def expire_leases_of_the_lost(engine, group):
    """A replica that is gone releases nothing, so its leases last until their time is up."""
    alive = {mark(replica)["user"] for replica in group}
    for body in (seen.body for seen in engine.seen):
        lease_id = requested_lease_id(body.get("kv_transfer_params"))
        if lease_id and body["user"] not in alive:
            with engine.control._lock:
                engine.control._leases.release(lease_id)


class Trouble:
    def __init__(self, group, chance):
        self._group, self._chance = group, chance
        self.engines, self.retries = group[0].prefills + group[0].decodes, 0
        for engine in self.engines:
            self._mend(engine)

    async def run(self):
        faults = [self.kill, self.freeze, self.hang, self.shut_down, self.vanish] * 2
        for fault in self._chance.sample(faults, len(faults)):
            victim, other = self._chance.sample(self.engines, 2)
            self._chance.choice([self.refuse, self.rewrite, self.shrink])(other)
            await asyncio.gather(fault(victim), self.lose_a_replica())
            for engine in (victim, other):
                self._mend(engine)
            await eventually(
                lambda: all(e.is_healthy for each in self._group for e in each.proxy.fleet)
            )
            await asyncio.sleep(2)

    async def lose_a_replica(self):
        if len(group := self._group) == 1:
            return
        await asyncio.sleep(self._chance.uniform(0, 1))
        victim = self._chance.choice([group.decider, self._chance.choice(group)])
        if (how := self._chance.choice([group.kill, group.stop, group.cut_off])) == group.cut_off:
            group.cut_off(victim)
            await asyncio.sleep(self._chance.uniform(0.5, 4))
            await group.heal(victim)
        else:
            self.retries += (await victim.metrics())("baton_retries_total")
            await how(victim)
            await group.add()

    async def kill(self, engine):
        engine.kill()
        await asyncio.sleep(1)
        await engine.start()

    async def freeze(self, engine):
        engine.front.clear()
        await self.hang(engine)

    async def hang(self, engine):
        engine.core.clear()
        await asyncio.sleep(self._chance.uniform(0.5, 4))

    async def shut_down(self, engine):
        engine.behave, engine.token_status = vllm_error(500, "it is shutting down"), 500
        await asyncio.sleep(1)

    async def vanish(self, engine):
        async def behave(seen, reply):
            self._mend(engine)
            vanish(reply)
            await reply.until_caller_leaves()

        engine.behave = behave
        await asyncio.sleep(4)

    def refuse(self, engine):
        engine.behave = refuses(self._chance.choice([307, 403, 404, 429, 503]))

    def rewrite(self, engine):
        behind_a_front(engine, b"\r\n", self._chance.random() < 0.5, self._chance.choice([50, 999]))

    def shrink(self, engine):
        engine.context = 8
        engine.behave = vllm_error(400, "This model's maximum context length is 8 tokens.")

    def _mend(self, engine):
        engine.front.set()
        engine.core.set()
        engine.token_status, engine.context = 200, 1 << 20
        writes(engine, pause_secs=0.005)


class Clients:
    def __init__(self, group, session, chance):
        self._group, self._session, self._chance = group, session, chance
        self.done, self.should_stop = Counter(), False

    async def run(self):
        acts = [self.stream, self.ask, self.leave, self.upload, self.send_junk]
        while not self.should_stop:
            (act,) = self._chance.choices(acts, [20, 6, 4, 1, 1])
            replica = self._chance.choice(self._group)
            try:
                await act(replica)
            except (aiohttp.ClientError, OSError, AssertionError):
                if replica in self._group:  # or it has taken this request with it
                    raise
            else:
                self.done[act.__name__] += 1

    async def stream(self, replica, **fields):
        count, temperature = self._chance.randint(1, 60), self._chance.randrange(2)
        body = {"prompt": "Hello", "stream": True, "max_tokens": count, "temperature": temperature}
        body["stream_options"] = {"include_usage": True}
        text = await self._post(replica, json={**body, **fields, **mark(replica)})
        assert "error" not in text, text[-300:]
        assert 'token_ids": [' not in text
        events = events_of(text)
        assert (text_of(events), events[-2]["usage"]["completion_tokens"]) == (story(count), count)

    async def ask(self, replica):
        answer = json.loads(await self._post(replica, json={"prompt": "Hello", **mark(replica)}))
        assert answer["choices"][0]["finish_reason"] == "stop"
        assert answer["kv_transfer_params"] is None

    async def upload(self, replica):
        await self.stream(replica, prompt="a" * 700_000)

    async def leave(self, replica):
        _, writer = await replica.ask_raw(stream=True, max_tokens=500, **mark(replica))
        await asyncio.sleep(self._chance.uniform(0, 0.1))
        writer.transport.abort()

    async def send_junk(self, replica):
        await self._post(replica, 400, data=json.dumps(dict.fromkeys(map(str, range(5000)), 0)))
        await self._post(
            replica, 415, data=gzip.compress(b"{}"), headers={"content-encoding": "gzip"}
        )

    async def _post(self, replica, status=200, **given):
        async with self._session.post(f"{replica.http.base_url}{PATH}", **given) as answer:
            text = await answer.text()
        assert answer.status == status, text
        return text


@pytest.mark.parametrize("seed", os.environ.get("CHAOS_SEEDS", "1 2").split())
@pytest.mark.parametrize("replicas", [1, 3])
async def test_chaos(linked, monkeypatch, caplog, seed, replicas):
    for name in ("_IDLE_SECS", "_PROBE_SECS"):
        monkeypatch.setattr(sockets, name, 1)
    monkeypatch.setattr(connection_pool, "_VANISHED_SECS", 2)
    pools = {
        role: [Reporting(slots=6, weights="w") for _ in range(3)] for role in ("prefill", "decode")
    }
    limits = {"max_payload_size": 1 << 20, "body_memory_size": 0}
    limits["teams"] = (TeamSettings("default", max_running=1000),)
    group = await linked(replicas, stall_secs=2, health_check_interval_secs=0.5, **pools, **limits)
    trouble = Trouble(group, random.Random(seed))
    async with aiohttp.ClientSession() as session:
        clients = Clients(group, session, random.Random(f"clients {seed}"))
        asking = asyncio.gather(*(clients.run() for _ in range(NUM_CLIENTS)))
        making = asyncio.create_task(trouble.run())
        making.add_done_callback(lambda _: setattr(clients, "should_stop", True))
        try:
            await asking
        finally:
            making.cancel()
            with contextlib.suppress(asyncio.CancelledError):
                await making
    await group.settled()
    for engine in pools["prefill"]:
        expire_leases_of_the_lost(engine, group)
    await eventually(lambda: not any(engine.live_leases for engine in pools["prefill"]))
    for replica in group:
        metrics = await replica.metrics()
        for name in ("queued_requests", "body_bytes", "waiting_uploads", "engine_load"):
            assert metrics(f"baton_{name}") == 0
        assert not replica.proxy.drain.requests
        trouble.retries += metrics("baton_retries_total")
    assert min(clients.done.values()) > 5
    assert trouble.retries > 20
    assert "Traceback" not in caplog.text
