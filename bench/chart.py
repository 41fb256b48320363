"""The charts of the README and of docs/performance.md."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = ("#cf222e", "#9a6700", "#0969da")
_GREYS = ("#d0d7de", "#afb8c1", "#8c959f", "#6e7781", "#424a53")  # for the splits of six engines


def draw_gaps(runs: Mapping[str, Sequence[Sequence[float]]], path: Path) -> None:
    """For each set-up, the times of each stream's tokens."""
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    plots = figure.subplots(1, len(runs), sharex=True, sharey=True)
    for plot, (name, streams), colour in zip(plots, runs.items(), _COLOURS, strict=False):
        began = min(times[0] for times in streams)
        gaps = [(now - began, now - then) for times in streams for then, now in pairwise(times)]
        plot.vlines([at for at, _ in gaps], 0, [gap for _, gap in gaps], colour, linewidth=1)
        plot.set(title=name, xlabel="Seconds")
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set(ylabel="Wait for a token, s", ylim=(0, None))
    figure.savefig(path, dpi=150)


def draw_goodput(rates: Mapping[str, Mapping[str, Mapping[str, float]]], path: Path) -> None:
    """By the kind of engine, the mix and the layout: plain engines first, and Baton last."""
    figure = Figure(figsize=(9, 0.6 + 2.1 * len(rates)), layout="constrained")
    plots = figure.subplots(len(rates), squeeze=False)[:, 0]
    colours = (_COLOURS[0], *_GREYS, _COLOURS[-1])
    for plot, (kind, by_mix) in zip(plots, rates.items(), strict=True):
        for at, by_layout in enumerate(by_mix.values()):
            best = max(list(by_layout.values())[:-1]) or by_layout["Baton"]
            places = [at + (number - 3) / 8.5 for number in range(len(colours))]
            heights = [rate / best for rate in by_layout.values()]
            bars = plot.bar(places, heights, 1 / 9, color=colours, label=list(by_layout))
            plot.text(places[-1], heights[-1], f"{heights[-1]:.2f}", ha="center", va="bottom")
        plot.axhline(1, color=_GREYS[2], linewidth=0.7, linestyle=":")
        plot.set_xticks(range(len(by_mix)), list(by_mix))
        plot.set_title(f"Six simulated {kind.upper()} engines", loc="left", fontsize=10)
        plot.set(ylabel="Goodput / best fixed", ymargin=0.12)
        plot.spines[["top", "right"]].set_visible(False)
    names = [f"split {name}" if ":" in name else name for name in by_layout]
    figure.legend(bars, names, loc="outside lower center", ncols=len(names), frameon=False)
    figure.savefig(path, dpi=150)
