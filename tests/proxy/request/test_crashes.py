"""A request that crashes engines takes no other request with it."""

import asyncio

import pytest

from baton_proxy.fleet.engine import Role
from baton_proxy.settings import TeamSettings
from tests.support.answers import events_of, text_of
from tests.support.simulated.writer import story, writes
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

TOKENS = 150


def mortal(count):
    """The prompt "poison" kills one at once, and "slow poison" after some tokens."""

    def make():
        writes(engine := StandIn(), pause_secs=0.02)
        write = engine.behave

        async def behave(seen, reply):
            if (dose := seen.body.get("user")) == "slow poison":
                asyncio.get_running_loop().call_later(0.4, engine.kill)
            if dose == "poison":
                await asyncio.sleep(0.2)  # so that others have come by then
                engine.kill()
            else:
                await write(seen, reply)

        engine.behave = behave
        return engine

    return [make() for _ in range(count)]


def ask(cluster, number=0, **fields):
    fields = {"prompt": f"Hello {number}", "stream": True, "max_tokens": TOKENS, **fields}
    return asyncio.create_task(cluster.ask(**fields))


async def gathered(serve, engines, streams):
    """All streams are on the first engine, and whatever is asked before `join`."""
    cluster = await serve(0, engines[:1])
    asking = [ask(cluster, number) for number in range(streams)]
    await eventually(lambda: cluster.writing(engines[0]) == streams)
    for other in engines[1:]:
        await cluster.start(other)

    async def join():
        for other in engines[1:]:
            cluster.proxy.membership.add(Role.DECODE, other.url)
        await eventually(lambda: all(engine.is_healthy for engine in cluster.proxy.fleet))

    return cluster, asking, join


async def assert_whole(asking):
    for response in await asyncio.gather(*asking):
        assert text_of(events_of(response.text)) == story(TOKENS)


def dead(cluster):
    return sum(not engine.is_healthy for engine in cluster.proxy.fleet)


@pytest.mark.parametrize(("dose", "deaths"), [("poison", 2), ("slow poison", 3)])
async def test_the_streams_beside_a_killer_go_on_and_only_it_is_refused(serve, dose, deaths):
    cluster, asking, join = await gathered(serve, engines := mortal(6), 12)
    killer = ask(cluster, "killer", user=dose)
    await eventually(lambda: len(engines[0].seen) == 13)
    await join()
    assert "engines failed" in (await killer).text
    await assert_whole(asking)
    assert dead(cluster) == deaths
    again = [ask(cluster, name, max_tokens=1) for name in ("killer", *range(12))]
    assert [each.status_code for each in await asyncio.gather(*again)] == [422, *[200] * 12]


async def test_two_deaths_of_their_own_convict_none_of_the_streams_that_met_both(serve):
    _, asking, join = await gathered(serve, engines := mortal(3), 8)
    await join()
    engines[0].kill()
    await eventually(lambda: len(engines[1].seen) + len(engines[2].seen) == 8)
    assert len(engines[1].seen) == 4
    engines[1].kill()
    await assert_whole(asking)


async def test_prompts_that_must_share_the_last_prefill_engine_take_turns_on_it(serve):
    prefills = mortal(2)
    cluster = await serve(prefills[:1], mortal(1))
    prefills[0].core.clear()
    killer, *asking = [ask(cluster, n, user="someone" if n else "poison") for n in range(4)]
    await eventually(lambda: len(prefills[0].seen) == 4)
    joined = cluster.proxy.membership.add(Role.PREFILL, (await cluster.start(prefills[1])).url)
    await eventually(lambda: joined.is_healthy)
    answer = prefills[1].answer

    async def slowly(seen, reply):
        await asyncio.sleep(0.3)
        await answer(seen, reply)

    prefills[1].answer = slowly
    prefills[0].kill()
    assert (await killer).status_code == 502
    await assert_whole(asking)
    assert cluster.known(cluster.decode).is_healthy


async def test_one_teams_request_does_not_quarantine_anothers(serve):
    teams = [TeamSettings(name, api_key=(f"sk-{name}",), cache="shared") for name in "ab"]
    cluster = await serve(0, mortal(3), teams=tuple(teams))
    statuses = [
        (await cluster.ask(headers={"x-api-key": f"sk-{name}"}, user=user)).status_code
        for name, user in (("a", "poison"), ("a", "someone"), ("b", "someone"))
    ]
    assert statuses == [502, 422, 200]
