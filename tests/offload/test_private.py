"""An LMCache that lacks a name which the guards need. Each start checks that this one has all."""

import pytest
from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector
from lmcache.integration.vllm.lmcache_mp_metadata import LMCacheMPRequestTracker
from lmcache.integration.vllm.vllm_multi_process_adapter import LMCacheMPWorkerAdapter
from lmcache.v1.distributed.l2_adapters.base import L2AdapterInterface

from baton_connector.vllm_adapter.disk import CheckedFolder


@pytest.mark.parametrize(
    ("kind", "name"),
    [
        (LMCacheMPConnector, "_get_or_create_request_tracker"),
        (LMCacheMPConnector, "create_lmcache_mp_worker_adapter"),
        (LMCacheMPWorkerAdapter, "_create_transfer_context"),
        (LMCacheMPWorkerAdapter, "_ensure_heartbeat_started"),
        (LMCacheMPWorkerAdapter, "submit_store_request"),
    ],
)
def test_a_missing_method_stops_the_engine_and_is_named(engine, monkeypatch, kind, name):
    monkeypatch.delattr(kind, name)
    with pytest.raises(ValueError, match=rf"LMCache \S+ has no {kind.__name__}\.{name}, which"):
        engine()


def test_a_missing_field_stops_the_engine_and_is_named(engine, monkeypatch):
    monkeypatch.delattr(LMCacheMPRequestTracker, "cache_salt")
    monkeypatch.delitem(LMCacheMPRequestTracker.__dataclass_fields__, "cache_salt")
    with pytest.raises(ValueError, match=r"has no LMCacheMPRequestTracker\.cache_salt"):
        engine()


def test_the_folder_names_what_it_lacks(tmp_path, monkeypatch):
    monkeypatch.delattr(L2AdapterInterface, "_notify_keys_stored")
    with pytest.raises(ValueError, match=r"has no FSL2Adapter\._notify_keys_stored"):
        CheckedFolder({"folder": tmp_path})
