"""No copy outlives its step, on a device where LMCache would copy in the background."""

import threading

import pytest
import torch
from lmcache.integration.vllm.vllm_multi_process_adapter import LMCacheMPWorkerAdapter
from lmcache.v1.multiprocess import transfer_context
from lmcache.v1.multiprocess.transfer_context import async_engine_driven, worker_transfer

from baton_connector.vllm_adapter.lmcache import copies, private
from tests.offload.device import imitate_device
from tests.offload.scheduled import computed, fresh, lmcache_of
from tests.offload.server import kv_files
from tests.support.scheduled import BLOCK
from tests.support.waiting import until

REST = 1000 % BLOCK


@pytest.fixture(autouse=True)
def device(monkeypatch):
    imitate_device(monkeypatch)
    caches = {"layer": torch.zeros(1)}
    chosen = transfer_context.create_transfer_context(
        caches, instance_id=1, req_client=None, mode="engine_driven"
    )
    assert isinstance(chosen, transfer_context.AsyncEngineDrivenTransferContext)
    chosen.close()


def before_each_gather(monkeypatch, action):
    def gather(*arguments, real=worker_transfer.gather_paged_kv_to_cpu, **options):
        action()
        return real(*arguments, **options)

    for module in (worker_transfer, async_engine_driven):
        monkeypatch.setattr(module, "gather_paged_kv_to_cpu", gather)


def test_a_slow_store_does_not_keep_the_next_prompts_kv_under_its_own_key(
    engine, folder, monkeypatch
):
    reused, stalled = threading.Event(), []

    def stall_the_first():
        if not stalled:
            stalled.append(threading.current_thread())
            reused.wait(0 if stalled == [threading.main_thread()] else 60)

    before_each_gather(monkeypatch, stall_the_first)
    prefill = engine(blocks=3, lmcache={"mq_timeout": 2, "heartbeat_interval": 0.5})
    tokens = fresh(BLOCK + 5)
    num_files = len(kv_files(folder))
    computed(prefill, tokens)
    computed(prefill, fresh(BLOCK + 5), logprobs=1)  # it takes both blocks, and is not stored
    reused.set()
    until(lambda: len(kv_files(folder)) > num_files)
    assert computed(engine(), tokens) == 5  # which checks the KV that it has loaded


@pytest.mark.parametrize("mode", [None, "auto", "engine_driven", "lmcache_driven"])
def test_stores_stay_on_the_engines_thread_in_any_mode_and_after_a_recovery(
    engine, monkeypatch, mode
):
    threads = set()
    before_each_gather(monkeypatch, lambda: threads.add(threading.current_thread()))
    monkeypatch.setenv("LMCACHE_MP_TRANSFER_MODE", "lmcache_driven")
    settings = {"mp_transfer_mode": mode} if mode else {}
    prefill = engine(lmcache={"heartbeat_interval": 0.5, **settings})
    rank = lmcache_of(prefill.rank).worker_adapter
    for tokens in (fresh(1000), fresh(1000)):
        assert [computed(prefill, tokens), computed(prefill, tokens)] == [1000, REST]
        assert threads == {threading.current_thread()}
        context = rank.transfer_ctx
        rank.mark_unhealthy()
        until(lambda context=context: rank.transfer_ctx is not context and rank.is_healthy)


@pytest.mark.parametrize("copy", ["gather_paged_kv_to_cpu", "scatter_cpu_to_paged_kv"])
def test_what_a_failed_copy_has_queued_on_the_device_is_waited_for(engine, monkeypatch, copy):
    queued, failures = [], []

    def queue_and_fail(*_, **__):
        queued.append(copy)
        failures.append(copy)
        raise MemoryError

    prefill, tokens = engine(), fresh(1000)
    if copy.startswith("scatter"):
        computed(prefill, tokens)
    monkeypatch.setattr(worker_transfer, copy, queue_and_fail)
    monkeypatch.setattr(copies, "synchronize_device", lambda _: queued.clear())
    assert computed(prefill, tokens) == 1000
    assert failures
    assert not queued


def test_an_lmcache_that_chooses_for_itself_after_all_stops_the_start(engine, monkeypatch):
    hook = "_create_transfer_context"
    monkeypatch.setattr(private.Adapter, hook, getattr(LMCacheMPWorkerAdapter, hook))
    with pytest.raises(ValueError, match="copies with AsyncEngineDrivenTransferContext"):
        engine()
