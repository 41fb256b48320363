"""The one change that Baton makes to the vendor's code.

`RBLNScheduler.schedule` checks its soft cap on decodes before it checks whether a request's load
has ended, and stops at the cap. Running streams alone reach it, so one load in flight keeps out
every request behind it. Such a load cannot be scheduled anyway, so it is hidden meanwhile.
"""

import functools
import logging
import sys
from collections.abc import Callable
from importlib import metadata
from math import inf
from typing import Any

from vllm.v1.request import RequestStatus

from baton_connector.vllm_adapter.vendor import VENDOR_SCHEDULER

logger = logging.getLogger("vllm.baton")

_RELEASES = ("0.11.", "0.12.")  # of those, only the ones that have the cap are patched
_QUEUES = ("kv_holding_waiting", "skipped_waiting")  # of loads: since vLLM 0.31, and before
_QUEUE_METHODS = ("__iter__", "add_request", "remove_requests")


def look_past_loads(scheduler: Any) -> None:
    """Patch a newly built scheduler, if it is the vendor's."""
    module: Any = sys.modules.get(VENDOR_SCHEDULER)
    if not (hasattr(module, "DecodeBatchBudget") and isinstance(scheduler, module.RBLNScheduler)):
        return
    release = metadata.version("vllm-rbln")
    queue_name = next((name for name in _QUEUES if hasattr(scheduler, name)), "")
    queue = getattr(scheduler, queue_name, None)
    if (
        release.startswith(_RELEASES)
        and hasattr(scheduler, "finished_recving_kv_req_ids")
        and all(hasattr(queue, name) for name in _QUEUE_METHODS)
    ):
        scheduler.schedule = _hiding_loads(scheduler, queue_name)
    else:
        logger.warning(
            "Baton does not know the scheduler of vllm-rbln %s, and leaves it as it is. If it "
            "still stops at a request whose KV is loading, one slow transfer delays all new ones",
            release,
        )


def _hiding_loads(scheduler: Any, queue_name: str) -> Callable[..., Any]:
    schedule = scheduler.schedule

    @functools.wraps(schedule)
    def patched(*arguments: Any, **options: Any) -> Any:
        queue = getattr(scheduler, queue_name)
        loading = [
            request
            for request in queue
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            and request.request_id not in scheduler.finished_recving_kv_req_ids
        ]
        if not loading:
            return schedule(*arguments, **options)
        places = {request.request_id: place for place, request in enumerate(queue)}
        queue.remove_requests(loading)
        try:
            return schedule(*arguments, **options)
        finally:
            # Each goes back to its place, ahead of the requests that this step has set aside.
            queue.remove_requests(others := list(queue))
            for request in sorted(loading + others, key=lambda r: places.get(r.request_id, inf)):
                queue.add_request(request)

    return patched
