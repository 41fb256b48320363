"""All that Baton touches of LMCache's private names, and the check that a release still has them.

Each class here is mixed in before one of LMCache's. None is imported from LMCache, because its
server loads this module too, and should not have to load vLLM.
"""

from __future__ import annotations

from importlib import metadata
from typing import TYPE_CHECKING, Any

if TYPE_CHECKING:
    from lmcache.integration.vllm.lmcache_mp_connector import LMCacheMPConnector as _Connector
    from lmcache.integration.vllm.lmcache_mp_metadata import LMCacheMPRequestTracker
    from lmcache.integration.vllm.vllm_multi_process_adapter import (
        LMCacheMPWorkerAdapter as _Adapter,
    )
    from lmcache.v1.distributed.api import ObjectKey
    from lmcache.v1.distributed.l2_adapters.fs_l2_adapter import FSL2Adapter as _Folder
    from lmcache.v1.multiprocess.transfer_context import TransferContext
    from vllm.v1.request import Request
else:
    _Connector = _Adapter = _Folder = object


def require(thing: object, *names: str) -> None:
    """Stop unless LMCache itself defines these names on one of its objects or classes.

    Python lets a guard override a method, or set a field, that nothing uses any more.
    """
    kind = thing if isinstance(thing, type) else type(thing)
    theirs = [base for base in kind.__mro__ if base.__module__.startswith("lmcache.")]
    defined = {name for owner in (thing, *theirs) for name in vars(owner)}
    defined.update(getattr(kind, "__dataclass_fields__", ()))
    if missing := [f"{theirs[0].__name__}.{name}" for name in names if name not in defined]:
        raise ValueError(
            f"LMCache {metadata.version('lmcache')} has no {' or '.join(missing)}, which Baton's "
            "guards need; install lmcache 0.5.7, or turn offloading off"
        )


class Connector(_Connector):
    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        require(self, "_get_or_create_request_tracker")

    def prepare_tracker(self, tracker: LMCacheMPRequestTracker) -> None:
        """Adjust a new tracker before LMCache uses it."""
        raise NotImplementedError

    def tracker_of(self, request: Request) -> LMCacheMPRequestTracker:
        return self._get_or_create_request_tracker(request)

    def _get_or_create_request_tracker(self, request: Request) -> LMCacheMPRequestTracker:
        known = self.request_trackers.get(request.request_id)
        tracker = super()._get_or_create_request_tracker(request)
        if tracker is not known:
            self.prepare_tracker(tracker)
        return tracker


class Adapter(_Adapter):
    def __init__(self, **options: Any) -> None:
        super().__init__(**options)
        require(self, "_create_transfer_context", "_returned_finished")
        require(self, "_ensure_heartbeat_started", "_health_event", "_heartbeat_interval")

    def new_transfer_context(self) -> TransferContext:
        """Make the transfer context, at start-up and whenever the server comes back."""
        raise NotImplementedError

    @property
    def heartbeat_secs(self) -> float:
        return self._heartbeat_interval

    @property
    def reported_ids(self) -> set[str]:
        return self._returned_finished

    def start_heartbeat(self) -> None:
        self._ensure_heartbeat_started()

    def mark_unhealthy(self) -> None:
        self._health_event.clear()

    def _create_transfer_context(self, kv_caches: dict[Any, Any]) -> TransferContext:
        return self.new_transfer_context()


class Folder(_Folder):
    """Counts each file's bytes once, however often LMCache reports it, and under a limit."""

    def __init__(self, *arguments: Any) -> None:
        super().__init__(*arguments)
        require(self, "_max_capacity_bytes", "_notify_keys_stored", "_notify_keys_deleted")
        self.counted: dict[ObjectKey, int] = {}

    def start_counting(self, found: dict[ObjectKey, int], max_bytes: int) -> None:
        self._max_capacity_bytes = max_bytes
        self._notify_keys_stored(list(found), list(found.values()))

    def discount(self, keys: list[ObjectKey]) -> None:
        self._notify_keys_deleted(keys, [])

    def _notify_keys_stored(self, keys: list[ObjectKey], sizes: list[int]) -> None:
        added = [size - self.counted.get(key, 0) for key, size in zip(keys, sizes, strict=True)]
        self.counted.update(zip(keys, sizes, strict=True))
        super()._notify_keys_stored(keys, added)

    def _notify_keys_deleted(self, keys: list[ObjectKey], sizes: list[int]) -> None:
        super()._notify_keys_deleted(keys, [self.counted.pop(key, 0) for key in keys])
