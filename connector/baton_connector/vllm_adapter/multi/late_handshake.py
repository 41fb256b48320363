"""In the scheduler: the ranks' handshakes, when vLLM has carried another connector's instead."""

from vllm.v1.request import Request

from baton_connector.vllm_adapter.metadata import Handshake, Rank


class LateHandshake:
    """Collects handshakes from the first steps' reports, and holds requests until all have come."""

    def __init__(self, num_ranks: int) -> None:
        self._num_ranks = num_ranks
        self.ranks: dict[Rank, Handshake] = {}
        self.requests: list[Request] = []

    def is_complete(self) -> bool:
        return len(self.ranks) == self._num_ranks
