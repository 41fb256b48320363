"""The routes and shapes that clients know from one vLLM server."""

import pytest

from baton_proxy.formats.usage import CacheCounts, cache_counts, correct_usage
from tests.proxy.teams.test_limits import key, team
from tests.support.answers import MESSAGES, RESPONSES, events_of
from tests.support.stand_in import typed
from tests.support.waiting import eventually


@pytest.mark.parametrize("typed_as", ["/llm/a", "llm/a/"])
async def test_under_a_root_path_routes_work_with_and_without_it(serve, typed_as):
    cluster = await serve(0, 1, root_path=typed_as)

    async def describe(seen, reply):
        if seen.path == "/openapi.json":
            await reply.json({"paths": {"/v1/completions": {}, "/sleep": {}, "/metrics": {}}})
        return seen.path == "/openapi.json"

    cluster.decode.other_routes = describe
    for root, status in (("/llm/a", 200), ("", 200), ("/llm/ab", 404)):
        assert (await cluster.ask(f"{root}/v1/completions")).status_code == status
        assert (await cluster.http.get(f"{root}/v1/models")).status_code == status
    assert "'/llm/a/openapi.json'" in (await cluster.http.get("/llm/a/docs")).text
    found = (await cluster.http.get("/openapi.json")).json()
    assert found == {"paths": {"/v1/completions": {}}, "servers": [{"url": "/llm/a"}]}


async def test_there_are_no_docs_if_the_engines_have_none(serve):
    cluster = await serve(0, 1)
    for path in ("/docs", "/redoc", "/openapi.json"):
        assert (await cluster.http.get(path)).status_code == 404


@pytest.mark.parametrize("path", [MESSAGES, f"{MESSAGES}/count_tokens"])
async def test_the_proxys_own_errors_have_anthropics_shape_on_its_routes(serve, path):
    teams = (team("a", requests_per_minute=1), team("b", models=("other",)))
    cluster = await serve(0, 1, teams=teams, max_payload_size=1000)
    await cluster.ask(headers=key("a"))
    answers = {
        "request_too_large": await cluster.ask(path, key("a"), system="long " * 999),
        "NotFoundError": await cluster.ask(path, key("b"), model="model"),
    }
    if path == MESSAGES:
        answers["rate_limit_error"] = await cluster.ask(path, key("a"))
    for kind, answer in answers.items():
        assert answer.json()["type"] == "error"
        assert answer.json()["error"].keys() == {"type", "message"}
        assert answer.json()["error"]["type"] == kind


async def test_a_message_that_breaks_off_ends_in_anthropics_error(serve):
    cluster = await serve(0, 1, no_stream_resume=True)

    async def break_off(seen, reply):
        await reply.start_stream()
        await reply.chunk(typed("content_block_delta", index=0, delta={"text": "a"}))
        await eventually(lambda: cluster.writing(cluster.decode))
        reply.die()

    cluster.decode.behave = break_off
    last = events_of((await cluster.ask(MESSAGES, stream=True)).text)[-1]
    assert (last["type"], last["error"]["type"]) == ("error", "api_error")


def test_tokens_written_to_the_cache_are_the_prefill_engines():
    def usage(cached, written):
        details = {"cached_tokens": cached, "cache_write_tokens": written}
        return {"input_tokens": 500, "input_tokens_details": details}

    assert cache_counts(usage(128, 256)) == CacheCounts(128, 256)
    correct_usage(of_decode := usage(500, 0), CacheCounts(128, 256))
    assert of_decode == usage(128, 256)


@pytest.mark.parametrize("path", ["/v1/decisions", "/v1/systemone", "/cohere/v2/chat/render"])
async def test_newer_routes_reach_an_engine_with_no_field_that_it_forbids(serve, path):
    cluster = await serve(0, 1, teams=(team("a", priority=5),))
    assert (await cluster.ask(path, key("a"))).status_code == 200
    (seen,) = cluster.decode.seen
    assert (seen.path, "priority" in seen.body) == (path, path == "/v1/systemone")


@pytest.mark.parametrize(
    "tool",
    [
        {"type": "web_search"},
        {"type": "mcp", "server_label": "mine"},
        {"type": "function", "name": "container"},
    ],
)
async def test_a_tool_that_no_engine_runs_is_split(serve, tool):
    cluster = await serve()
    assert (await cluster.record(await cluster.ask(RESPONSES, tools=[tool]))).unsplit is None


async def test_only_the_engine_that_an_id_names_is_asked_and_its_silence_is_no_404(serve):
    cluster, asked, status = await serve(0, 3), [], [200]
    await cluster.ask(RESPONSES)
    (holder,) = (each for each in cluster.decodes if each.seen)
    path = f"{RESPONSES}/{holder.seen[0].body['request_id']}"
    for engine in cluster.decodes:

        async def look_up(seen, reply, engine=engine):
            if seen.path == path:
                asked.append(engine)
                await reply.json({}, status[0] if engine is holder else 404)
            return seen.path == path

        engine.other_routes = look_up
    assert (await cluster.http.get(path)).status_code == 200
    for _ in range(3):
        await cluster.ask(RESPONSES, previous_response_id=path.rpartition("/")[2])
    assert (set(asked), len(holder.seen)) == ({holder}, 4)
    for status[0], wanted in ((500, 503), (404, 404)):
        assert (await cluster.http.get(path)).status_code == wanted
