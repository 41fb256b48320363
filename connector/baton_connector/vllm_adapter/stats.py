"""The connector's figures, on their way from the scheduler side to the engine's `/metrics`.

vLLM carries them as a plain dict of lists, to which each event appends one entry.
"""

import sys
from collections import defaultdict
from dataclasses import dataclass
from typing import Any

import msgspec
from prometheus_client import Counter, Gauge, Histogram
from vllm.config import VllmConfig
from vllm.distributed.kv_transfer.kv_connector.v1.metrics import (
    KVConnectorPromMetrics,
    KVConnectorStats,
)

from baton_connector.ledger.loads import Outcome
from baton_connector.vllm_adapter import internals
from baton_connector.wire.address import Address
from baton_connector.wire.failure import Reason
from baton_connector.wire.traits import Traits

_BUCKETS_SECS = (0.001, 0.0025, 0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30)
_MAX_PEER_SERIES = 1024  # prefill engines come and go, and an unsigned ticket can name any address
FETCH_OUTCOMES = ("loaded", "partial", "missed", "unneeded", "late", "slow", "failed")

Labels = tuple[object, ...]


@dataclass
class Stats(KVConnectorStats):
    def reset(self) -> None:
        self.data = {}

    def aggregate(self, other: KVConnectorStats) -> "Stats":
        for name, values in other.data.items():
            self.data.setdefault(name, []).extend(values)
        return self

    def reduce(self) -> dict[str, int | float]:
        return {
            "transfers": len(self.data.get("transfer_secs", ())),
            "received_bytes": sum(self.data.get("received_bytes", ())),
            "sent_bytes": sum(self.data.get("sent_bytes", ())),
            "recomputes": len(self.data.get("recomputes", ())),
            "expired_leases": sum(self.data.get("expired_leases", ())),
        }

    def is_empty(self) -> bool:
        return not self.data


class StatsRecorder:
    """Collects what happened since vLLM last asked."""

    def __init__(self) -> None:
        self._data: defaultdict[str, list[Any]] = defaultdict(list)
        self.has_new_weights = False  # so the engine should take a step, which publishes them

    def transfer(self, outcome: Outcome) -> None:
        self._data["received_bytes"].append(outcome.num_bytes)
        if outcome.shared_bytes:
            self._data["shm_bytes"].append(outcome.shared_bytes)
        if outcome.early_bytes:
            self._data["early_bytes"].append(outcome.early_bytes)
        self._data["transfer_secs"].append(outcome.secs)

    def sent(self, num_bytes: int) -> None:
        self._data["sent_bytes"].append(num_bytes)

    def recompute(self, reason: Reason) -> None:
        self._data["recomputes"].append(reason.value)

    def peer(self, address: Address, outcome: str) -> None:
        self._data["peers"].append((str(address), outcome))

    def link(self, address: Address, num_bytes: int, secs: float) -> None:
        self._data["links"].append((str(address), num_bytes, secs))

    def fetch(self, outcome: str, num_tokens: int) -> None:
        self._data["fetches"].append(outcome)
        self._data["fetched_tokens"].append(num_tokens)

    def lent(self, num_tokens: int) -> None:
        self._data["lent_tokens"].append(num_tokens)

    def signed_address(self, signed: str) -> None:
        self._data["cards"].append(signed)

    def stopping(self) -> None:
        self._data["stopping"].append(1)

    def traits(self, traits: Traits) -> None:
        self._data["traits"].append(msgspec.json.encode(traits).decode())

    def adapter(self, name: str, digest: str) -> None:
        self._data["adapters"].append((name, digest))
        self.has_new_weights = True

    def control(self, address: Address) -> None:
        self._data["controls"].append((address.host, str(address.port)))

    def leases(self, live: int, expired: int) -> None:
        self._data["live_leases"].append(live)
        self._data["expired_leases"].append(expired)

    def take(self) -> Stats | None:
        if not self._data:
            return None
        stats = Stats(dict(self._data))
        self._data.clear()
        return stats


class Metrics(KVConnectorPromMetrics):
    def __init__(
        self,
        vllm_config: VllmConfig,
        metric_types: dict[Any, Any],
        labelnames: list[str],
        per_engine_labelvalues: dict[int, list[object]],
    ) -> None:
        super().__init__(vllm_config, metric_types, labelnames, per_engine_labelvalues)

        def make(kind: type, name: str, text: str, *labels: str, **options: object) -> Any:
            return metric_types[kind](
                name=f"vllm:baton_{name}",
                documentation=text,
                labelnames=[*labelnames, *labels],
                **options,
            )

        self._counters = {
            "received_bytes": make(Counter, "received_bytes", "KV loaded by complete transfers."),
            "shm_bytes": make(Counter, "shm_bytes", "KV loaded through shared memory."),
            "early_bytes": make(Counter, "early_bytes", "KV loaded ahead of its prefill's end."),
            "sent_bytes": make(Counter, "sent_bytes", "KV served by complete reads."),
            "expired_leases": make(Counter, "expired_leases", "Leases that nobody released."),
            "fetched_tokens": make(Counter, "fetched_tokens", "Tokens fetched from peers."),
            "lent_tokens": make(Counter, "lent_tokens", "Cached tokens leased to peers."),
        }
        self._transfer_secs = make(
            Histogram, "transfer_seconds", "Time to load one prompt's KV.", buckets=_BUCKETS_SECS
        )
        self._live_leases = make(
            Gauge, "live_leases", "Leases that hold blocks.", multiprocess_mode="mostrecent"
        )
        self._recomputes = make(Counter, "recomputes", "Tickets that brought no KV.", "reason")
        self._peers = make(Counter, "peer_loads", "Tickets by prefill engine.", "peer", "outcome")
        self._link_bytes = make(Counter, "link_bytes", "KV loaded, by source engine.", "peer")
        self._link_secs = make(Counter, "link_seconds", "Time spent moving that KV.", "peer")
        self._peer_series: defaultdict[Any, dict[Labels, None]] = defaultdict(dict)  # oldest first
        self._fetches = make(Counter, "fetches", "Fetch hints, by outcome.", "outcome")
        self._stopping = make(Gauge, "stopping", "1 after SIGTERM.", multiprocess_mode="mostrecent")
        # Only the scheduler side knows these, so they appear with the engine's first step.
        self._traits = make(
            Gauge, "traits", "What peers must match.", "traits", multiprocess_mode="mostrecent"
        )
        self._controls = make(
            Gauge, "control", "The control port.", "host", "port", multiprocess_mode="mostrecent"
        )
        self._signed_addresses = make(
            Gauge, "card", "The signed address.", "card", multiprocess_mode="mostrecent"
        )
        self._adapters = make(
            Gauge, "adapter", "Adapter weights.", "name", "digest", multiprocess_mode="mostrecent"
        )
        self._latest: dict[tuple[Any, Labels], str] = {}
        if models := sys.modules.get("vllm.entrypoints.openai.models.serving"):
            internals.around(models.OpenAIServingModels, "unload_lora_adapter", self._unload)
        slots = make(Gauge, "slots", "Requests that run at once.", multiprocess_mode="mostrecent")
        role = make(Gauge, "role", "The KV role.", "kv_role", multiprocess_mode="mostrecent")
        # A series that starts at 0 shows its first rise to `rate()`.
        for engine in per_engine_labelvalues.values():
            slots.labels(*engine).set(vllm_config.scheduler_config.max_num_seqs)
            if (transfer := vllm_config.kv_transfer_config) is not None:
                role.labels(*engine, transfer.kv_role).set(1)
            for metric in (*self._counters.values(), self._transfer_secs, self._live_leases):
                metric.labels(*engine)
            for reason in Reason:
                self._recomputes.labels(*engine, reason.value)
            for outcome in FETCH_OUTCOMES:
                self._fetches.labels(*engine, outcome)

    def observe(self, transfer_stats_data: dict[str, Any], engine_idx: int = 0) -> None:
        engine, data = self.per_engine_labelvalues[engine_idx], transfer_stats_data
        for name, counter in self._counters.items():
            counter.labels(*engine).inc(sum(data.get(name, ())))
        for secs in data.get("transfer_secs", ()):
            self._transfer_secs.labels(*engine).observe(secs)
        for live in data.get("live_leases", ()):
            self._live_leases.labels(*engine).set(live)
        for reason in data.get("recomputes", ()):
            self._recomputes.labels(*engine, reason).inc()
        for outcome in data.get("fetches", ()):
            self._fetches.labels(*engine, outcome).inc()
        for peer, outcome in data.get("peers", ()):
            self._count_peer(self._peers, (*engine, peer, outcome))
        for peer, num_bytes, secs in data.get("links", ()):
            self._count_peer(self._link_bytes, (*engine, peer), num_bytes)
            self._count_peer(self._link_secs, (*engine, peer), secs)
        self._observe_state(data, tuple(engine))

    def _observe_state(self, data: dict[str, Any], engine: Labels) -> None:
        """Set the gauges that describe the engine to proxies."""
        for traits in data.get("traits", ()):
            self._replace(self._traits, engine, traits)
        for name, digest in data.get("adapters", ()):
            self._replace(self._adapters, (*engine, name), digest)
        for host, port in data.get("controls", ()):
            self._controls.labels(*engine, host, port).set(1)
        for signed in data.get("cards", ()):  # it changes when the secret does
            self._replace(self._signed_addresses, engine, signed)
        if data.get("stopping"):
            self._stopping.labels(*engine).set(1)

    async def _unload(self, unload: Any, models: Any, request: Any) -> Any:
        """Drop the series of an adapter as it is unloaded, which vLLM tells no core."""
        answer = await unload(models, request)
        for engine in self.per_engine_labelvalues.values():
            labels = (*engine, request.lora_name)
            if (digest := self._latest.pop((self._adapters, labels), None)) is not None:
                self._adapters.labels(*labels, digest).set(0)
                self._adapters.remove(*labels, digest)
        return answer

    def _replace(self, gauge: Any, labels: Labels, text: str) -> None:
        """Make `text` the last label. With several front ends the old series stays, at 0."""
        gauge.labels(*labels, text).set(1)
        if (old := self._latest.get((gauge, labels), text)) != text:
            gauge.labels(*labels, old).set(0)
            gauge.remove(*labels, old)
        self._latest[gauge, labels] = text

    def _count_peer(self, counter: Any, labels: Labels, amount: float = 1) -> None:
        counter.labels(*labels).inc(amount)
        series = self._peer_series[counter]
        series[labels] = series.pop(labels, None)
        if len(series) > _MAX_PEER_SERIES:
            del series[oldest := next(iter(series))]
            counter.remove(*oldest)
