"""Shows a plan as text or as a chart."""

import math
from pathlib import Path

from baton_deploy.check.output import paragraph, table
from baton_deploy.plan.planning import Plan, Size
from baton_proxy.telemetry.words import counted, duration

_LIMITS = {
    "prefill": "Prefill limits them, so faster prefills would help the most.",
    "decode": "Decode limits them, so faster decode steps would help the most.",
    "cache": "The cache limits them, so more KV memory would help the most.",
}
_LINES = (
    ("baton", "Baton", "#0969da"),
    ("split", "The best fixed split", "#6e7781"),
    ("plain", "Plain engines", "#cf222e"),
)


def as_text(plan: Plan) -> str:
    traffic, (ttft, itl) = plan.traffic, map(duration, plan.targets.values())
    cached = f", {traffic.cached_tokens:,} of them reusable," if traffic.cached_tokens else ""
    parts = [
        paragraph(
            "",
            f"The traffic is {_rate(traffic.requests_per_sec)} requests a second, with "
            f"{traffic.prompt_tokens:,} prompt tokens{cached} and {traffic.answer_tokens:,} answer "
            f"tokens on average. The targets are a TTFT of {ttft} and an ITL of {itl}.",
        ),
        *(paragraph("Note: ", note) for note in plan.notes),
    ]
    if plan.engines is None or plan.limit is None:
        return "\n\n".join([*parts, paragraph("", f"No fleet meets the targets. {plan.problem}")])
    rows = [_row(each, plan.engines) for each in plan.goodput]
    verdict = (
        f"This traffic needs {counted(plan.engines, 'engine')}, with which "
        f"{plan.within_targets:.0%} of requests meet both targets. {_LIMITS[plan.limit]}"
    )
    return "\n\n".join(
        [
            *parts,
            "Goodput, the most requests a second of which nine in ten meet both targets:",
            table(("engines", "Baton", "best fixed split", "plain engines", ""), rows),
            paragraph("", verdict),
        ]
    )


def draw(plan: Plan, path: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(7, 4), layout="constrained")
    plot, sizes = figure.subplots(), [each.engines for each in plan.goodput]
    for field, label, colour in _LINES:
        rates = [getattr(each, field) for each in plan.goodput]
        plot.plot(sizes, [math.nan if r is None else r for r in rates], "o-", c=colour, label=label)
    plot.axhline(
        plan.traffic.requests_per_sec, color="#1a7f37", linestyle=":", label="This traffic"
    )
    plot.set(xlabel="Engines", ylabel="Goodput, requests a second", xticks=sizes, ylim=(0, None))
    plot.spines[["top", "right"]].set_visible(False)
    plot.legend(frameon=False)
    figure.savefig(path, dpi=150)


def _row(size: Size, needed: int) -> tuple[str, ...]:
    split = "-"
    if size.split is not None and size.prefill_engines is not None:
        decodes = size.engines - size.prefill_engines
        split = f"{_rate(size.split)} ({size.prefill_engines} prefill, {decodes} decode)"
    mark = "<- needed" * (size.engines == needed)
    return str(size.engines), _rate(size.baton), split, _rate(size.plain), mark


def _rate(rate: float) -> str:
    return f"{rate:,.0f}" if rate >= 100 else f"{rate:.3g}"
