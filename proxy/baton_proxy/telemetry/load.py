"""Publishes the cluster's load as one vLLM server would, for a gateway that balances by it."""

from collections import Counter, defaultdict
from collections.abc import Callable, Iterator

from prometheus_client.core import GaugeMetricFamily
from prometheus_client.registry import Collector

from baton_proxy.fleet.engine import Engine, Role
from baton_proxy.fleet.registry import Fleet, ModelPool


class Load(Collector):
    """The three gauges that the Gateway API's inference extension reads, for each model."""

    def __init__(self, fleet: Fleet, queued_for: Callable[[ModelPool], int]) -> None:
        self._fleet, self._queued_for = fleet, queued_for

    def collect(self) -> Iterator[GaugeMetricFamily]:
        waiting, running, usage = families = [
            GaugeMetricFamily(f"vllm:{name}", text, labels=["model_name"])
            for name, text in (
                ("num_requests_waiting", "Requests that wait, in a proxy or in an engine."),
                ("num_requests_running", "Requests in prefill or decode."),
                ("kv_cache_usage_perc", "The share of the decoding engines' KV memory in use."),
            )
        ]
        queues, engines = Counter[str](), defaultdict[str, dict[Engine, None]](dict)
        for (model, pool), members in self._fleet.model_pools().items():
            queues[model] += self._queued_for((model, pool))
            engines[model].update(dict.fromkeys(each for each in members if each.is_healthy))
        for model, own in engines.items():
            # A split request has a seat in both pools, and counts where it is answered.
            answering = [each for each in own if each.role is Role.DECODE] or own
            seats = sum(each.loads[each.role] + each.work.others for each in answering)
            blocked = min(seats, sum(each.work.report.blocked for each in own if each.work.report))
            shares = [r.kv_usage or 0.0 for each in answering if (r := each.work.report)]
            waiting.add_metric([model], queues[model] + blocked)
            running.add_metric([model], seats - blocked)
            usage.add_metric([model], sum(shares) / max(1, len(shares)))
        yield from families
