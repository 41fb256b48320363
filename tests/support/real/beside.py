"""Sends a long prompt to real engines without fixed roles, while one of them writes a stream."""

import json

import httpx

from tests.support.metrics import Scrape
from tests.support.waiting import until


def beside_a_stream(http, model, prompt, stream_tokens=1000):
    """Return the streamed answer as one choice, and the proxy's record of it."""
    endless = {"model": model, "prompt": [5], "max_tokens": stream_tokens, "ignore_eos": True}
    body = {"model": model, "prompt": prompt, "max_tokens": 6, "temperature": 0, "logprobs": 1}
    with http.stream("POST", "/v1/completions", json={**endless, "stream": True}) as stream:
        lines = stream.iter_lines()
        next(lines)
        body["stream"] = True  # or else it could keep the other engine, and harm nobody
        answer = http.post("/v1/completions", json=body, headers={"x-request-id": "long"})

    def record():
        records = http.get("/status").json()["requests"]
        return next((each for each in records if each["request_id"] == "long"), None)

    events = [line for line in answer.raise_for_status().iter_lines() if '"text"' in line]
    parts = [json.loads(line.removeprefix("data: "))["choices"][0] for line in events]
    logprobs = [each for part in parts for each in part["logprobs"]["token_logprobs"]]
    choice = {"text": "".join(p["text"] for p in parts), "logprobs": {"token_logprobs": logprobs}}
    found = until(record)
    return choice, found | {leg["role"]: leg["engine"] for leg in found["legs"]}


def loaded_tokens(url):
    scrape = Scrape(httpx.get(f"{url}/metrics", trust_env=False).text)
    return scrape("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
