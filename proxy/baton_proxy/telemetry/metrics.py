"""The proxy's Prometheus metrics. No label holds text that a client chose."""

from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from itertools import product

from prometheus_client import CollectorRegistry, Counter, Gauge, ProcessCollector
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_proxy.fleet.engine import BOTH
from baton_proxy.fleet.pressure import Pressure, pressure
from baton_proxy.fleet.registry import Fleet, ModelPool
from baton_proxy.settings import Targets
from baton_proxy.teams.team import LIMITS, Teams
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.attainment import Attainment, Group
from baton_proxy.telemetry.counts import Counts
from baton_proxy.telemetry.histogram import Histogram, Histograms
from baton_proxy.telemetry.load import Load
from baton_proxy.telemetry.log_handler import BackgroundLogHandler
from baton_proxy.telemetry.teams import TeamUse

_BUCKETS_SECS = (0.005, 0.01, 0.025, 0.05, 0.1, 0.25, 0.5, 1, 2.5, 5, 10, 30, 60, 120, 300)
# Finer, for the times that people set objectives on.
_FINE_BUCKETS_SECS = (
    *(0.001, 0.0025, 0.005, 0.0075, 0.01, 0.015, 0.02, 0.03, 0.04, 0.05, 0.075, 0.1, 0.15, 0.2),
    *(0.3, 0.4, 0.5, 0.75, 1, 1.5, 2, 3, 4, 5, 7.5, 10, 15, 20, 30, 60, 120),
)


class Metrics:
    def __init__(self, fleet: Fleet, teams: Teams) -> None:
        self.registry = registry = CollectorRegistry()
        ProcessCollector(registry=registry)
        self._fleet = fleet
        self.queued_for: Callable[[ModelPool], int] = lambda pool: 0
        self.wanted: Callable[[], Mapping[ModelPool, int]] = dict
        self.load = Load(fleet, lambda pool: self.queued_for(pool))
        registry.register(self.load)
        registry.register(_EngineCollector(fleet, self))
        self.attainment = Attainment(Targets())
        self._has_targets = False
        registry.register(self.attainment)
        self.teams = TeamUse(teams, fleet)
        registry.register(self.teams)
        text = "1 if the latency targets were given, or there are engines without a fixed role."
        Gauge("baton_targets_apply", text, registry=registry).set_function(self.targets_apply)
        self._requests = self._counts("requests", "Requests that ended.", "route", "outcome")
        self._unsplit = self._counts("unsplit_requests", "Requests that were not split.", "reason")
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
            self.resumes.labels(how)
        text = "Tries to move a stream off an engine that leaves."
        self.moves = Counter("baton_stream_moves", text, ["outcome"], registry=registry)
        for outcome in ("moved", "stayed"):
            self.moves.labels(outcome)
        self.quarantined = Counter(
            "baton_quarantined_requests", "Requests refused as fatal to engines.", registry=registry
        )
        self.releases = Counter(
            "baton_released_leases", "Releases sent for untaken leases.", registry=registry
        )
        self.queued = Gauge(
            "baton_queued_requests", "Requests that wait for room.", registry=registry
        )
        text = "Replicas that this one is linked with, and itself."
        self.replicas = Gauge("baton_replicas", text, registry=registry)
        self.decides = Gauge("baton_decides", "1 if this replica decides.", registry=registry)
        self._refusals = self._counts("queue_refusals", "Requests that got a 429.", "reason")
        text = "Split requests, by whether their KV crossed, or why not."
        self._handovers = self._counts("handovers", text, "outcome")
        text = "Prompt tokens of prefill legs."
        self._prefill_tokens = self._counts("prefill_tokens", text, "source")
        text = "Prompt tokens, by where the engine that prefilled them had their KV from."
        self._prompt_tokens = self._counts("prompt_tokens", text, "source")
        names = ("queue", "prefill_leg", "decode_leg", "relay")
        self.phases = {name: Histogram(_BUCKETS_SECS) for name in names}
        text = "Time that requests spent in a phase."
        registry.register(Histograms("baton_phase_seconds", text, self.phases, "phase"))
        self._request_secs = self._timing("request", "End-to-end request latency.", _BUCKETS_SECS)
        self.first_token = self._timing("first_token", "Time to first token (TTFT).")
        self.handover = self._timing("handover", "From a prefill's end to its first token.")
        self.overlap = self._timing("overlap", "From a decode leg's start to its prefill's end.")
        self.token_gap = self._timing("token_gap", "Inter-token latency (ITL).")
        self.loop_lag = self._timing("loop_lag", "How late the event loop ran a timer.")
        self.body_bytes = Gauge(
            "baton_body_bytes", "Memory that large request bodies hold.", registry=registry
        )
        self.waiting_uploads = Gauge(
            "baton_waiting_uploads", "Uploads that wait for that memory.", registry=registry
        )
        registry.register(_LogCollector())

    def targets_apply(self) -> bool:
        return self._has_targets or BOTH in self._fleet.pools_in_use()

    def set_targets(self, given: Targets | None, has_others: bool) -> None:
        self._has_targets, self.attainment.targets = bool(given or has_others), given or Targets()

    def begin_at_zero(self, routes: Iterable[str], unsplit_reasons: Iterable[str]) -> None:
        """Create the known series at 0, since `rate` and alerts miss a new series' first count."""
        outcomes = ("ok", "client_error", "server_error", "client_left")
        for counts, keys in (
            (self._requests, product(routes, outcomes)),
            (self._unsplit, unsplit_reasons),
            (self._refusals, ("full", "overload", "deadline", "uploads", "engine", *LIMITS)),
            (self._handovers, ("crossed",)),
            (self._prefill_tokens, ("cached", "computed")),
            (self._prompt_tokens, ("cached", "fetched", "computed")),
        ):
            counts.update(dict.fromkeys(keys, 0))

    def note_prefill(self, tokens: int, cached: int | None) -> None:
        """Count a prefill's tokens from its engine's figures, which are 0 and None if absent."""
        if cached is not None and 0 <= cached <= tokens:
            self._prefill_tokens["cached"] += cached
            self._prefill_tokens["computed"] += tokens - cached

    def note_request(self, record: Record, group: Group | None) -> None:
        """Count an ended request, which has a `group` if it asked for a stream."""
        self._requests[record.route, record.outcome] += 1
        self._request_secs.observe(record.secs)
        if record.unsplit is not None:
            self._unsplit[record.unsplit] += 1
        if record.refusal is not None:
            self._refusals[record.refusal] += 1
        if record.computed_tokens is not None and record.cached_tokens is not None:
            fetched = min(record.fetched_tokens or 0, record.cached_tokens)
            self._prompt_tokens["cached"] += record.cached_tokens - fetched
            self._prompt_tokens["fetched"] += fetched
            self._prompt_tokens["computed"] += record.computed_tokens
        is_within_targets = None
        if group is not None and record.refusal not in LIMITS:
            is_within_targets = self.attainment.note(record, group)
        self.teams.note(record, is_within_targets)

    def note_handover(self, record: Record) -> None:
        outcome = "unproven" if record.kv_crossed is None else record.kv_reason
        self._handovers[outcome or "crossed"] += 1

    def pressures(self) -> dict[ModelPool, Pressure]:
        pools = self._fleet.model_pools().items()
        return {key: pressure(engines, key[1], self.queued_for(key)) for key, engines in pools}

    def _counts(self, name: str, text: str, *labels: str) -> Counts:
        self.registry.register(counts := Counts(f"baton_{name}", text, *labels))
        return counts

    def _timing(
        self, name: str, text: str, bounds: Sequence[float] = _FINE_BUCKETS_SECS
    ) -> Histogram:
        histogram = Histogram(bounds)
        self.registry.register(Histograms(f"baton_{name}_seconds", text, {"": histogram}))
        return histogram


class _LogCollector(Collector):
    def collect(self) -> Iterator[CounterMetricFamily]:
        text = "Log lines that were not read in time."
        count = BackgroundLogHandler.dropped_lines
        yield CounterMetricFamily("baton_dropped_log_lines", text, count)


class _EngineCollector(Collector):
    """Reads the fleet at each scrape, so that requests pay nothing for these series."""

    def __init__(self, fleet: Fleet, metrics: Metrics) -> None:
        self._fleet = fleet
        self._metrics = metrics

    def collect(self) -> Iterator[GaugeMetricFamily]:
        labels = ["model", "role", "url"]
        healthy = GaugeMetricFamily("baton_engine_healthy", "1 if it gets legs.", labels=labels)
        load = GaugeMetricFamily("baton_engine_load", "Requests placed on it.", labels=labels)
        for role, engine in self._fleet.members():
            values = [engine.first_model or "", role.value, engine.url]
            healthy.add_metric(values, engine.takes(role))
            load.add_metric(values, engine.own_load_in(role))
        yield healthy
        yield load
        pressures = self._metrics.pressures()
        for field, name, text in (
            ("engines", "engines", "Engines that take requests."),
            ("busy", "busy_ratio", "The share of a pool that is in use."),
            ("waiting", "waiting_requests", "Requests that more engines would start sooner."),
        ):
            family = GaugeMetricFamily(f"baton_pool_{name}", text, labels=["model", "role"])
            for (model, role), pool in pressures.items():
                family.add_metric([model, role.value], getattr(pool, field))
            yield family
        text = "Engines that the recent traffic needs to meet the latency targets."
        wanted = GaugeMetricFamily("baton_engines_wanted", text, labels=["model", "role"])
        for (model, role), count in self._metrics.wanted().items():
            wanted.add_metric([model, role.value], count)
        yield wanted
