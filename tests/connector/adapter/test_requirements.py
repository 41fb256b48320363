"""An engine whose vLLM lacks something stops and names it. These run on other releases too."""

import copy
from types import SimpleNamespace

import pytest
import torch
from vllm import SamplingParams
from vllm.distributed.kv_transfer.kv_connector.v1.base import KVConnectorBase_V1
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from baton_connector.vllm_adapter import internals, releases, requirements
from baton_connector.vllm_adapter.identity import prompt_digest
from baton_connector.vllm_adapter.rank.devices import cpu_has_bfloat16
from baton_connector.vllm_adapter.weights import identify_weights
from tests.support.scheduled import ScheduledEngine, hand_over, model_config, prompt


@pytest.fixture
def engine(closing):
    return lambda *args, **options: closing(ScheduledEngine(*args, **options))


@pytest.mark.parametrize("hook", ["on_new_request", "build_connector_worker_meta"])
def test_a_hook_that_vllm_has_dropped_stops_the_engine(engine, monkeypatch, hook):
    monkeypatch.delattr(KVConnectorBase_V1, hook)
    with pytest.raises(ValueError, match=f"needs KVConnectorBase_V1.{hook}, which vLLM 0."):
        engine("kv_consumer")


@pytest.mark.parametrize("name", ["cache_salt", "prompt_is_token_ids", "_all_token_ids"])
def test_a_field_that_requests_have_lost_stops_the_engine(engine, monkeypatch, name):
    def make(request, *arguments, make=Request.__init__):
        make(request, *arguments)
        delattr(request, name)

    monkeypatch.setattr(Request, "__init__", make)
    with pytest.raises(ValueError, match=name):
        engine("kv_consumer")


def test_a_release_before_the_oldest_is_refused_and_a_later_one_is_named(engine, monkeypatch):
    monkeypatch.setattr(requirements, "_warn_once", (warnings := []).append)
    engine("kv_consumer")
    assert not warnings
    monkeypatch.setattr(releases, "_VERSION", (1, 0))
    engine("kv_consumer")
    assert "tested only up to 0.36" in warnings[0]
    monkeypatch.setattr(releases, "_VERSION", (0, 21))
    with pytest.raises(ValueError, match=r"too old .* 0\.22 to 0\.36"):
        engine("kv_consumer")


def streamed_from(url):
    """As vLLM leaves the configuration once it has fetched all but the weights."""
    model = copy.copy(model_config())
    model.model_weights = url
    return model


@pytest.mark.parametrize("url", ["s3://bucket/model", "gs://bucket/a/b/", "AZ://container/m"])
def test_a_model_in_an_object_store_needs_a_name_before_any_cache_is_made(engine, monkeypatch, url):
    named = [engine("kv_both", model=streamed_from(url), weights_id="v1") for _ in range(2)]
    assert hand_over(*named, prompt(1, 200)) > 0
    monkeypatch.delattr(ScheduledEngine, "_allocate")
    with pytest.raises(ValueError, match=f"which weights {url} holds.*`weights_id`"):
        engine("kv_producer", model=streamed_from(url))


def test_a_name_that_the_hub_would_refuse_needs_a_weights_id_too():
    config = SimpleNamespace(
        model_config=streamed_from("maker/model-GGUF:Q4_K_M"),
        load_config=SimpleNamespace(load_format="auto"),
        instance_id="0",
    )
    with pytest.raises(ValueError, match="`weights_id`"):
        identify_weights(config, "")


@pytest.mark.parametrize("length", [4, 5, 9])
def test_a_shortened_request_is_the_request_of_a_shorter_prompt(length):
    def request(count):
        hasher = kv_cache_utils.get_request_block_hasher(4, sha256)
        return Request("r", list(range(count)), SamplingParams(), None, block_hasher=hasher)

    def state(one):
        tokens = (one.prompt_token_ids, type(one.prompt_token_ids), list(one.all_token_ids))
        return tokens, one.num_tokens, one.block_hashes, prompt_digest(one)

    kv_cache_utils.init_none_hash(sha256)
    internals.drop_last_token(shortened := request(length))
    assert state(shortened) == state(request(length - 1))


def test_the_private_names_that_tell_a_cpus_kernel_are_still_there():
    assert internals.cpu_instruction_set(torch.float32, 32, 48, "auto") == "vec16"
    assert internals.cpu_instruction_set(torch.float32, 32, 64, "auto") != "vec16"
    assert cpu_has_bfloat16() in (True, False)


def test_the_children_of_multi_connector_are_found(engine):
    other = {"kv_connector": "DecodeBenchConnector", "kv_role": "kv_both"}
    own, sibling = internals.children(engine("kv_producer", after=[other]).rank)
    assert [type(c).__name__ for c in (own, sibling)] == ["BatonConnector", other["kv_connector"]]
    assert internals.children(own) is None
