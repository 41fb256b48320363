"""Teams' keys, limits and priorities, through the proxy."""

import asyncio
import random

import pytest

from baton_proxy.settings import TeamSettings
from baton_proxy.teams.team import Answers, Team
from tests.support.simulated.reporting import Reporting
from tests.support.waiting import eventually


def team(name, **settings):
    return TeamSettings(name, api_key=(f"sk-{name}",), **settings)


def key(name, **more):
    return {"authorization": f"Bearer sk-{name}", **more}


async def test_a_key_names_its_team_and_no_key_is_shown(serve, caplog):
    caplog.set_level("DEBUG", "baton.access")
    cluster = await serve(teams=(team("chat"), team("rag")), api_key=("sk-plain",))
    for headers, name in (
        (key("chat"), "chat"),
        ({"x-api-key": "sk-rag"}, "rag"),
        (key("plain"), "default"),
        (key("other"), None),
        ({}, None),
    ):
        response = await cluster.ask(headers=headers)
        assert response.status_code == (200 if name else 401)
        assert (await cluster.record(response)).team == name
    pages = [(await cluster.admin(path)).text for path in ("/status", "/metrics", "/workers")]
    assert '"team":"rag"' in caplog.text
    assert "sk-" not in "".join([*pages, caplog.text, repr(cluster.proxy.settings)])


async def test_the_file_can_exempt_one_team_from_load_shedding(serve, tmp_path, monkeypatch):
    (file := tmp_path / "baton.yaml").write_text(
        "teams:\n  batch: {api-key: sk-batch, no-load-shedding: true}\n  chat: {api-key: sk-chat}\n"
    )
    cluster, is_shed = await serve(config=file), {}
    submit = cluster.proxy.scheduler.submit

    def note(job, *more):
        is_shed[job.party.team] = job.party.is_shed
        submit(job, *more)

    monkeypatch.setattr(cluster.proxy.scheduler, "submit", note)
    for name in ("batch", "chat"):
        await cluster.ask(headers=key(name))
    assert is_shed == {"batch": False, "chat": True}


async def test_a_team_over_its_running_limit_is_told_so_and_others_are_served(serve):
    engine = Reporting()
    cluster = await serve(0, [engine], teams=(team("batch", max_running=2), team("chat")))
    engine.gate.clear()
    held = [asyncio.create_task(cluster.ask(headers=key(n))) for n in ("batch", "batch", "chat")]
    await eventually(lambda: engine.running == 3)
    refused = await cluster.ask(headers=key("batch"), stream=True)
    assert (refused.status_code, refused.json()["error"]["param"]) == (429, "max-running")
    assert "Team batch is over its limit max-running, which is 2" in refused.text
    assert refused.headers["retry-after"] == "1"
    assert "x-ratelimit-limit-requests" not in refused.headers  # which means requests a minute
    assert (await cluster.record(refused)).refusal == "max_running"
    metrics = await cluster.metrics()
    assert metrics("baton_queue_refusals_total", reason="max_running") == 1
    assert metrics("baton_team_refusals_total", team="batch", reason="max_running") == 1
    assert metrics("baton_streams_total") == 0  # the fleet has missed no target
    held.pop(0).cancel()  # a client that leaves gives its place back
    await eventually(lambda: len(cluster.proxy.teams["batch"].running) == 1)
    engine.gate.set()
    assert (await cluster.ask(headers=key("batch"))).status_code == 200
    assert [(await each).status_code for each in held] == [200, 200]


async def test_tokens_are_charged_as_the_engine_counts_them(serve):
    cluster = await serve(teams=(team("rag", tokens_per_minute=300),))
    served = await cluster.ask(headers=key("rag"))  # which the stand-in calls 500 tokens
    assert served.headers["x-ratelimit-limit-tokens"] == "300"
    refused = await cluster.ask(headers=key("rag"))
    assert (refused.status_code, refused.json()["error"]["param"]) == (429, "tokens-per-minute")
    assert refused.headers["x-ratelimit-remaining-tokens"] == "0"
    assert 30 < int(refused.headers["retry-after"]) <= 44
    assert (await cluster.ask("/tokenize", headers=key("rag"))).status_code == 200


async def test_a_token_limit_that_no_engine_would_take_is_left_to_the_engine(serve):
    cluster = await serve(teams=(team("a", tokens_per_minute=10**6),))
    response = await cluster.ask(headers=key("a"), max_tokens=10**400, priority=10**400)
    assert (response.status_code, (await cluster.record(response)).priority) == (200, 2**63 - 1)


def test_retry_after_is_true_and_the_rate_holds():
    chance, now, used = random.Random(0), 0.0, 0
    books = Team(team("a", tokens_per_minute=6000), now)

    def wait_for(prompt, when):
        charge = books.estimate(prompt, Answers(1, 0, 0), when)
        if obstacle := books.obstacle(charge, when):
            return obstacle[1]
        books.open(charge, when)
        books.settle(charge, prompt, 0, when)
        return 0

    for _ in range(500):
        prompt = chance.choice([10, 700, 3000, 9000])  # the last is over the whole limit
        if secs := wait_for(prompt, now):
            assert secs == 1 or wait_for(prompt, now + secs - 1.01)
            now += secs + 1e-6
            assert not wait_for(prompt, now)
        used += prompt
    allowed = now / 60 * 6000 + 9000
    assert 0.9 * allowed < used <= allowed


@pytest.mark.parametrize(
    ("of_team", "in_body", "in_header", "wanted"),
    [
        (10, None, None, 10),
        (10, -100, None, 10),
        (10, "-100", "-5", 10),
        (10, -100, "20", 20),
        (10, 15, "soon", 15),
        (-3, None, None, -3),
        (-3, 0, None, 0),
    ],
)
async def test_engines_are_told_a_priority_that_is_never_above_the_teams(
    serve, of_team, in_body, in_header, wanted
):
    cluster = await serve(teams=(team("a", priority=of_team),))
    headers = key("a", **{"x-vllm-priority": in_header} if in_header else {})
    response = await cluster.ask(
        headers=headers, **{} if in_body is None else {"priority": in_body}
    )
    for seen in (*cluster.prefill.seen, *cluster.decode.seen):
        told = seen.headers.get("x-vllm-priority", "")
        assert seen.body["priority"] == wanted
        assert told in ("", "soon") or int(told) == wanted
    assert (await cluster.record(response)).priority == wanted


async def test_without_teams_a_priority_passes_as_it_is(serve):
    cluster = await serve()
    await cluster.ask(priority=-7)
    await cluster.ask()
    assert [seen.body.get("priority") for seen in cluster.decode.seen] == [-7, None]


@pytest.mark.virtual_time
async def test_chat_passes_a_batch_and_is_then_kept_room(serve):
    engine = Reporting(slots=4, weights="w")
    cluster = await serve(0, [engine], teams=(team("batch", priority=10), team("chat")))
    may_end = {}

    async def hold(seen, reply):
        await may_end.setdefault(seen.body["prompt"], asyncio.Event()).wait()
        await engine.answer(seen, reply)

    def ask(name, prompt, **fields):
        return asyncio.create_task(cluster.ask(headers=key(name), prompt=prompt, **fields))

    engine.behave, queue = hold, cluster.proxy.scheduler.waiting
    batch = [ask("batch", f"b{n}", priority=-100) for n in range(12)]
    await eventually(lambda: (len(may_end), len(queue)) == (4, 8))  # it has every slot
    chat = ask("chat", "c0")
    await eventually(lambda: len(queue) == 9)
    next(iter(may_end.values())).set()
    (await eventually(lambda: may_end.get("c0"))).set()
    await chat
    await asyncio.sleep(0.3)
    assert (len(may_end), len(queue)) == (5, 8)  # chat's slot stays free
    chat = ask("chat", "c1")
    await eventually(lambda: "c1" in may_end)
    engine.behave = engine.answer
    for each in may_end.values():
        each.set()
    assert {each.status_code for each in await asyncio.gather(chat, *batch)} == {200}
