"""Goodput without fixed roles, as a ratio to the best of plain engines and every fixed split.

`search` finds the rates in virtual time. The other parts play one case's traffic at the rate that
was found, and print the share of requests within both targets beside that of virtual time:
`live` through the real proxy, and `vendor` under vllm-rbln's scheduler. `death` kills an engine.
"""

import argparse
import functools
import multiprocessing
import os
import statistics
import subprocess
import sys
from collections.abc import Sequence
from itertools import product
from pathlib import Path
from typing import NamedTuple

import uvloop

from baton_proxy.simulation.asks import Ask, Result
from baton_proxy.simulation.cluster import Cluster, Layout
from bench import mixes
from bench.search import Case, make_case, simulate

MIXES = (*mixes.MIXES, "shifting")
_SHOWN_SIZE = 6  # the fleet of the chart, and of every part but the search
_DEATH_LOAD = 0.7  # of the best fixed split's goodput


class Found(NamedTuple):
    fixed: dict[Layout, float]
    baton: float

    def __str__(self) -> str:
        layout, best = max(self.fixed.items(), key=lambda item: item[1])
        ratio = f"{self.baton / best:.2f}" if best else "-"
        return f"{layout!s:>6}{best:8.2f}{self.baton:8.2f}{ratio:>7}"


def find(key: tuple[int, str, str | Path], by_mean: bool) -> Found:
    """The key's last part is the name of a mix, or else a trace."""
    size, kind, mix = key
    traffic = ("trace", mix) if isinstance(mix, Path) else (mix,)
    case = make_case(size, kind, *traffic)._replace(by_mean=by_mean)
    fixed = case.fixed(finds_all=size == _SHOWN_SIZE and not by_mean)
    return Found(fixed, case.goodput(Layout(both=size), max(fixed.values())))


def search(options: argparse.Namespace) -> None:
    names = {mix: mix for mix in options.mixes} | {path: path.stem for path in options.trace}
    width = max([12, *map(len, names.values())]) + 2
    heads = f"{'best fixed':>14}{'Baton':>8}{'ratio':>7}"
    print(" " * (22 + width) + heads)
    keys = list(product(options.sizes, options.kinds, names))
    finder = functools.partial(find, by_mean=options.by_mean)
    drawn: dict[str, dict[str, dict[str, float]]] = {}
    with multiprocessing.Pool() as pool:
        for (size, kind, mix), found in zip(keys, pool.imap(finder, keys), strict=True):
            print(f"{size:>3} {kind:<18}{names[mix]:<{width}}{found}", flush=True)
            if size == _SHOWN_SIZE:
                rates = drawn.setdefault(kind, {})[names[mix]] = {}
                for layout, rate in sorted(found.fixed.items()):
                    rates[str(layout)] = max(rate, rates.get(str(layout), 0.0))
                rates["Baton"] = found.baton
    if options.chart:
        from bench.chart import draw_goodput

        draw_goodput(drawn, options.chart)


def live(options: argparse.Namespace) -> None:
    from bench.live import play

    layout = Layout(both=_SHOWN_SIZE)
    for kind, mix in product(options.kinds, options.mixes):
        case, asks = _at_goodput(kind, mix)
        results = uvloop.run(play(layout, case.costs, case.targets, asks)).results
        _compare(f"{kind} {mix}, through the proxy", case, asks, results)


def vendor(options: argparse.Namespace) -> None:
    from tests.support import vendor

    if "STAND_IN_NPUS" not in os.environ:
        variables = {"VLLM_PLUGINS": "", "STAND_IN_NPUS": "RBLN-CR03"}
        variables |= {"VLLM_ALLOW_LONG_MAX_MODEL_LEN": "1", "VLLM_LOGGING_LEVEL": "ERROR"}
        command = [sys.executable, "-m", "bench.goodput", "vendor", "--mixes", *options.mixes]
        environment = vendor.environment(next(iter(vendor.RELEASES)), **variables)
        subprocess.run(command, env=environment, check=True)
        return
    from bench.vendor_steps import VendorStepped

    for mix in options.mixes:
        case, asks = _at_goodput("rbln", mix)
        cluster = Cluster(Layout(both=_SHOWN_SIZE), case.costs, case.targets, VendorStepped)
        results = simulate(cluster, asks)
        _compare(f"rbln {mix}, under the vendor's scheduler", case, asks, results)


def death(options: argparse.Namespace) -> None:
    from bench.live import play

    for kind in options.kinds:
        case = make_case(_SHOWN_SIZE, kind, "chat")
        split, rate = max(case.fixed(finds_all=False).items(), key=lambda item: item[1])
        asks = case.traffic(_DEATH_LOAD * rate, mixes.SHIFT_SECS)
        for layout in (split, Layout(both=_SHOWN_SIZE)):
            run = uvloop.run(play(layout, case.costs, case.targets, asks, mixes.SHIFT_SECS / 2))
            print(
                f"{kind} chat, {layout}: {run.cut_streams} streams lose their engine; the longest "
                f"gap is {max(each.longest_gap for each in run.results):.1f} s, and "
                f"{_share(case, run.results):.0%} of {len(asks)} meet both targets",
                flush=True,
            )


def _at_goodput(kind: str, mix: str) -> tuple[Case, list[Ask]]:
    case = make_case(_SHOWN_SIZE, kind, mix)
    rate = case.goodput(Layout(both=_SHOWN_SIZE), 0.9 * case.capacity())
    return case, case.traffic(rate, mixes.CYCLE_SECS)


def _compare(name: str, case: Case, asks: list[Ask], results: Sequence[Result]) -> None:
    virtual = simulate(Cluster(Layout(both=_SHOWN_SIZE), case.costs, case.targets), asks)
    shares = (_share(case, results), _share(case, virtual))
    print(f"{name}: {shares[0]:.1%} of {len(asks)}, and {shares[1]:.1%} simulated", flush=True)


def _share(case: Case, results: Sequence[Result]) -> float:
    return statistics.mean(each.meets(case.targets) for each in results)


def main() -> None:
    parts = {part.__name__: part for part in (search, live, vendor, death)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("part", nargs="?", choices=parts, default="search")
    parser.add_argument("--sizes", nargs="+", type=int, default=[2, 6, 32])
    parser.add_argument("--kinds", nargs="+", choices=mixes.KINDS, default=["rbln", "gpu"])
    parser.add_argument("--mixes", nargs="*", choices=MIXES, default=MIXES)
    parser.add_argument(
        "--trace",
        nargs="*",
        type=Path,
        default=[],
        help="more mixes: Mooncake's .jsonl or Azure's .csv",
    )
    parser.add_argument("--by-mean", action="store_true", help="judge a stream's mean gap")
    parser.add_argument("--chart", type=Path, help="draw the six engines' results to this file")
    options = parser.parse_args()
    parts[options.part](options)


if __name__ == "__main__":
    main()
