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

logger = logging.getLogger("vllm.baton")

VENDOR_SCHEDULER = "vllm_rbln.v1.core.rbln_scheduler"
_RELEASES = ("0.11.", "0.12.")  # of those, only the ones that have the cap are patched


def look_past_loads() -> None:
    """Called while a scheduler is built. Does nothing unless it is the vendor's."""
    module: Any = sys.modules.get(VENDOR_SCHEDULER)
    if not hasattr(module, "DecodeBatchBudget"):
        return
    if not (release := metadata.version("vllm-rbln")).startswith(_RELEASES):
        logger.warning(
            "Baton does not know vllm-rbln %s, and leaves its scheduler as it is. If that still "
            "stops at a request whose KV is loading, one slow transfer delays all new requests",
            release,
        )
    elif not hasattr(module.RBLNScheduler.schedule, "looks_past_loads"):
        module.RBLNScheduler.schedule = _hiding_loads(module.RBLNScheduler.schedule)


def _hiding_loads(schedule: Callable[..., Any]) -> Callable[..., Any]:
    @functools.wraps(schedule)
    def patched(scheduler: Any, *arguments: Any, **options: Any) -> Any:
        queue = scheduler.skipped_waiting
        loading = [
            request
            for request in queue
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS
            and request.request_id not in scheduler.finished_recving_kv_req_ids
        ]
        if not loading:
            return schedule(scheduler, *arguments, **options)
        places = {request.request_id: place for place, request in enumerate(queue)}
        queue.remove_requests(loading)
        try:
            return schedule(scheduler, *arguments, **options)
        finally:
            # Each goes back to its place, ahead of the requests that this step has set aside.
            queue.remove_requests(others := list(queue))
            for request in sorted(loading + others, key=lambda r: places.get(r.request_id, inf)):
                queue.add_request(request)

    vars(patched)["looks_past_loads"] = True
    return patched
