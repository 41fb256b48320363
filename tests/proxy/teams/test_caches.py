"""No team finds another's prompts or media in a cache."""

import json

import pytest

from baton_connector.wire.salts import salt_in
from baton_proxy.dialects.table import ROUTES
from baton_proxy.settings import TeamSettings
from tests.support.answers import CHAT, MESSAGES, RESPONSES
from tests.support.simulated.reporting import Reporting
from tests.support.stand_in import event, typed

TEAMS = tuple(
    TeamSettings(name, api_key=(f"sk-{name}",), cache=cache)
    for name, cache in (("a", ""), ("b", ""), ("c", "Ours"), ("d", "ours"))
)
CACHING = [path for path, route in ROUTES.items() if route.needs_core and route.takes_json]


async def sent(cluster, team, path="/v1/completions", **fields):
    """The body that the engine got."""
    answer = await cluster.ask(path, {"x-api-key": f"sk-{team}"}, **fields)
    assert answer.status_code == 200
    return cluster.decode.seen[-1].body


async def salt(*arguments, **fields):
    return (await sent(*arguments, **fields)).get("cache_salt")


async def test_each_team_has_its_own_salt_on_every_route_and_leg(serve):
    cluster = await serve(teams=TEAMS, api_key=("sk-default",))
    a, b, c, d, default = [await salt(cluster, name) for name in (*"abcd", "default")]
    assert (len({a, b, c, default} - {None}), d) == (4, c)
    assert [seen.body["cache_salt"] for seen in cluster.prefill.seen] == [a, b, c, d, default]
    assert {await salt(cluster, "a", path) for path in CACHING} == {a}


async def test_a_clients_own_salt_divides_its_teams_cache_and_opens_no_other(serve):
    cluster = await serve(teams=TEAMS)
    theirs = await salt(cluster, "a")
    own = [await salt(cluster, "b", cache_salt=each) for each in (None, theirs, "a", "x", "x")]
    assert (len({theirs, *own}), own[-1]) == (5, own[-2])
    assert await salt(cluster, "a", cache_salt="x") != own[-1]
    for bad in ("", 5, ["x"]):
        answer = await cluster.ask(headers={"x-api-key": "sk-a"}, cache_salt=bad)
        assert (answer.status_code, answer.json()["error"]["param"]) == (400, "cache_salt")


async def test_replicas_agree_on_a_salt_and_other_keys_give_another(serve):
    first = await serve(teams=TEAMS)
    second = await serve(like=first, teams=TEAMS[::-1])
    stranger = await serve(like=first, teams=TEAMS, admin_key="another")
    ours, theirs, other = [await salt(each, "c") for each in (first, second, stranger)]
    assert ours == theirs != other


async def test_without_teams_nothing_is_added(serve):
    cluster = await serve(api_key=("sk-a", "sk-b"))
    assert [await salt(cluster, "a"), await salt(cluster, "b", cache_salt="own")] == [None, "own"]


async def test_the_salt_stays_when_a_request_is_sent_again_as_it_came_and_no_error_shows_it(serve):
    cluster = await serve(teams=TEAMS)
    cluster.decode.behave = lambda seen, reply: reply.json({"error": seen.raw.decode()}, 400)
    answer = await cluster.ask(headers={"x-api-key": "sk-a"})
    first, again = (seen.body["cache_salt"] for seen in cluster.decode.seen)
    assert (answer.status_code, again, first in answer.text) == (400, first, False)


@pytest.mark.parametrize("stream", [True, False])
async def test_where_vllm_drops_the_salt_it_goes_in_the_id_and_the_client_never_sees_it(
    serve, stream
):
    (engine := Reporting(weights="w")).abilities = {"reads_salt_in_id": True}
    engine.version = "0.24.0+cpu"

    async def echo_the_id(seen, reply):
        message = {"id": f"chatcmpl-{seen.headers['x-request-id']}"}
        if not stream:
            return await reply.json(message)
        await reply.start_stream()
        await reply.chunk(typed("message_start", message=message))
        await reply.chunk(typed("message_delta", delta={"stop_reason": "end_turn"}))
        await reply.chunk(event({"type": "message_stop"}))
        return await reply.chunk(b"")

    engine.behave = echo_the_id
    cluster, forged = await serve(0, [engine], teams=TEAMS), f"mine-salt{'0' * 32}"
    headers = {"x-api-key": "sk-a", "x-request-id": forged}
    assert f'"chatcmpl-{forged}"' in (await cluster.ask(MESSAGES, headers, stream=stream)).text
    (seen,) = engine.seen
    assert salt_in(seen.headers["x-request-id"]) == seen.body["cache_salt"]


@pytest.mark.parametrize(
    ("version", "caches", "status"),
    [("0.24.0", True, 400), ("0.24.0", False, 200), ("0.30.0", True, 200)],
)
async def test_an_engine_that_could_not_keep_teams_apart_is_not_used(
    serve, version, caches, status
):
    (engine := Reporting(enable_prefix_caching=caches)).version = version
    cluster = await serve(0, [engine], teams=TEAMS)
    assert (await cluster.ask(MESSAGES, {"x-api-key": "sk-a"})).status_code == status
    assert len(engine.seen) == (status == 200)


@pytest.mark.parametrize(
    ("path", "field"), [(CHAT, "messages"), (RESPONSES, "input"), ("/tokenize", "messages")]
)
async def test_a_mediums_id_names_it_only_within_its_team(serve, path, field):
    cluster = await serve(teams=TEAMS)
    parts = [{"type": "image_url", "uuid": "cat"}, {"type": "text", "text": "hi", "uuid": "own"}]
    body = json.dumps({field: [{"role": "user", "content": parts}]}).replace("uuid", "uu\\u0069d")
    ids = []
    for team in "aab":
        await cluster.http.post(path, content=body, headers={"x-api-key": f"sk-{team}"})
        image, text = cluster.decode.seen[-1].body[field][0]["content"]
        assert text == parts[1]
        ids.append(image["uuid"])
    assert "cat" != ids[0] == ids[1] != ids[2]


async def test_so_does_the_hash_of_a_medium_that_was_rendered_elsewhere(serve):
    cluster, features = await serve(teams=TEAMS), {"mm_hashes": {"image": ["cat"]}}
    a, b = [await sent(cluster, t, "/inference/v1/generate", features=features) for t in "ab"]
    assert features != a["features"] != b["features"]
