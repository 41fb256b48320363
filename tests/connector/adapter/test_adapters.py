"""An adapter is known by the weights that its engine has loaded."""

import time

import pytest
from vllm import SamplingParams
from vllm.lora.request import LoRARequest
from vllm.utils.hashing import sha256
from vllm.v1.core import kv_cache_utils
from vllm.v1.request import Request

from baton_connector.vllm_adapter.adapters import Adapters


@pytest.fixture
def save(tmp_path):
    def write(weights, **options):
        time.sleep(0.05)  # file times are coarse
        (tmp_path / "adapter_model.safetensors").write_bytes(weights)
        return LoRARequest("name", 1, str(tmp_path), **options)

    return write


def loaded(adapter, engine=None):
    engine = engine or Adapters(time.time_ns(), lambda name, digest: None)
    with engine.loading(adapter):
        return engine


def block_hashes(engine, adapter):
    kv_cache_utils.init_none_hash(sha256)
    more = {"block_hasher": kv_cache_utils.get_request_block_hasher(4, sha256)}
    request = Request("r", [1] * 9, SamplingParams(), None, lora_request=adapter, **more)
    engine.keep_apart(request)
    return tuple(request.block_hashes)


def test_a_folder_that_is_overwritten_before_its_first_request_matches_no_other_engines(save):
    early = [loaded(save(b"old")) for _ in range(2)]
    late = [loaded(adapter := save(b"new")), loaded(adapter)]
    assert len({engine.digest_of(adapter) for engine in late}) == 1
    assert len({engine.digest_of(adapter) for engine in (*early, *late)}) == 3
    assert block_hashes(early[0], adapter) != block_hashes(early[0], adapter)


def test_the_same_bytes_written_again_change_nothing(save):
    engine = loaded(adapter := save(b"old"))
    before = engine.digest_of(adapter), block_hashes(engine, adapter)
    save(b"old")
    assert (engine.digest_of(adapter), block_hashes(engine, adapter)) == before


def test_a_folder_that_changes_while_it_is_loaded_matches_neither_version(save):
    engine = loaded(adapter := save(b"old"))
    old = engine.digest_of(adapter)
    with engine.loading(save(b"old", load_inplace=True)):
        save(b"new")
    assert engine.digest_of(adapter) not in (old, loaded(adapter).digest_of(adapter))


def test_a_name_that_is_loaded_again_finds_none_of_its_old_blocks(save):
    engine = loaded(adapter := save(b"old"))
    old = block_hashes(engine, adapter)
    loaded(adapter := save(b"new", load_inplace=True), engine)
    assert engine.digest_of(adapter) == loaded(adapter).digest_of(adapter)
    assert block_hashes(engine, adapter) == block_hashes(engine, adapter)
    assert set(block_hashes(engine, adapter)).isdisjoint(old)
