"""Replicas that die, are cut off, are restarted, or differ."""

import asyncio
import time
from types import SimpleNamespace

import pytest

from baton_proxy.fleet.engine import Role
from tests.proxy.replicas.test_one_proxy import begin, change, held, key, statuses, team
from tests.proxy.request.test_crashes import ask, assert_whole, dead, mortal
from tests.proxy.scheduler.test_kv_events import Publishing, batch, stored
from tests.support.simulated.reporting import Reporting
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time


async def answerer(replica, **fields):
    return (await replica.ask(**fields)).json()["choices"][0]["text"]


@pytest.mark.parametrize("how", ["kill", "stop", "cut_off"])
async def test_the_next_decider_knows_what_runs_and_takes_over_the_queue(linked, how):
    teams = (team("a", max_running=5),)
    group = await linked(3, prefill=0, decode=[engine := held(slots=2)], teams=teams)
    first, second, third = group
    asking = []
    for replica in (second, third, third, second):
        asking.append(begin(replica, headers=key("a")))
        await eventually(lambda: engine.running + len(first.proxy.scheduler.waiting) == len(asking))
    began = time.monotonic()
    await (
        asyncio.sleep(0, group.cut_off(first)) if how == "cut_off" else getattr(group, how)(first)
    )
    await eventually(lambda: len(second.proxy.scheduler.waiting) == 2)
    assert time.monotonic() - began < (3 if how == "cut_off" else 1)
    asking += [begin(replica, headers=key("a")) for replica in (second, third)]
    await eventually(lambda: any(each.done() for each in asking))
    assert second.known(engine).load == engine.running == 2
    if how == "cut_off":
        await group.heal(first)
        await eventually(lambda: first.known(engine).load == 2)
        assert group.decider is second
    assert len(second.proxy.scheduler.waiting) == 3
    engine.gate.set()
    assert await statuses(asking) == [200] * 5 + [429]
    assert engine.most_waiting <= 0


async def test_a_dead_replicas_requests_are_counted_no_longer(linked):
    teams = (team("a", max_running=3),)
    group = await linked(2, prefill=0, decode=[engine := held(slots=2)], teams=teams)
    lost = [begin(group[1], headers=key("a")) for _ in range(3)]
    await eventually(lambda: group[0].proxy.scheduler.waiting and engine.running == 2)
    await group.kill(group[1])
    await asyncio.gather(*lost, return_exceptions=True)
    await group.settled()
    engine.gate.set()
    assert (await group[0].ask(headers=key("a"))).status_code == 200


async def test_a_replica_that_drains_hands_over_and_is_still_counted(linked):
    group = await linked(2, prefill=0, decode=[engine := held()], drain_secs=30)
    old, new = group
    running = begin(old)
    await eventually(lambda: engine.running)
    stopping = asyncio.create_task(old.stop())
    await eventually(lambda: new.proxy.peers.decider is None)
    rows = (await new.status())["replicas"]
    assert [(row["decides"], row["is_draining"], row["requests"]) for row in rows] == [
        (False, True, 1),
        (True, False, 0),
    ]
    engine.gate.set()
    await asyncio.gather(running, stopping)


async def test_a_replica_that_is_cut_off_decides_alone_says_so_and_catches_up(linked, caplog):
    group = await linked(2, prefill=0, decode=[going := Reporting(), staying := Reporting()])
    group.cut_off(alone := group[1])
    assert (await alone.ask()).status_code == 200
    await eventually(lambda: "reaches no peer" in caplog.text)
    assert "decides by itself" in (await alone.status())["warnings"][-1]
    began = time.monotonic()
    assert (await alone.ask()).status_code == 200
    assert time.monotonic() - began < 0.1
    assert "have not heard of this" in (await change(alone, "DELETE", going))["message"]
    assert group[0].proxy.fleet.get(going.url)
    await group.heal(alone)
    assert {await answerer(group[0], prompt=f"{n}") for n in range(4)} == {staying.url}
    await asyncio.sleep(0.5)
    assert not (await alone.status())["warnings"]


async def test_the_later_of_two_orders_holds_after_a_partition(linked):
    group = await linked(2, prefill=0, decode=[engine := Reporting(), Reporting()])
    await change(group[0], "DELETE", engine)
    group.cut_off(group[1])
    await change(group[1], "POST", engine, worker_type="auto")
    await group.heal(group[1])
    await eventually(lambda: all(each.proxy.fleet.get(engine.url) for each in group))


async def restart_all(group, **settings):
    for old in list(group):
        await group.stop(old)
        await group.add(**settings)


async def test_a_rolling_restart_forgets_no_drain_no_debt_and_no_conversation(linked):
    engines = [Reporting() for _ in range(5)]
    engines[0].usage = usage = {"prompt_tokens": 50_000, "completion_tokens": 1}
    teams = (team("a"), team("debtor", tokens_per_minute=1000))
    group = await linked(2, prefill=0, decode=engines, teams=teams)
    added = await group[0].start(Reporting())
    await change(group[0], "DELETE", engines[4])
    await change(group[1], "POST", added, worker_type="decode")
    for engine in (*engines, added):
        engine.usage = usage
    await group[1].ask(headers=key("debtor"))
    for engine in (*engines, added):
        engine.usage = None

    def turn(number, length):
        messages = [{"role": "user", "content": f"{number} " * 2000}]
        messages += [{"role": role, "content": "more"} for role in ("assistant", "user") * length]
        chat = {"path": "/v1/chat/completions", "messages": messages}
        plain = {"prompt": f"{number} " * 200 + "more " * length}
        fields = {"session_id": f"session {number}", **(plain if number % 4 < 2 else chat)}
        return answerer(group[number % 2], headers=key("a"), **fields)

    before = [await turn(number, 0) for number in range(12)]
    sessions = [*group[0].proxy.scheduler.world.caches._homes]
    await restart_all(group)
    homes = group[1].proxy.scheduler.world.caches._homes
    assert [homes[each].url for each in sessions] == before and len(set(before)) == 5
    assert [await turn(number, 1) for number in reversed(range(12))][::-1] == before
    for replica in group:
        assert set(await replica.workers()) == {each.url for each in (*engines[:4], added)}
        assert (await replica.ask(headers=key("debtor"))).status_code == 429


async def test_kv_events_from_after_a_restart_do_not_hide_what_was_recalled(linked):
    group = await linked(1, prefill=(engines := [Publishing() for _ in range(4)]))
    texts = [letter * 4000 for letter in "abcd"]
    for text in texts:
        await group[0].ask(prompt=text)
    before = [{seen.body["prompt"][0] for seen in each.seen} for each in engines]
    new = await group.add(kv_event_source=[f"{each.url}={each.endpoint}" for each in engines])
    await group.stop(group[0])
    for engine in engines:
        await eventually(lambda e=engine: e.socket.poll(0))
        engine.publish(batch(stored(0, 2, list(b"z" * 9))))
    await eventually(lambda: len(new.proxy.scheduler.world.caches.blocks.followed) == 4)
    for text in reversed(texts):
        await new.ask(prompt=text + "more")
    assert [{seen.body["prompt"][0] for seen in each.seen} for each in engines] == before


async def test_a_peer_tells_what_kv_events_match_and_not_the_tokens(linked):
    group = await linked(1, prefill=(engines := [Publishing() for _ in range(3)]))
    asker = await group.add(kv_event_source=[f"{each.url}={each.endpoint}" for each in engines])
    holder, text = engines[2], "a" * 4001
    await eventually(lambda: holder.socket.poll(0))
    holder.publish(batch(stored(0, 1000, list(text.encode()))))
    await eventually(lambda: len(asker.proxy.scheduler.world.caches.blocks) == 1000)
    await asker.ask(prompt=text)
    assert [len(each.seen) for each in engines] == [0, 0, 1]
    (wire,) = group.wires.values()
    assert b'"Decided"' in wire.carried and b"97,97" not in wire.carried


async def test_a_request_goes_only_to_engines_that_its_own_replica_has(linked):
    engines = [Reporting() for _ in range(4)]
    group = await linked(1, prefill=0, decode=engines[:3])
    await group[0].start(engines[3])
    for some, expected in ((engines[2:], engines[2]), (engines[3:], engines[3])):
        replica = await group.add(like=SimpleNamespace(prefills=[], decodes=some))
        assert {await answerer(replica, prompt=f"{n}") for n in range(6)} == {expected.url}
    assert len({await answerer(group[0], prompt=f"own {n}") for n in range(6)}) == 3


async def test_a_placement_that_the_asker_knows_to_be_bad_is_not_followed(linked):
    group = await linked(2, prefill=[bad := Reporting(), good := Reporting()])
    asker = group[1]
    pair = asker.known(bad), asker.known(asker.decode)
    asker.proxy.scheduler.world.pairs.note_failures(*pair, "cut", 3)
    for number in range(6):
        await asker.ask(prompt=f"{number}")
    assert (len(bad.seen), len(good.seen)) == (0, 6)


async def test_a_fault_in_the_deciders_policy_breaks_no_link_and_fails_no_peers_request(linked):
    group = await linked(2)
    world, (peer,) = group[0].proxy.scheduler.world, group[1].proxy.peers.linked.values()
    world.rules = world.rules._replace(policies={Role.DECODE: SimpleNamespace(choose=None)})
    assert [(await each.ask()).status_code for each in group] == [503, 200]
    assert group[1].proxy.peers.decider is peer


async def test_in_a_rollout_each_replica_holds_a_team_to_its_own_limits(linked):
    group = await linked(1, prefill=0, decode=[engine := held()], teams=(team("a"),))
    new = await group.add(teams=(team("a", max_running=2), team("b", max_running=1)))
    asking = [begin(group[0], headers=key("a"))]
    await eventually(lambda: new.proxy.teams["a"].running)
    asking += [begin(new, headers=key(name)) for name in "aabb"]
    await eventually(lambda: sum(each.done() for each in asking) == 2)
    assert any("other teams" in each for each in (await group[0].status())["warnings"])
    engine.gate.set()
    assert await statuses(asking) == [200] * 3 + [429] * 2


@pytest.mark.parametrize("dose", ["poison", "slow poison"])
async def test_only_the_killer_is_blamed_and_every_replica_refuses_it(linked, dose):
    engines = mortal(6)
    group = await linked(4, prefill=0, decode=engines[:1])
    asking = [ask(replica, number) for number, replica in enumerate(group[1:])]
    await eventually(lambda: group[0].writing(engines[0]) == 3)
    killer = ask(group[0], "killer", user=dose)
    await eventually(lambda: len(engines[0].seen) == 4)
    for other in engines[1:3]:  # so few that the victims of a death have to share them
        group[0].proxy.membership.add(Role.DECODE, (await group[0].start(other)).url)
    await eventually(lambda: dead(group[0]) == 2)
    for other in engines[3:]:
        group[0].proxy.membership.add(Role.DECODE, (await group[0].start(other)).url)
    await killer
    await assert_whole(asking)
    await group.add()
    for number, replica in enumerate(group):
        assert (await ask(replica, "killer", user=dose)).status_code == 422
        assert (await ask(replica, number, max_tokens=1)).status_code == 200
