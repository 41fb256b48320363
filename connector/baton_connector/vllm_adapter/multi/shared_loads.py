"""In the scheduler: keeps any child's loads from stopping an engine under `MultiConnector`."""

from vllm.v1.outputs import KVConnectorOutput
from vllm.v1.request import Request, RequestStatus

from baton_connector.ledger.recent import RecentIds


class SharedLoads:
    """Tracks all children's loads, which each request's status shows by the end of a step.

    LMCache 0.5.7 reports a request that ended during its load as received and also as sent. vLLM
    frees the blocks at the first of the two, loaded or not, and stops at the second.
    """

    def __init__(self) -> None:
        self._allocated: list[Request] = []  # in this step
        self._loading: set[str] = set()
        self._abandoned = RecentIds()  # a sibling may or may not report them as sent

    def allocated(self, request: Request) -> None:
        self._allocated.append(request)

    def end_step(self) -> list[str]:
        """Return the requests that were given blocks to run in, and not to load into."""
        running = []
        for request in self._allocated:
            if request.status == RequestStatus.WAITING_FOR_REMOTE_KVS:
                self._loading.add(request.request_id)
            else:
                running.append(request.request_id)
        self._allocated.clear()
        return running

    def ended(self, request: Request) -> None:
        if request.request_id in self._loading:
            self._abandoned.add(request.request_id)
            # Or RBLN's scheduler would cache part of a block that may never have been loaded.
            request.num_computed_tokens = 0

    def filter_output(self, output: KVConnectorOutput) -> None:
        """Leave the end of its load as the one report that frees an abandoned request."""
        self._loading.difference_update(output.finished_recving or ())
        if sent := output.finished_sending:
            output.finished_sending = {name for name in sent if name not in self._abandoned}
