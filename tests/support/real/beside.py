"""Sends a long prompt to real engines without fixed roles, while one of them writes a stream."""

import httpx

from tests.support.answers import events_of, fold
from tests.support.cluster import Answer, assert_same
from tests.support.metrics import Scrape
from tests.support.waiting import until


def beside_a_stream(http, model, prompt, stream_tokens=1000):
    """Return the prompt's `Answer`, and the proxy's record of it."""
    endless = {"model": model, "prompt": [5], "max_tokens": stream_tokens, "ignore_eos": True}
    # A brief answer, or one that is not streamed, could keep the other engine and harm nobody.
    body = {**endless, "prompt": prompt, "max_tokens": 120, "temperature": 0, "logprobs": 1}
    with http.stream("POST", "/v1/completions", json={**endless, "stream": True}) as stream:
        lines = stream.iter_lines()
        next(lines)
        body["stream"] = True
        response = http.post("/v1/completions", json=body, headers={"x-request-id": "long"})

    def record():
        records = http.get("/status").json()["requests"]
        return next((each for each in records if each["request_id"] == "long"), None)

    choice = fold(events_of(response.raise_for_status().text))["choices"][0]
    answer = Answer(choice["text"], choice["logprobs"]["token_logprobs"])
    found = until(record)
    return answer, found | {leg["role"]: leg["engine"] for leg in found["legs"]}


def assert_begins_with(answer, reference):
    text, count = reference.text.rstrip("\ufffd"), len(reference.logprobs)  # a cut character
    start = Answer(answer.text[: len(text)], answer.logprobs[:count])
    assert_same(start, Answer(text, reference.logprobs))


def loaded_tokens(url):
    scrape = Scrape(httpx.get(f"{url}/metrics", trust_env=False).text)
    return scrape("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
