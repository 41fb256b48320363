"""Real engines without fixed roles, started as users start them."""

import contextlib
import json
import re
from concurrent.futures import ThreadPoolExecutor

import pytest

from tests.support.cluster import complete
from tests.support.deployed.checking import report
from tests.support.deployed.up import Up
from tests.support.engines import BATON, MODEL, NEVER_REFUSE, Server, plain_engine, started
from tests.support.outside.peers import nixl_engine
from tests.support.real.beside import assert_begins_with, beside_a_stream, loaded_tokens
from tests.support.real.models import CONTEXT, save_model
from tests.support.real.pools import ready
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full, pytest.mark.timeout(1800)]


def test_up_splits_what_would_stall_offloads_and_survives_a_death(tmp_path):
    flags = ("--engine-count", "2", "--offload-gb", "0.5", "--token-gap-target-ms", "500")
    with (
        contextlib.closing(plain_engine(tmp_path / "plain.log")) as plain,
        contextlib.closing(Up(BATON, tmp_path, *flags, *NEVER_REFUSE)) as up,
    ):
        up.wait_for("Try it")
        assert re.search(r"unsplit +[1-9][\d,]* ms", up.output) and "transfer" not in up.output
        prompt = plain.wait_until_ready().tokens("two-way", 1500)
        for number in range(3):  # which show the proxy how slow a prefill is here
            body = {"prompt": plain.tokens(number, 1000), "max_tokens": 1, "stream": True}
            up.http.post("/v1/completions", json=body).raise_for_status()
        answer, record = beside_a_stream(up.http, MODEL, prompt, stream_tokens=3000)
        assert (record["why"], record.get("unsplit")) == ("would_stall", None), record
        assert loaded_tokens(record["decode"]) == len(prompt)
        assert_begins_with(answer, complete(plain, prompt))
        found = report(str(up.http.base_url))
        assert found["ok"] and len(found["pairs"]) == 2, found

        body = {"prompt": prompt[:20], "max_tokens": 60, "temperature": 0, "ignore_eos": True}
        with ThreadPoolExecutor() as pool:
            expected = pool.submit(plain.http.post, "/v1/completions", json=body)
            text = text_despite_a_death(up, body)
        assert text == expected.result().json()["choices"][0]["text"]


def text_despite_a_death(up, body):
    parts = []
    with up.http.stream("POST", "/v1/completions", json={**body, "stream": True}) as response:
        for line in (each for each in response.iter_lines() if '"text"' in each):
            parts.append(json.loads(line.removeprefix("data: "))["choices"][0]["text"])
            if len(parts) == 5:
                (url,) = (w["url"] for w in up.http.get("/workers").json()["workers"] if w["load"])
                up.engine(f"--port {url.rpartition(':')[2]}").kill()
    return "".join(parts)


def test_engines_with_nixl_take_either_leg(tmp_path):
    model = str(save_model(tmp_path / "model", "full"))
    with contextlib.ExitStack() as stack:
        servers = [plain_engine(tmp_path / "plain.log", model, CONTEXT)]
        servers += [nixl_engine(tmp_path / n, "kv_both", model, context=CONTEXT) for n in "ab"]
        plain, *engines = ready(*(stack.enter_context(contextlib.closing(e)) for e in servers))
        command = [*BATON, "serve", "--worker-urls", *(each.url for each in engines)]
        command += ["--token-gap-target-ms", "80"]  # or so small a prefill fits between two tokens
        proxy = started(stack, Server(command, tmp_path / "proxy.log", "/readiness"))
        until(lambda: all(w["is_healthy"] for w in proxy.http.get("/workers").json()["workers"]))
        answer, record = beside_a_stream(proxy.http, model, prompt := plain.tokens("nixl", 900))
        assert record["why"] == "would_stall"
        assert loaded_tokens(record["decode"]) >= len(prompt) - 1
        assert_begins_with(answer, complete(plain, prompt))
