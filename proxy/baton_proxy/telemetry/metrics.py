"""The proxy's Prometheus metrics. No label holds text that a client chose."""

from collections.abc import Iterator

from prometheus_client import CollectorRegistry, Counter, Gauge, Histogram, ProcessCollector
from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_proxy.fleet.registry import Fleet

_BUCKETS_SECS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)


class Metrics:
    def __init__(self, fleet: Fleet) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        registry.register(_EngineCollector(fleet))
        self.requests = Counter(
            "baton_requests", "Requests that ended.", ["route", "outcome"], registry=registry
        )
        self.unsplit = Counter(
            "baton_unsplit_requests", "Requests run whole.", ["reason"], registry=registry
        )
        self.retries = Counter(
            "baton_retries", "Requests begun again after an engine failed.", registry=registry
        )
        self.refused_retries = Counter(
            "baton_refused_retries", "Retries that the budget did not allow.", registry=registry
        )
        self.resumes = Counter(
            "baton_stream_resumes", "Streams that lost their engine.", ["how"], registry=registry
        )
        for how in ("replayed", "continued", "failed"):
            self.resumes.labels(how)  # `rate` misses the first count of a series that was absent
        self.quarantined = Counter(
            "baton_quarantined_requests", "Requests refused as fatal to engines.", registry=registry
        )
        self.releases = Counter(
            "baton_released_leases", "Releases sent for untaken leases.", registry=registry
        )
        self.queued = Gauge(
            "baton_queued_requests", "Requests that wait for room.", registry=registry
        )
        self.refusals = Counter(
            "baton_queue_refusals", "Requests that got a 429.", ["reason"], registry=registry
        )
        for reason in ("full", "overload", "deadline"):
            self.refusals.labels(reason)
        phases = Histogram(
            "baton_phase_seconds",
            "Time that requests spent in a phase.",
            ["phase"],
            buckets=_BUCKETS_SECS,
            registry=registry,
        )
        names = ("queue", "prefill_leg", "decode_leg", "relay")
        self.phases = {name: phases.labels(name) for name in names}


class _EngineCollector(Collector):
    """Reads the fleet at each scrape, so that requests pay nothing for these series."""

    def __init__(self, fleet: Fleet) -> None:
        self._fleet = fleet

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["role", "url"]
        healthy = GaugeMetricFamily("baton_engine_healthy", "1 if it gets legs.", labels=labels)
        load = GaugeMetricFamily("baton_engine_load", "Requests placed on it.", labels=labels)
        for engine in self._fleet:
            healthy.add_metric([engine.role.value, engine.url], engine.takes_requests)
            load.add_metric([engine.role.value, engine.url], engine.load)
        yield healthy
        yield load
