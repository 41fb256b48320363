"""The cluster against one plain engine, through the official client."""

from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import Answer, assert_same, complete
from tests.support.engines import MODEL, prose

pytestmark = pytest.mark.engines

# 128 tokens, 30 layers, 3 heads of 64 float32 values, for keys and for values.
BLOCK_BYTES = 128 * 30 * 3 * 64 * 4 * 2


@pytest.mark.parametrize(
    ("length", "blocks"), [(600, 5), (127, 1), (128, 1), (129, 2), (256, 2), (2, 1)]
)
def test_a_fresh_prompt_is_read_by_prefill_and_answered_as_by_one_engine(cluster, length, blocks):
    prompt = cluster.plain.tokens(f"fresh {length}", length)
    assert len(prompt) == length
    with cluster.watch() as work:
        answer = complete(cluster.proxy, prompt)
    assert_same(answer, complete(cluster.plain, prompt))
    assert work.computed <= 1
    assert work.loaded == length
    assert work.received_bytes == work.sent_bytes == blocks * BLOCK_BYTES


def test_a_prompt_of_one_token_moves_nothing(cluster):
    prompt = cluster.plain.tokens("one", 1)
    with cluster.watch() as work:
        answer = complete(cluster.proxy, prompt)
    assert_same(answer, complete(cluster.plain, prompt))
    assert (work.computed, work.received_bytes, work.recomputes()) == (1, 0, 0)


@pytest.mark.parametrize(
    ("known", "length", "cached", "blocks"),
    [
        (300, 600, 256, 3),
        (300, 300, 256, 1),  # vLLM caches whole blocks only
        (256, 256, 128, 1),  # and never serves a prompt's last token from its cache
        (257, 257, 256, 0),
    ],
)
def test_only_the_blocks_that_decode_lacks_cross(cluster, known, length, cached, blocks):
    prompt = cluster.plain.tokens(f"known {known} {length}", length)
    complete(cluster.proxy, prompt[:known], max_tokens=1)
    with cluster.watch() as work:
        answer = complete(cluster.proxy, prompt)
    assert_same(answer, complete(cluster.plain, prompt))
    assert work.computed <= 1
    assert (work.cached, work.received_bytes) == (cached, blocks * BLOCK_BYTES)


def test_sixteen_requests_at_once(cluster):
    prompts = [cluster.plain.tokens(f"many {n}", 20 + 16 * n) for n in range(16)]
    with ThreadPoolExecutor(16) as pool:
        with cluster.watch() as work:
            answers = list(pool.map(lambda prompt: complete(cluster.proxy, prompt), prompts))
        references = list(pool.map(lambda prompt: complete(cluster.plain, prompt), prompts))
    for answer, reference in zip(answers, references, strict=True):
        assert_same(answer, reference)
    assert work.computed <= 16
    assert work.loaded == sum(map(len, prompts))
    assert work.received_bytes == sum(-(-len(prompt) // 128) for prompt in prompts) * BLOCK_BYTES


def test_the_comparison_catches_kv_that_is_damaged_after_its_checksum(sabotaged):
    prompt = sabotaged.plain.tokens("damaged", 600)
    sabotaged.decode.sabotage("damage_checked_bytes")
    with sabotaged.watch() as work:
        answer = complete(sabotaged.proxy, prompt)
    # To every metric this is a perfect transfer. Only the answer can tell.
    assert (work.loaded, work.received_bytes, work.recomputes()) == (600, 5 * BLOCK_BYTES, 0)
    reference = complete(sabotaged.plain, prompt)
    with pytest.raises(AssertionError, match="approx"):
        assert_same(answer, reference)


def chat(server, text, stream):
    reply = server.client.chat.completions.create(
        model=MODEL,
        messages=[{"role": "user", "content": text}],
        max_completion_tokens=6,
        temperature=0,
        logprobs=True,
        stream=stream,
        **({"stream_options": {"include_usage": True}} if stream else {}),
    )
    parts = list(reply) if stream else [reply]
    choices = [choice for part in parts for choice in part.choices]
    text = "".join((c.delta if stream else c.message).content or "" for c in choices)
    logprobs = [token.logprob for c in choices if c.logprobs for token in c.logprobs.content]
    return Answer(text, logprobs), choices[-1].finish_reason, parts[-1].usage


def streamed_completion(server, text, stream):
    options = {"stream": stream, "stream_options": {"include_usage": True}}
    parts = list(
        server.client.completions.create(
            model=MODEL, prompt=text, max_tokens=6, temperature=0, logprobs=1, **options
        )
    )
    choices = [choice for part in parts for choice in part.choices]
    logprobs = [logprob for choice in choices for logprob in choice.logprobs.token_logprobs]
    answer = Answer("".join(choice.text for choice in choices), logprobs)
    return answer, choices[-1].finish_reason, parts[-1].usage


@pytest.mark.parametrize(
    ("ask", "stream"), [(chat, False), (chat, True), (streamed_completion, True)]
)
def test_text_finish_reason_and_usage_match_cold_and_cached(cluster, ask, stream):
    text = prose(f"{ask.__name__} {stream}", 570)
    for is_cached in (False, True):
        with cluster.watch() as work:
            answer, *ending = ask(cluster.proxy, text, stream)
        reference, *reference_ending = ask(cluster.plain, text, stream)
        assert_same(answer, reference)
        assert ending == reference_ending
        assert bool(ending[1].prompt_tokens_details.cached_tokens) == is_cached
        assert work.computed <= 1
        assert work.received_bytes > 0


def without_ids(response):
    body = response.json()
    for key in ("id", "created", "system_fingerprint"):
        body.pop(key, None)
    for choice in body.get("choices", ()):
        for key in ("logprobs", "prompt_logprobs"):
            choice[key] = choice[key] is not None
    return response.status_code, response.headers["content-type"], body


@pytest.mark.parametrize(
    "fields",
    [
        {"prompt": ["The river ran", "A yellow moon"]},
        {"prompt": ["The river ran"]},
        {"n": 2, "temperature": 1, "seed": 7},
        {"echo": True, "logprobs": 1},
        {"echo": True},
        {"prompt_logprobs": 0},
        {"min_tokens": 3},
        {"stop": [" "]},
        {"truncate_prompt_tokens": 2},
        {"vllm_xargs": {"kv_transfer_params": "text"}, "kv_transfer_params": {"baton": 1}},
        {"max_tokens": 5000},
        {"max_tokens": -1},
        {"prompt": [5] * 5000},
        {"prompt": ""},
        {"temperature": "hot"},
        {"model": "no such model"},
    ],
    ids=lambda fields: str(fields)[:40],
)
def test_awkward_requests_get_one_engines_answer_or_error(cluster, fields):
    body = {"prompt": "Seven workers sang about", "max_tokens": 4, "temperature": 0, **fields}
    with cluster.watch() as work:
        answer = cluster.proxy.http.post("/v1/completions", json=body)
    reference = cluster.plain.http.post("/v1/completions", json=body)
    assert without_ids(answer) == without_ids(reference)
    assert work.recomputes() == 0


def test_the_model_list_is_the_engines(cluster):
    (ours,), (theirs,) = cluster.proxy.client.models.list(), cluster.plain.client.models.list()
    assert (ours.id, ours.max_model_len) == (theirs.id, theirs.max_model_len)
