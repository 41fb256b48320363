"""Every route and request field, against one plain engine: status, content type and all content."""

import codecs
import contextlib
import json
import subprocess
import sys

import pytest

from tests.support.answers import CHAT, COMPLETIONS, MESSAGES, RESPONSES, SPLIT_ROUTES, request_for
from tests.support.engines import prose, proxy
from tests.support.real.differential import assert_split_and_alike, compare, generated_requests

pytestmark = pytest.mark.engines

SCHEMA = {
    "type": "object",
    "properties": {"sunny": {"type": "boolean"}},
    "required": ["sunny"],
    "additionalProperties": False,
}
FUNCTION = {"name": "report", "parameters": SCHEMA}
TOOLS = {
    CHAT: [{"type": "function", "function": FUNCTION}],
    MESSAGES: [{"name": "report", "input_schema": SCHEMA}],
    RESPONSES: [{"type": "function", **FUNCTION}],
}
NAMED_TOOL = {
    CHAT: {"type": "function", "function": {"name": "report"}},
    MESSAGES: {"type": "tool", "name": "report"},
    RESPONSES: {"type": "function", "name": "report"},
}
JSON_FORMAT = {"type": "json_schema", "json_schema": {"name": "a", "schema": SCHEMA}}
STRUCTURED = {
    CHAT: {"response_format": JSON_FORMAT},
    COMPLETIONS: {"structured_outputs": {"choice": ["rain", "sun"]}},
    MESSAGES: {"output_config": {"format": {"type": "json_schema", "schema": SCHEMA}}},
    RESPONSES: {"text": {"format": {"type": "json_schema", "name": "a", "schema": SCHEMA}}},
}


def both_ways(cluster, path, **fields):
    return [request_for(path, cluster.plain.model, stream=s, **fields) for s in (False, True)]


@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_every_field_in_the_engines_openapi_document(cluster, path):
    document = cluster.plain.http.get("/openapi.json").json()
    with cluster.watch() as work:
        requests = generated_requests(document, path, cluster.plain.model, is_thorough=False)
        statuses = compare(cluster, path, requests)
    assert statuses.count(200) > len(statuses) / 2
    assert work.recomputes() == 0


@pytest.mark.parametrize("path", [MESSAGES, RESPONSES])
@pytest.mark.parametrize("stream", [False, True])
def test_cached_token_counts_match_cold_and_cached(cluster, path, stream):
    body = request_for(path, cluster.plain.model, prose(f"{path} {stream}", 130), stream=stream)
    for _ in range(2):
        assert_split_and_alike(cluster, path, [body])


@pytest.mark.parametrize("path", TOOLS)
def test_tool_calls_split(cluster, path):
    bodies = both_ways(cluster, path, tools=TOOLS[path], tool_choice=NAMED_TOOL[path], limit=30)
    assert_split_and_alike(cluster, path, bodies + both_ways(cluster, path, tools=TOOLS[path]))


@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_structured_output_splits(cluster, path):
    bodies = both_ways(cluster, path, text="Is it sunny?", limit=10)
    assert_split_and_alike(cluster, path, [body | STRUCTURED[path] for body in bodies])


def test_fields_that_only_work_together(cluster):
    continuous = {"include_usage": True, "continuous_usage_stats": True}
    for path, fields in [
        (CHAT, {"logprobs": True, "top_logprobs": 3}),
        (CHAT, {"n": 2, "temperature": 1, "seed": 1}),
        (CHAT, {"stream_options": continuous}),
        (CHAT, {"min_tokens": 4}),
        (COMPLETIONS, {"prompt": ["The river", "A moon"]}),
        (COMPLETIONS, {"echo": True, "max_tokens": 0, "prompt": "The river"}),
        (RESPONSES, {"include": ["message.output_text.logprobs"], "top_logprobs": 2}),
        (RESPONSES, {"truncation": "auto"}),
        *((path, {"text": "안녕, Привет, مرحبا, 🏃\u2028"}) for path in SPLIT_ROUTES),
        *((path, {"limit": 5000}) for path in SPLIT_ROUTES),
    ]:
        compare(cluster, path, both_ways(cluster, path, **fields))


def test_an_overflow_keeps_its_status_behind_a_prefill_that_needs_comments(cluster, tmp_path):
    front = proxy(tmp_path / "log", cluster.prefill, cluster.decode, "--keep-alive-secs", "0.05")
    with contextlib.closing(front), cluster.watch():
        eager = cluster._replace(proxy=front.wait_until_ready())
        for path in SPLIT_ROUTES:
            body = request_for(path, front.model, prose(f"over {path}", 100), 4050, stream=True)
            assert compare(eager, path, [body]) == [400]


def test_bodies_that_are_not_plain_json(cluster):
    start = '{"prompt": "The river", "max_tokens": 2, "temperature": 0'
    accepted = [
        codecs.BOM_UTF8 + f"{start}}}\r\n".encode(),
        f"{start}}}".encode("utf-16"),
        f'{start}, "logit_bias": {{"5": -Infinity}}}}'.encode(),
        f'{start}, "user": "\\ud800", "max_tokens": 3}}'.encode(),
    ]
    refused = [b"", b"null", b"[1]", b'"text"', b"7", b'{"a', f"{start},}}".encode()]
    refused += [f'{start}, "top_p": NaN}}'.encode(), b'{"prompt": "\\ud800"}']
    assert set(compare(cluster, COMPLETIONS, accepted)) == {200}
    assert set(compare(cluster, COMPLETIONS, refused)) == {400}


def test_other_routes_pass_through(cluster):
    chat = request_for(CHAT, cluster.plain.model)
    for path, body, status in [
        ("/tokenize", {"prompt": "The river"}, 200),
        ("/detokenize", {"tokens": [5, 600]}, 200),
        ("/v1/messages/count_tokens", chat, 200),
        ("/v1/chat/completions/batch", chat | {"messages": [chat["messages"]] * 2}, 200),
        ("/invocations", chat, 200),
        ("/v1/embeddings", {"input": "a"}, 404),
    ]:
        assert compare(cluster, path, [body]) == [status]
    assert cluster.proxy.http.get("/version").json() == cluster.plain.http.get("/version").json()


def test_the_official_clients_read_messages_and_responses(cluster):
    import anthropic  # here, since every process that collects the tests would pay for it

    def answers(server):
        asked = {"model": server.model, "max_tokens": 4, "extra_body": {"temperature": 0}}
        asked["messages"] = [{"role": "user", "content": "Hi"}]
        with anthropic.Anthropic(base_url=server.url, api_key="none", max_retries=0) as client:
            yield client.messages.create(**asked).content[0].text
            with client.messages.stream(**asked) as stream:
                yield stream.get_final_text()
        asked = {"model": server.model, "input": "Hi", "max_output_tokens": 4, "temperature": 0}
        yield server.client.responses.create(**asked).output_text
        with server.client.responses.stream(**asked) as stream:
            yield stream.get_final_response().output_text

    assert list(answers(cluster.proxy)) == [next(answers(cluster.plain))] * 4


BENCH = """
import sys
from vllm.benchmarks import serve
from vllm.utils.argparse_utils import FlexibleArgumentParser
serve.add_cli_args(parser := FlexibleArgumentParser())
serve.main(parser.parse_args(sys.argv[1:]))
"""


@pytest.mark.full
def test_vllm_bench_serve_runs_unchanged(cluster, tmp_path):
    flags = ["--base-url", cluster.proxy.url, "--dataset-name", "random", "--num-prompts", "4"]
    flags += ["--random-input-len", "16", "--random-output-len", "4", "--ignore-eos"]
    flags += ["--save-result", "--result-filename", str(tmp_path / "result.json")]
    with cluster.watch() as work:
        subprocess.run([sys.executable, "-c", BENCH, *flags], check=True)
    result = json.loads((tmp_path / "result.json").read_text())
    assert (result["completed"], result["total_output_tokens"]) == (4, 16)
    assert work.loaded > 0
