"""The chart of docs/performance.md."""

from collections.abc import Mapping, Sequence
from itertools import pairwise
from pathlib import Path

from matplotlib.figure import Figure

_COLOURS = ("#cf222e", "#9a6700", "#0969da")


def draw_gaps(runs: Mapping[str, Sequence[Sequence[float]]], path: Path) -> None:
    """For each set-up, the times of each stream's tokens."""
    figure = Figure(figsize=(9, 2.9), layout="constrained")
    plots = figure.subplots(1, len(runs), sharex=True, sharey=True)
    for plot, (name, streams), colour in zip(plots, runs.items(), _COLOURS, strict=True):
        began = min(times[0] for times in streams)
        gaps = [(now - began, now - then) for times in streams for then, now in pairwise(times)]
        plot.vlines([at for at, _ in gaps], 0, [gap for _, gap in gaps], colour, linewidth=1)
        plot.set(title=name, xlabel="Seconds")
        plot.spines[["top", "right"]].set_visible(False)
    plots[0].set(ylabel="Wait for a token, s", ylim=(0, None))
    figure.savefig(path, dpi=150)
