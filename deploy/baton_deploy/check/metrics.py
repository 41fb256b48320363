"""What an engine's `/metrics` says about transfers and blocks."""

import math
import re
from collections import Counter, defaultdict
from typing import NamedTuple

from prometheus_client.parser import text_string_to_metric_families

from baton_proxy.fleet.report import Report, read_reports

# The library's parser is slow over vLLM's whole page.
_WANTED = re.compile(
    rb"^vllm:(?:baton_|nixl_\w+_(?:sum|count|total)|generation_tokens_total).*", re.MULTILINE
)


class Metrics(NamedTuple):
    """An engine's figures, summed over all its clients."""

    report: Report
    transfers: float
    transfer_secs: float
    received_bytes: float
    shm_bytes: float
    live_leases: float
    expired_leases: float
    generated_tokens: float
    early_bytes: float
    nixl_failures: float

    @property
    def is_idle(self) -> bool:
        return not (self.report.running or self.report.waiting or self.live_leases)

    def loads_since(self, earlier: "Metrics", peer: str) -> Counter[str]:
        """Count by outcome the tickets from one prefill engine that this engine has had since."""
        rises = {
            outcome: round(count - earlier.report.peer_loads.get((address, outcome), 0))
            for (address, outcome), count in self.report.peer_loads.items()
            if address == peer
        }
        return +Counter(rises)


def read_metrics(page: bytes, rank: int = 0) -> Metrics | None:
    """Parse a rank's `/metrics`. None without vLLM's figures, as under --disable-log-stats."""
    if rank >= len(reports := read_reports(page)):
        return None
    report, label = reports[rank], str(reports[rank].rank)
    sums: defaultdict[str, float] = defaultdict(float)
    for line in _WANTED.findall(page):
        try:
            (family,) = text_string_to_metric_families(line.decode())
            sample = family.samples[0]
            if math.isfinite(sample.value) and sample.labels.get("engine", label) == label:
                sums[sample.name.removeprefix("vllm:")] += sample.value
        except (ValueError, IndexError):  # the second is the library's, for broken labels
            continue
    return Metrics(
        report,
        transfers=sums["baton_transfer_seconds_count"] + sums["nixl_xfer_time_seconds_count"],
        transfer_secs=sums["baton_transfer_seconds_sum"] + sums["nixl_xfer_time_seconds_sum"],
        received_bytes=sums["baton_received_bytes_total"] + sums["nixl_bytes_transferred_sum"],
        shm_bytes=sums["baton_shm_bytes_total"],
        live_leases=sums["baton_live_leases"],
        expired_leases=sums["baton_expired_leases_total"] + sums["nixl_num_kv_expired_reqs_total"],
        generated_tokens=sums["generation_tokens_total"],
        early_bytes=sums["baton_early_bytes_total"],
        nixl_failures=sums["nixl_num_failed_transfers_total"],
    )
