"""An engine that says or shows that it cannot serve holds no request up."""

import asyncio

import pytest

from baton_proxy.fleet import health
from tests.support.answers import events_of, text_of
from tests.support.simulated.reporting import Reporting
from tests.support.simulated.writer import story, writes
from tests.support.stand_in import StandIn
from tests.support.waiting import eventually

pytestmark = pytest.mark.virtual_time

PATIENT = {"stall_secs": 600, "decode_policy": "round_robin"}  # so no hang is ever found


@pytest.fixture(autouse=True)
def quickly(monkeypatch):
    monkeypatch.setattr(health, "_STRANDED_SECS", 0.5)


def awake(is_awake):
    return [f'engine_sleep_state{{engine="0",sleep_state="awake"}} {int(is_awake)}']


def writers(count, kind=Reporting):
    engines = [kind() for _ in range(count)]
    for engine in engines:
        engine.more_metrics = awake(True)
        writes(engine, pause_secs=0.02)
    return engines


def terminate(engine):
    engine.stop_as_vllm_does()


def sleep(engine):
    engine.core.clear()
    engine.more_metrics = awake(False)


def pause(engine):
    engine.core.clear()
    engine.is_sleeping = True


async def streaming(cluster, engines):
    before = {engine: engine.written for engine in engines}

    def is_streaming(engine):
        return engine.written > before[engine] + 3 and cluster.writing(engine)

    return await eventually(lambda: next(filter(is_streaming, engines), None))


@pytest.mark.parametrize(
    ("stop", "kind"),
    [(terminate, StandIn), (terminate, Reporting), (sleep, Reporting), (pause, Reporting)],
)
async def test_a_stream_outlives_engine_after_engine_that_is_stopped(serve, stop, kind):
    engines = writers(4, kind)
    for engine in engines:
        engine.is_sleeping = False if stop is pause else None
    cluster = await serve(0, engines, health_check_interval_secs=0.2, **PATIENT)
    asking = asyncio.create_task(cluster.ask(stream=True, max_tokens=60))
    for _ in range(3):
        stop(await streaming(cluster, engines))
    assert text_of(events_of((await asking).text)) == story(60)
    assert (await cluster.ask(stream=True, max_tokens=60)).status_code == 200  # no quarantine


@pytest.mark.parametrize("pool", ["prefills", "decodes"])
@pytest.mark.parametrize("stop", [terminate, sleep])
async def test_an_engines_first_request_is_not_given_the_time_to_compile(serve, pool, stop):
    engines = writers(2)
    cluster = await serve(**{pool[:-1]: engines}, health_check_interval_secs=0.2, **PATIENT)
    for engine in engines:
        engine.core.clear()
    asking = asyncio.create_task(cluster.ask())
    await eventually(lambda: any(engine.seen for engine in engines))
    stopped, other = sorted(engines, key=lambda engine: not engine.seen)
    stop(stopped)
    other.core.set()
    assert (await asking).status_code == 200


async def with_a_sleeper(serve, from_the_start, interval_secs):
    sleeper, _ = engines = writers(2)
    if from_the_start:
        sleep(sleeper)
    cluster = await serve(0, engines, health_check_interval_secs=interval_secs, **PATIENT)
    sleep(sleeper)
    return cluster, sleeper


@pytest.mark.parametrize("from_the_start", [True, False])
async def test_a_sleeping_engine_gets_no_leg_until_it_wakes(serve, from_the_start):
    cluster, sleeper = await with_a_sleeper(serve, from_the_start, interval_secs=600)
    await eventually(lambda: cluster.known(sleeper).problem == "it is asleep or paused")
    assert {(await cluster.ask()).status_code for _ in range(4)} == {200}
    assert not sleeper.seen
    sleeper.more_metrics = awake(True)
    sleeper.core.set()
    await eventually(lambda: cluster.known(sleeper).is_healthy)


@pytest.mark.parametrize("from_the_start", [True, False])
async def test_an_engine_that_generates_is_believed_over_its_metrics(serve, from_the_start):
    """They go on saying that it sleeps when it is resumed instead of woken."""
    cluster, sleeper = await with_a_sleeper(serve, from_the_start, interval_secs=0.05)
    await eventually(lambda: not cluster.known(sleeper).is_healthy)
    sleeper.core.set()
    await eventually(lambda: cluster.known(sleeper).is_healthy)
    probes = sleeper.probes_for_tokens
    await asyncio.sleep(0.5)
    assert cluster.known(sleeper).is_healthy
    assert sleeper.probes_for_tokens == probes


async def test_only_silent_legs_make_the_proxy_ask_about_a_pause(serve):
    """vLLM never exits if it is asked while its core does, which is when it has no legs."""
    idle, sleeper = engines = writers(2)
    idle.is_sleeping, sleeper.is_sleeping = False, True
    sleep(sleeper)
    cluster = await serve(0, engines, health_check_interval_secs=0.05, **PATIENT)
    assert (await cluster.ask(stream=True, max_tokens=40)).status_code == 200
    await asyncio.sleep(1)
    assert [engine.questions_on_sleep for engine in engines] == [0, 0]


@pytest.mark.parametrize("is_alone", [True, False])
async def test_an_engine_that_stops_listening_may_finish_what_it_has(serve, is_alone):
    """With tokens to show for it, or when no other engine could do better."""
    engines = writers(1 if is_alone else 2)
    cluster = await serve(0, engines, health_check_interval_secs=0.05, **PATIENT)
    asking = asyncio.create_task(cluster.ask(stream=True, max_tokens=90, stop=["never"]))
    (engine := await streaming(cluster, engines)).stop_as_vllm_does()
    await asyncio.sleep(1.5 * is_alone)
    engine.core.set()
    assert text_of(events_of((await asking).text)) == story(90)
    assert (await cluster.metrics())("baton_retries_total") == 0
