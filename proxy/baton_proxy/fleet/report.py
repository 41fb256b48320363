"""Parses an engine's `/metrics` into the figures that routing uses."""

import functools
import math
import re
from collections import defaultdict
from collections.abc import Mapping
from typing import Any, NamedTuple

import msgspec
from prometheus_client.parser import text_string_to_metric_families

from baton_connector.wire.address import Address
from baton_connector.wire.traits import Traits

# The library's parser takes tens of milliseconds over vLLM's page, so it gets only these lines'
# labels, and each set of them once.
_SAMPLE = re.compile(
    rb"\nvllm:(num_requests_running|num_requests_waiting|num_requests_waiting_by_reason"
    rb"|kv_cache_usage_perc|cache_config_info|prompt_tokens_by_source_total"
    rb"|generation_tokens_total|baton_slots|baton_traits|baton_control|baton_peer_loads_total"
    rb"|baton_role|baton_card|baton_stopping|baton_link_bytes_total|baton_link_seconds_total"
    rb"|baton_adapter|engine_sleep_state)"
    rb"(\{.*\})? +(\S+)"
)
_CONNECTORS = {b"\nvllm:baton_": "BatonConnector", b"\nvllm:nixl_": "NixlConnector"}
_LOAD = ("num_requests_running", "num_requests_waiting", "kv_cache_usage_perc")
_Samples = list[tuple[Mapping[str, str], float]]


class Report(NamedTuple):
    """One scrape of an engine. None marks a missing figure."""

    running: int = 0
    waiting: int = 0
    blocked: int = 0  # of those waiting, the ones that lack a slot or memory
    slots: int | None = None
    rank: int = 0  # among the data-parallel ranks of its deployment, on all machines
    kv_usage: float | None = None  # 0 to 1
    cache_tokens: int | None = None
    block_tokens: int | None = None
    caches_prefixes: bool = True
    stored_tokens: float = 0.0  # ever stored in its cache, for any client
    traits: Traits | None = None
    owes_traits: bool = False  # it will publish them with its first step
    peer_loads: Mapping[tuple[str, str], float] = {}  # by prefill engine's address and outcome
    connectors: frozenset[str] = frozenset()  # those that show in its metrics
    controls: tuple[Address, ...] = ()  # where it releases leases, once it has taken a step
    output_tokens: float | None = None  # ever, for any client
    kv_role: str | None = None  # as BatonConnector was started
    signed_addresses: tuple[str, ...] = ()  # for other engines to fetch from its cache
    links: Mapping[str, tuple[float, float]] = {}  # bytes loaded and their seconds, by peer
    is_stopping: bool = False  # it has had SIGTERM, and only finishes what it has
    says_it_caches: bool = False
    is_asleep: bool | None = None
    adapters: Mapping[str, str] = {}  # the digests of their weights, by name


def read_reports(page: bytes) -> list[Report]:
    """Parse a metrics page into a report for each data-parallel rank, if it has load figures."""
    samples, connectors = _read_samples(page)
    ranks = sorted({_count(labels, "engine") for name in _LOAD for labels, _ in samples[name]})
    if len(ranks) < 2:
        return [_report(samples, connectors, rank, 1) for rank in ranks]
    by_rank = {str(rank): defaultdict[str, _Samples](list) for rank in ranks}
    for name, series in samples.items():
        for sample in series:
            own = by_rank.get(sample[0].get("engine", ""))
            for table in by_rank.values() if own is None else [own]:
                table[name].append(sample)
    return [_report(own, connectors, int(rank), len(ranks)) for rank, own in by_rank.items()]


def read_report(page: bytes) -> Report | None:
    """Return the report of a server's first rank."""
    return next(iter(read_reports(page)), None)


def _read_samples(page: bytes) -> tuple[defaultdict[str, _Samples], frozenset[str]]:
    samples: defaultdict[str, _Samples] = defaultdict(list)
    page = b"\n" + page
    for name, labels, text in _SAMPLE.findall(page):
        try:
            if math.isfinite(value := float(text)) and value >= 0:
                samples[name.decode()].append((_labels(labels), value))
        except (ValueError, IndexError):  # the second is the library's, for broken labels
            continue
    return samples, frozenset(name for sign, name in _CONNECTORS.items() if sign in page)


def _report(
    samples: defaultdict[str, _Samples], connectors: frozenset[str], rank: int, ranks: int
) -> Report:
    def total(name: str, **wanted: str) -> int:
        return round(sum(v for labels, v in samples[name] if wanted.items() <= labels.items()))

    def current(name: str) -> list[Mapping[str, str]]:
        """Return the label sets of an info gauge that are in force, which are not at 0."""
        return [labels for labels, is_new in samples[name] if is_new]

    waiting, by_reason = total("num_requests_waiting"), "num_requests_waiting_by_reason"
    usages = [value for _, value in samples["kv_cache_usage_perc"]]
    config = next((labels for labels, _ in samples["cache_config_info"]), {})
    by_source = "prompt_tokens_by_source_total"
    new_tokens = total(by_source) - total(by_source, source="local_cache_hit")
    generated = total("generation_tokens_total")
    link_bytes = _sums(samples["baton_link_bytes_total"], "peer")
    link_secs = _sums(samples["baton_link_seconds_total"], "peer")
    traits = [_traits(labels.get("traits", "")) for labels in current("baton_traits")]
    awake = [
        v for labels, v in samples["engine_sleep_state"] if labels.get("sleep_state") == "awake"
    ]
    return Report(
        running=total("num_requests_running"),
        waiting=waiting,
        blocked=total(by_reason, reason="capacity") if samples[by_reason] else waiting,
        slots=total("baton_slots") or None,
        rank=rank,
        kv_usage=sum(usages) / len(usages) if usages else None,
        cache_tokens=_cache_tokens(config, ranks),
        block_tokens=_count(config, "block_size") or None,
        caches_prefixes=config.get("enable_prefix_caching") != "False",
        stored_tokens=new_tokens + generated,
        output_tokens=generated if samples["generation_tokens_total"] else None,
        kv_role=next((labels.get("kv_role") for labels, _ in samples["baton_role"]), None),
        traits=next(iter(traits), None),
        owes_traits=bool(samples["baton_slots"]) and not traits,
        peer_loads=_sums(samples["baton_peer_loads_total"], "peer", "outcome"),
        signed_addresses=tuple(labels.get("card", "") for labels in current("baton_card")),
        links={peer[0]: (each, link_secs.get(peer, 0.0)) for peer, each in link_bytes.items()},
        is_stopping=total("baton_stopping") > 0,
        says_it_caches=config.get("enable_prefix_caching") == "True",
        is_asleep=not all(awake) if awake else None,
        adapters={e.get("name", ""): e.get("digest", "") for e in current("baton_adapter")},
        connectors=connectors,
        controls=tuple(
            Address(labels["host"], port)
            for labels, _ in samples["baton_control"]
            if labels.get("host") and 0 < (port := _count(labels, "port")) < 1 << 16
        ),
    )


def _sums(samples: _Samples, *names: str) -> dict[Any, float]:
    """Sum the samples, grouped by the values of the labels `names`."""
    sums: dict[tuple[str, ...], float] = {}
    for labels, value in samples:
        key = tuple(labels.get(name, "") for name in names)
        sums[key] = sums.get(key, 0.0) + value
    return sums


def _cache_tokens(config: Mapping[str, str], ranks: int) -> int | None:
    # The first allows for windows and state, and is one rank's. The blocks are all ranks'.
    blocks = _count(config, "num_gpu_blocks") // ranks
    return _count(config, "kv_cache_size_tokens") or blocks * _count(config, "block_size") or None


def _count(labels: Mapping[str, str], name: str) -> int:
    text = labels.get(name, "")
    return int(text) if text.isdecimal() else 0


@functools.lru_cache(maxsize=4096)
def _labels(text: bytes) -> Mapping[str, str]:
    (family,) = text_string_to_metric_families(f"sample{text.decode()} 0\n")
    return family.samples[0].labels


@functools.lru_cache(maxsize=1024)
def _traits(text: str) -> Traits | None:
    try:
        return msgspec.json.decode(text, type=Traits)
    except msgspec.DecodeError:
        return None
