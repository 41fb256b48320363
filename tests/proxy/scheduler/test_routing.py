import random
from collections import Counter

import pytest

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet
from baton_proxy.routing.policy import Demand, make_policy

ANY = Demand(None, None)


def pool(*loads):
    engines = [Engine(f"engine-{n}:8000", Role.DECODE) for n in range(len(loads))]
    for engine, load in zip(engines, loads, strict=True):
        engine.load = load
        engine.mark_healthy({"a": {}, "b": {}})
    return engines


def shares(name, engines):
    random.seed(0)
    policy = make_policy(name)
    counts = Counter(policy.choose(engines, ANY) for _ in range(600))
    return [counts[engine] for engine in engines]


def test_each_policy_spreads_as_its_name_says():
    engines = pool(1, 9, 1)
    assert shares("least_load", engines) == [300, 0, 300]
    assert shares(" Round-Robin\n", engines) == [200, 200, 200]
    assert shares("random", engines) == pytest.approx([200, 200, 200], abs=40)
    assert shares("power_of_two", pool(1, 9, 2)) == pytest.approx([400, 0, 200], abs=40)
    assert shares("power_of_two", pool(5)) == [600]


def test_round_robin_spreads_each_of_two_alternating_models():
    engines, policy = pool(0, 0), make_policy("round_robin")
    chosen = [policy.choose(engines, Demand(model, None)) for model in "abab"]
    assert set(chosen[0::2]) == set(chosen[1::2]) == set(engines)


def test_only_a_lost_engines_sessions_move():
    engines, policy = pool(0, 0, 0, 0), make_policy("consistent_hash")
    sessions = [Demand(None, b"%d" % number) for number in range(200)]
    homes = [policy.choose(engines, session) for session in sessions]
    assert set(homes) == set(engines)
    for session, home in zip(sessions, homes, strict=True):
        assert home is engines[0] or policy.choose(engines[1:], session) is home


def test_an_unknown_policy_lists_the_known_ones():
    with pytest.raises(ValueError, match="consistent_hash, least_load, power_of_two"):
        make_policy("fastest")


def test_a_model_whose_engines_are_down_is_not_sent_to_others():
    first, second = pool(0, 0)
    second.mark_healthy({"c": {}})
    fleet = Fleet([first, second])
    second.mark_unhealthy("down")
    assert fleet.candidates(Role.DECODE, "c", ()) == []
    assert fleet.candidates(Role.DECODE, "unheard of", ()) == [first]


@pytest.mark.parametrize(
    ("typed", "url"),
    [
        ("http://engine:8000/\n", "http://engine:8000"),
        ("HTTP://Engine:8000/v1/", "http://engine:8000"),
        (" engine:8000", "http://engine:8000"),
        ("https://engine:443", "https://engine"),
        ("[::1]:8000", "http://[::1]:8000"),
    ],
)
def test_engine_urls_are_read_as_people_paste_them(typed, url):
    assert Engine(typed, Role.DECODE).url == url


@pytest.mark.parametrize(
    "typed", ["", "ftp://engine", "engine:port", "engine:99999", "engine/api", "a b", "u:hush@e"]
)
def test_a_bad_engine_url_is_refused_without_showing_a_password(typed):
    with pytest.raises(ValueError, match="URL") as caught:
        Engine(typed, Role.DECODE)
    assert "hush" not in str(caught.value)


@pytest.mark.virtual_time
@pytest.mark.parametrize(
    "header", ["X-Claude-Code-Session-Id", "X-Session-Affinity", "Session-Id", "session_id"]
)
async def test_the_session_headers_of_coding_agents_count_as_a_session_id(serve, header):
    cluster = await serve(0, 3, policy="consistent_hash")
    sessions = [b"%d" % number for number in range(12)]
    engines, policy = list(cluster.proxy.fleet), make_policy("consistent_hash")
    for session in sessions:
        response = await cluster.ask(headers={header: session})
        home = policy.choose(engines, Demand(None, session))
        assert response.json()["choices"][0]["text"] == home.url
