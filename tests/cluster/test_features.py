"""Images, adapters, embeddings and every value of every field, on a model that answers at once."""

import contextlib
import json

import pytest

from tests.support.answers import CHAT, MESSAGES, RESPONSES, SPLIT_ROUTES, request_for
from tests.support.cluster import TOOL_FLAGS, leave_at_random, run_cluster
from tests.support.engines import baton_engine, plain_engine, prose, proxy, started
from tests.support.real.differential import assert_split_and_alike, compare, generated_requests
from tests.support.real.models import png, save_adapter, save_model, save_vision_model
from tests.support.waiting import until

pytestmark = [pytest.mark.engines, pytest.mark.full]


@pytest.fixture(scope="module")
def small(tmp_path_factory):
    folder = tmp_path_factory.mktemp("small")
    model = save_vision_model(folder / "model")
    adapter = save_adapter(folder / "adapter", 1, layers="model.text_model.layers")
    flags = (*TOOL_FLAGS, "--enable-lora", "--lora-modules", f"adapter={adapter}")
    with run_cluster(folder, model, lease_secs=600, flags=flags) as running:
        yield running


def with_image(path, model, data, stream):
    url = f"data:image/png;base64,{data}"
    part = {
        CHAT: {"type": "image_url", "image_url": {"url": url}},
        MESSAGES: {
            "type": "image",
            "source": {"type": "base64", "media_type": "image/png", "data": data},
        },
        RESPONSES: {"type": "input_image", "image_url": url, "detail": "auto"},
    }[path]
    turns = {"input" if path == RESPONSES else "messages": [{"role": "user", "content": [part]}]}
    return request_for(path, model, stream=stream) | turns


@pytest.mark.parametrize("path", [CHAT, MESSAGES, RESPONSES])
def test_images_split(small, path):
    bodies = [with_image(path, small.plain.model, png(f"{path}{s}"), s) for s in (False, True)]
    assert_split_and_alike(small, path, bodies)


def test_ten_mebibytes_of_image_split(small):
    body = with_image(CHAT, small.plain.model, png(0, side=1650), stream=False)
    assert len(json.dumps(body)) > 10 << 20
    assert_split_and_alike(small, CHAT, [body | {"logprobs": True}])


@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_adapters_split(small, path):
    bodies = [
        request_for(path, "adapter", prose(f"{path}{s}", 150), stream=s) for s in (False, True)
    ]
    assert_split_and_alike(small, path, bodies)


def test_the_adapter_changes_the_answer(small):
    bodies = [request_for(CHAT, model, logprobs=True) for model in ("adapter", small.plain.model)]
    adapted, base = (small.proxy.http.post(CHAT, json=body).json()["choices"] for body in bodies)
    assert adapted != base


@pytest.mark.parametrize("path", SPLIT_ROUTES)
def test_every_value_of_every_field(small, path):
    document = small.plain.http.get("/openapi.json").json()
    with small.watch():
        requests = generated_requests(document, path, small.plain.model, is_thorough=True)
        assert {200, 400} <= set(compare(small, path, requests))
    assert " is out: " not in small.proxy.log.read_text()  # no request counted against an engine


def test_a_thousand_clients_that_leave_pin_nothing_under_a_ten_minute_lease(small):
    work = leave_at_random(small, count=1000, mean_secs=0.2)
    assert 0 < work.loaded < 1000 * 9  # some left before the transfer, and some after


def test_an_engine_that_cannot_recompute_gets_the_request_again_whole(small, tmp_path):
    transfer = {"kv_connector": "BatonConnector", "kv_role": "kv_consumer"}
    transfer["kv_load_failure_policy"] = "fail"
    flags = (*TOOL_FLAGS, "--kv-transfer-config", json.dumps(transfer))
    with contextlib.ExitStack() as stack:
        log, model = tmp_path / "decode.log", small.plain.model
        decode = started(stack, baton_engine(log, "decode", *flags, model=model))
        small.prefill.sabotage("flip_a_bit")
        stack.callback(small.prefill.sabotage, "behave")
        for path in SPLIT_ROUTES:  # with a new proxy, as a third failure would set the pair aside
            front = started(stack, proxy(tmp_path / "proxy.log", small.prefill, decode))
            strict = small._replace(decode=decode, proxy=front)
            bodies = [
                request_for(path, model, prose(f"fail {path}{s}", 20), stream=s)
                for s in (False, True)
            ]
            with strict.watch():
                assert compare(strict, path, bodies) == [200, 200]
            assert front.metrics()("baton_unsplit_requests_total", reason="kv_load_failed") == 2
            assert " is out: " not in front.log.read_text()
            front.close()


def test_embeddings_pass_through_to_their_engine(small, tmp_path):
    model = save_model(tmp_path / "model", "full", context=4096)
    with contextlib.ExitStack() as stack:
        log, flags = tmp_path / "engine.log", ("--runner", "pooling")
        embedder = started(stack, plain_engine(log, model, flags=flags))
        flags = ("--decode", embedder.url)
        front = started(stack, proxy(tmp_path / "log", small.prefill, small.decode, *flags))
        until(lambda: front.metrics()("baton_engine_healthy") == 3)
        bodies = [{"model": model, "input": text} for text in ("a river", ["a", "b"], 7.5)]
        both = small._replace(plain=embedder, proxy=front)
        assert compare(both, "/v1/embeddings", bodies) == [200, 200, 400]
