"""Tools, reasoning and stored responses, through the proxy and on one plain engine."""

import asyncio
import contextlib
import itertools
import json
from concurrent.futures import ThreadPoolExecutor
from types import SimpleNamespace

import agents
import anthropic
import openai
import pytest
import transformers

from tests.support.answers import (
    CHAT,
    COMPLETIONS,
    MESSAGES,
    RESPONSES,
    SPLIT_ROUTES,
    assert_alike,
    events_of,
    observe,
    request_for,
    text_of,
)
from tests.support.cluster import TOOL_FLAGS, assert_same, complete
from tests.support.engines import BATON, NEVER_REFUSE, Server, baton_engine, plain_engine, prose
from tests.support.real.cable import Cable
from tests.support.real.models import CONTEXT, save_adapter, save_agent_model
from tests.support.real.pools import IN_CHUNKS, ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.timeout(1800)]

SAMPLED = {"temperature": 1, "top_p": 1e-6}  # to the proxy, though only one token can be drawn
NO_THINKING = {"chat_template_kwargs": {"enable_thinking": False}}
ROUTE = "Paris, then Lyon, Turin and Florence, and at last on to Rome by the old road"
SCHEMA = {
    "type": "object",
    "properties": {"route": {"enum": [ROUTE]}, "by": {"enum": ["train", "car"]}},
    "required": ["route", "by"],
    "additionalProperties": False,
}
REASONING = ('"reasoning":"', "reasoning_text.delta", "thinking_delta")
CALLS = ('"arguments":"', "input_json_delta")
TEAMS = "teams: {a: {api-key: sk-a}, b: {api-key: sk-b}}"
_seeds = itertools.count()


@pytest.fixture(scope="module")
def fleet(tmp_path_factory):
    folder = tmp_path_factory.mktemp("agents")
    model = save_agent_model(folder / "model")
    flags = (*IN_CHUNKS, *TOOL_FLAGS, "--reasoning-parser", "qwen3", "--enable-lora")
    with contextlib.ExitStack() as stack, pytest.MonkeyPatch.context() as patch:
        patch.setenv("VLLM_ENABLE_RESPONSES_API_STORE", "1")
        servers = [baton_engine(folder / f"{n}.log", "both", *flags, model=model) for n in "ab"]
        servers.append(plain_engine(folder / "plain.log", model, CONTEXT, flags))
        a, b, plain = ready(*(stack.enter_context(contextlib.closing(each)) for each in servers))
        yield SimpleNamespace(a=a, b=b, plain=plain, model=model, folder=folder)
        for engine in (a, b):
            log = engine.log.read_text()  # the requests that it refuses leave theirs
            assert log.count("in _admit\n") == log.count("in _check\n"), "a traceback names Baton"


@contextlib.contextmanager
def fronting(fleet, *flags, **pools):
    named = [f"--{pool}={each.url}" for pool, some in pools.items() for each in some]
    command = [*BATON, "serve", *named, *NEVER_REFUSE, "--admin-key=admin", *flags]
    log = fleet.folder / f"proxy-{next(_seeds)}.log"
    with contextlib.closing(Server(command, log, "/readiness", fleet.model)) as proxy:
        proxy.http.headers["authorization"] = "Bearer admin"
        yield proxy.wait_until_ready()
    assert "Traceback" not in log.read_text()


@pytest.fixture(scope="module")
def split(fleet):
    with fronting(fleet, "--min-prefill-tokens=0", prefill=[fleet.a], decode=[fleet.b]) as proxy:
        yield proxy


@pytest.fixture(scope="module")
def ask_broken(fleet):
    """The decode engine is listed twice, so that it takes over from itself."""
    flags = ("--min-prefill-tokens=0", "--decode-policy=round_robin")
    with (
        contextlib.closing(Cable(fleet.b)) as cable,
        fronting(fleet, *flags, prefill=[fleet.a], decode=[cable, fleet.b]) as proxy,
    ):

        def ask(path, body, events, how="continued"):
            until(lambda: proxy.metrics()("baton_engine_healthy") == 3, limit_secs=120)
            before = proxy.metrics()("baton_stream_resumes_total", how=how)
            fleet.b.sabotage("compute_steadily")
            cable.events_left = events
            for _ in range(4):  # until it is the cable's turn
                response = proxy.http.post(path, json=body)
                if cable.events_left is None:
                    break
            assert proxy.metrics()("baton_stream_resumes_total", how=how) == before + 1
            assert ":baton" not in response.text
            return response

        yield ask
        fleet.b.sabotage("behave")


def with_tool(path, is_forced=True):
    function = {"name": "travel", "description": "Go."}
    tool, choice = {
        CHAT: ({"type": "function", "function": {**function, "parameters": SCHEMA}}, "required"),
        RESPONSES: ({"type": "function", **function, "parameters": SCHEMA}, "required"),
        MESSAGES: ({**function, "input_schema": SCHEMA}, {"type": "tool", "name": "travel"}),
    }[path]
    if is_forced and path == CHAT:
        choice = {"type": "function", "function": {"name": "travel"}}
    elif is_forced and path == RESPONSES:
        choice = {"type": "function", "name": "travel"}
    return {"tools": [tool], **NO_THINKING, **({"tool_choice": choice} if is_forced else {})}


def streamed(fleet, path, limit=150, words=20, **fields):
    text = prose(f"agent {next(_seeds)}", words)
    return request_for(path, fleet.model, text, limit, stream=True, **SAMPLED, **fields)


def assert_as_plain(fleet, path, body, response):
    theirs = fleet.plain.http.post(path, json=body)
    assert_alike(observe(response), observe(theirs))
    return theirs.text


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
@pytest.mark.parametrize("kind", ["reasoning", "text beside tools", "a tool call"])
def test_a_sampled_stream_outlives_its_engine(fleet, ask_broken, path, kind):
    fields = {} if kind == "reasoning" else with_tool(path, kind == "a tool call")
    body = streamed(fleet, path, 150 if kind == "a tool call" else 24, **fields)
    text = assert_as_plain(fleet, path, body, ask_broken(path, body, 12))
    assert any(mark in text for mark in CALLS) == (kind == "a tool call")
    assert any(mark in text for mark in REASONING) == (kind == "reasoning")


@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_a_stop_string_that_straddles_the_break_still_stops(fleet, ask_broken, path):
    body = streamed(fleet, path, 24, **NO_THINKING if path != COMPLETIONS else {})
    asked = {**body, "cache_salt": "elsewhere"}
    text = text_of(events_of(fleet.plain.http.post(path, json=asked).text))
    body["stop_sequences" if path == MESSAGES else "stop"] = [text[40:85]]
    response = ask_broken(path, body, {RESPONSES: 7, COMPLETIONS: 10}.get(path, 4))
    assert_as_plain(fleet, path, body, response)
    assert text_of(events_of(response.text)) == text[:40]


def reasons_then_follows_a_grammar(fleet, tokens):
    end = transformers.AutoTokenizer.from_pretrained(fleet.model).convert_tokens_to_ids("</think>")
    # Each is likeliest once, and then is penalised for having been said.
    biases = {**{str(2000 + n): 100 for n in range(tokens)}, str(end): 72}
    schema = {"type": "json_schema", "json_schema": {"name": "trip", "schema": SCHEMA}}
    return {"logit_bias": biases, "repetition_penalty": 2, "response_format": schema}


@pytest.mark.parametrize("events", [3, 14])
def test_a_grammar_begins_where_the_reasoning_ended(fleet, ask_broken, events):
    body = streamed(fleet, CHAT, **reasons_then_follows_a_grammar(fleet, 5))
    response = ask_broken(CHAT, body, events)
    assert_as_plain(fleet, CHAT, body, response)
    assert json.loads(text_of(events_of(response.text)))["route"] == ROUTE
    assert observe(response)["content"]["choices"][0]["delta"]["reasoning"]


@pytest.mark.parametrize("events", [5, 13, 21])
def test_a_tool_call_that_is_really_sampled_is_whole_and_made_once(fleet, ask_broken, events):
    body = streamed(fleet, CHAT, **with_tool(CHAT)) | {"top_p": 1}
    response = ask_broken(CHAT, body, events)
    (call,) = observe(response)["content"]["choices"][0]["delta"]["tool_calls"]
    assert json.loads(call["function"]["arguments"])["route"] == ROUTE
    assert (call["function"]["name"], response.text.count('"travel"')) == ("travel", 1)


@pytest.mark.parametrize("path", [CHAT, RESPONSES, MESSAGES])
def test_a_drain_moves_a_tool_call_in_its_midst(fleet, path):
    body, engines = streamed(fleet, path, words=300, **with_tool(path)), (fleet.a, fleet.b)
    before = [each.metrics()("vllm:generation_tokens_total") for each in engines]

    def writer():
        now = zip(engines, before, strict=True)
        return [e for e, n in now if e.metrics()("vllm:generation_tokens_total") > n + 6]

    with fronting(fleet, decode=engines) as proxy, ThreadPoolExecutor() as pool:
        for engine in engines:
            engine.sabotage("compute_slowly")
        streaming = pool.submit(proxy.http.post, path, json=body)
        (old,) = until(writer, limit_secs=120)
        proxy.http.delete(f"/workers/{old.url}").raise_for_status()
        until(lambda: proxy.metrics()("baton_stream_moves_total") or streaming.done())
        for engine in engines:
            engine.sabotage("behave")
        assert_as_plain(fleet, path, body, response := streaming.result())
        assert proxy.metrics()("baton_stream_moves_total", outcome="moved") == 1
        if path == RESPONSES:  # it is stored where it has ended
            last = events_of(response.text)[-1]["response"]
            assert proxy.http.get(f"{path}/{last['id']}").json()["output"] == last["output"]


@pytest.mark.parametrize("earlier", [[10**9], [-1], ["5"], "text", [5] * CONTEXT, [5] * 9])
def test_earlier_output_that_cannot_be_is_refused_and_harms_no_engine(fleet, earlier):
    body = {"prompt": [5], "max_tokens": 9, "stream": True}
    body["kv_transfer_params"] = {"baton_output": earlier}
    assert "error" in fleet.a.http.post(COMPLETIONS, json=body).text
    assert complete(fleet.a, [5, 6]).text


@pytest.mark.parametrize("words", [20, 400], ids=["short", "overlapped"])
def test_a_stored_conversation_is_a_plain_engines(fleet, split, words):
    def converse(server):
        first = request_for(RESPONSES, fleet.model, prose(f"stored {words}", words), 6)
        answer = server.http.post(RESPONSES, json=first | NO_THINKING)
        path = f"{RESPONSES}/{answer.json()['id']}"
        assert server.http.get(path).json()["output"] == answer.json()["output"]
        then = request_for(RESPONSES, fleet.model, "And then?", 6, stream=True)
        second = server.http.post(RESPONSES, json=then | {"previous_response_id": path[14:]})
        second = observe(second)
        for event in second["content"]["others"]:
            event.get("response", {}).pop("previous_response_id", None)
        calls = (server.http.get(path), server.http.post(f"{path}/cancel"), answer)
        missing = server.http.get(f"{RESPONSES}/resp_1")
        return [second, *map(observe, (*calls, missing))], path

    (ours, path), (theirs, _) = converse(split), converse(fleet.plain)
    assert_alike(ours, theirs)
    assert [each.http.get(path).status_code for each in (fleet.a, fleet.b)] == [404, 200]


def test_any_replica_finds_a_response_and_no_other_team_does(fleet):
    (file := fleet.folder / "teams.yaml").write_text(TEAMS)
    flags, engines = (f"--config={file}", "--decode-policy=round_robin"), (fleet.a, fleet.b)
    with (
        fronting(fleet, *flags, decode=engines) as one,
        fronting(fleet, *flags, decode=engines) as two,
    ):

        def client(proxy, team):
            return openai.OpenAI(base_url=f"{proxy.url}/v1", api_key=f"sk-{team}", max_retries=0)

        def create(proxy, team, text, **more):
            asked = {"model": fleet.model, "input": text, "max_output_tokens": 3}
            return client(proxy, team).responses.create(**asked, **more)

        for own in ({}, {}, {"request_id": "order 7"}):
            first = create(one, "a", "One", extra_body=own)
            assert first.id == own.get("request_id", first.id)
            with pytest.raises(openai.NotFoundError, match=f"id '{first.id}' not found"):
                client(two, "b").responses.retrieve(first.id)
            with pytest.raises(openai.NotFoundError):
                create(two, "b", "Two", previous_response_id=first.id)
            with pytest.raises(openai.NotFoundError):
                client(two, "b").responses.cancel(first.id)
            assert create(two, "b", "Mine now", extra_body={"request_id": first.id}).id == first.id
            assert client(two, "a").responses.retrieve(first.id).output == first.output
            for _ in range(2):
                second = create(two, "a", "Two", previous_response_id=first.id)
                assert second.previous_response_id == first.id
                assert second.usage.input_tokens > first.usage.input_tokens


def test_a_background_response_can_be_polled_streamed_and_cancelled_and_is_charged(fleet, split):
    responses, asked = split.client.responses, {"model": fleet.model, "input": "Hi"}

    def charged():
        return split.metrics()("baton_tokens_total", kind="output")

    before = charged()
    queued = responses.create(**asked, background=True, max_output_tokens=30)
    assert queued.status == "queued"
    done = until(lambda: (found := responses.retrieve(queued.id)).status != "queued" and found)
    until(lambda: charged() == before + done.usage.output_tokens)
    events = list(responses.create(**asked, background=True, stream=True, max_output_tokens=5))
    assert (
        list(responses.retrieve(events[0].response.id, stream=True, starting_after=2)) == events[3:]
    )
    endless = responses.create(**asked, background=True, extra_body={"ignore_eos": True})
    assert (
        responses.cancel(endless.id).status == responses.retrieve(endless.id).status == "cancelled"
    )
    until(lambda: split.metrics()("baton_team_running_requests") == 0)


@pytest.mark.parametrize("is_stream", [False, True])
def test_the_agents_sdk_runs_a_tool_and_goes_on_from_the_stored_response(fleet, split, is_stream):
    agents.set_tracing_disabled(True)

    async def run(server):
        trips = []

        async def travel(context, arguments):
            trips.append(json.loads(arguments))
            agent.model_settings.extra_body = {
                **NO_THINKING,
                "stop": ["e", "t"],
            }  # or it never ends
            return "Booked."

        client = openai.AsyncOpenAI(base_url=f"{server.url}/v1", api_key="none", max_retries=0)
        agent = agents.Agent(
            "Guide",
            model=agents.OpenAIResponsesModel(fleet.model, client),
            tools=[agents.FunctionTool("travel", "Go.", SCHEMA, travel)],
            model_settings=agents.ModelSettings(
                temperature=0,
                tool_choice="travel",
                max_tokens=150,
                extra_body=NO_THINKING,
            ),
        )
        async with client:
            asked = (agent, "Plan a trip.")
            if not is_stream:
                result = await agents.Runner.run(*asked, auto_previous_response_id=True)
            else:
                result = agents.Runner.run_streamed(*asked, auto_previous_response_id=True)
                assert [event async for event in result.stream_events()]
        return trips, result.final_output, result.context_wrapper.usage.total_tokens

    ours, theirs = asyncio.run(run(split)), asyncio.run(run(fleet.plain))
    assert ours == theirs and ours[0][0]["route"] == ROUTE


def test_a_tool_that_no_engine_runs_is_split(fleet, split):
    tools = [{"type": "web_search"}, *with_tool(RESPONSES)["tools"]]
    body = request_for(RESPONSES, fleet.model, "Search the web.", tools=tools)
    assert_as_plain(fleet, RESPONSES, body, split.http.post(RESPONSES, json=body))
    assert split.http.get("/status").json()["requests"][0]["unsplit"] is None


@pytest.mark.parametrize("path", [CHAT, RESPONSES])
def test_hidden_reasoning_is_charged_when_its_client_leaves(fleet, split, path):
    body, name = streamed(fleet, path, 900, include_reasoning=False), f"hidden {path}"
    fleet.b.sabotage("compute_steadily")

    def generated():
        return fleet.b.metrics()("vllm:generation_tokens_total")

    before = generated()
    with split.http.stream("POST", path, json=body, headers={"x-request-id": name}):
        until(lambda: generated() > before + 100)
    until(lambda: not fleet.b.metrics()("vllm:num_requests_running"))
    fleet.b.sabotage("behave")
    record = split.http.get("/status").json()["requests"][0]
    assert record["request_id"] == name
    assert 0.8 * (generated() - before) <= record["output_tokens"] <= generated() - before


def test_an_answer_goes_on_after_reasoning_that_was_hidden(fleet, ask_broken):
    fields = reasons_then_follows_a_grammar(fleet, 12) | {"response_format": None}
    body = streamed(fleet, CHAT, 40, include_reasoning=False, **fields)
    assert_as_plain(fleet, CHAT, body, ask_broken(CHAT, body, 20))


@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_a_stream_that_is_left_is_charged_its_tokens_and_not_its_events(fleet, split, path):
    body = streamed(fleet, path, 600, stream_interval=4)
    fleet.b.sabotage("compute_steadily")
    before = fleet.b.metrics()("vllm:generation_tokens_total")
    with split.http.stream("POST", path, json=body, headers={"x-request-id": path}) as response:
        list(itertools.islice((line for line in response.iter_lines() if "data:" in line), 40))
    fleet.b.sabotage("behave")
    until(lambda: not fleet.b.metrics()("vllm:num_requests_running"))
    generated = fleet.b.metrics()("vllm:generation_tokens_total") - before
    record = split.http.get("/status").json()["requests"][0]
    assert (record["request_id"], record["estimated"]) == (path, True)
    assert 0.8 * generated <= record["output_tokens"] <= generated


def test_an_adapter_reaches_every_engine_and_one_that_joins_later(fleet):
    fields = {"lora_name": "legal", "lora_path": save_adapter(fleet.folder / "legal", 1)}
    fleet.plain.http.post("/v1/load_lora_adapter", json=fields).raise_for_status()
    with fronting(fleet, "--min-prefill-tokens=0", decode=[fleet.b]) as proxy:
        missing = {**fields, "lora_path": str(fleet.folder / "none")}
        ours, theirs = (
            each.http.post("/v1/load_lora_adapter", json={**missing, "lora_name": "x"})
            for each in (proxy, fleet.plain)
        )
        assert (ours.status_code, ours.json()["error"]) == (
            theirs.status_code,
            theirs.json()["error"],
        )
        assert proxy.http.post("/v1/load_lora_adapter", json=fields).json()["success"]
        proxy.http.post("/workers", json={"url": fleet.a.url, "worker_type": "prefill"})
        until(lambda: "legal" in fleet.a.http.get("/v1/models").text)
        prompt = fleet.plain.tokens("legal", 200)
        assert_same(*(complete(each, prompt, model="legal") for each in (proxy, fleet.plain)))
        until(lambda: fleet.b.metrics()("vllm:baton_adapter"))
        answer = proxy.http.post("/v1/unload_lora_adapter", json={"lora_name": "legal"}).json()
        assert [each["status"] for each in answer["engines"]] == [200, 200]
        assert "legal" not in proxy.http.get("/v1/models").text
        assert "baton_adapter{" not in fleet.b.http.get("/metrics").text


def test_the_api_is_described_as_the_engine_does_it(fleet, split):
    ours, theirs = (each.http.get("/openapi.json").json() for each in (split, fleet.plain))
    assert ours["paths"].items() <= theirs["paths"].items()
    assert {*SPLIT_ROUTES, "/v1/models", "/v1/responses/{response_id}"} <= ours["paths"].keys()
    assert "/collective_rpc" in theirs["paths"].keys() - ours["paths"].keys()
    assert "/openapi.json" in split.http.get("/docs").text


def test_the_anthropic_client_reads_the_proxys_own_errors(fleet):
    with fronting(fleet, "--max-payload-size=2000", decode=[fleet.b]) as proxy:
        client = anthropic.Anthropic(base_url=proxy.url, api_key="none", max_retries=0)
        turns = [{"role": "user", "content": "long " * 999}]
        with pytest.raises(anthropic.APIStatusError) as caught:
            client.messages.create(model=fleet.model, messages=turns, max_tokens=1)
    assert (caught.value.body["type"], caught.value.type) == ("error", "request_too_large")
