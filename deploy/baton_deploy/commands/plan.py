"""The flags of `baton plan`, and where it gets the engines' costs and the targets."""

import importlib.util
import json
import math
import re
import sys
import time
from pathlib import Path
from typing import Any

import click
import msgspec
from msgspec.structs import astuple, replace

from baton_deploy.check.output import printable
from baton_deploy.check.sizing import read_profile
from baton_deploy.commands.access import admin_options
from baton_deploy.commands.admin import Admin
from baton_deploy.commands.options import File, Text, option
from baton_deploy.plan import output, traces
from baton_deploy.plan.planning import MOST_REQUESTS, make_plan
from baton_deploy.plan.traffic import TrafficError
from baton_proxy.settings import Targets
from baton_proxy.simulation.profile import Profile

_CHART_KINDS = (".png", ".svg", ".pdf")
_MOST_RATE = 1e6
_TELL_SECS = 2.0


class _Targets(msgspec.Struct):
    first_token_secs: float
    token_gap_secs: float


class _Model(msgspec.Struct):
    targets: _Targets
    costs: Profile | None = None


class _Status(msgspec.Struct):
    models: dict[str, _Model]


def _positive(context: click.Context, option: click.Parameter, value: float | None) -> float | None:
    if value is not None and not 1 / _MOST_RATE <= value <= _MOST_RATE:  # which refuses NaN
        raise click.BadParameter(f"{value:g} is not a number from 0.000001 to 1,000,000.")
    return value


def _lengths(context: click.Context, option: click.Parameter, typed: str | None) -> range | None:
    if typed is None:
        return None
    found = re.fullmatch(r"([0-9]{1,9})(?:[-\u2013]([0-9]{1,9}))?", re.sub(r"[\s_\"']", "", typed))
    least, most = (int(found[1]), int(found[2] or found[1])) if found else (0, 0)
    if not 1 <= least <= most <= traces.MOST_TOKENS:
        raise click.BadParameter(
            f"{typed!r} is not a number of tokens, like 2000, or a range, like 500-4000, between 1 "
            f"and {traces.MOST_TOKENS}."
        )
    return range(least, most + 1)


def _chart(context: click.Context, option: click.Parameter, path: Path | None) -> Path | None:
    if path is not None:
        if path.suffix.lower() not in _CHART_KINDS or not path.parent.is_dir():
            raise click.BadParameter(
                f"name a {', '.join(_CHART_KINDS)} file in a folder that exists."
            )
        if importlib.util.find_spec("matplotlib") is None:
            raise click.BadParameter("it needs matplotlib; install Baton with its `charts` extra.")
    return path


_number: dict[str, Any] = {"type": float, "callback": _positive, "metavar": "N"}
_tokens: dict[str, Any] = {"type": Text(), "callback": _lengths, "metavar": "N[-N]"}


@click.command()
@click.argument("files", nargs=-1, type=File(), metavar="[TRAFFIC]...")
@click.option(
    "--proxy", "proxy_url", type=Text(), metavar="URL", help="Take its costs and targets."
)
@click.option("--costs", type=File(), help="Or take the costs that `baton check --size` has saved.")
@click.option("--model", type=Text(), default="", help="The model, if the proxy has several.")
@option("first_token_target_ms", help="Plan for this TTFT target.", **_number)
@option("token_gap_target_ms", help="Plan for this ITL target.", **_number)
@click.option("--slots", type=click.IntRange(1, 1 << 16), help="Plan for this --max-num-seqs.")
@click.option("--scale", help="Plan for so many times the users.", **_number)
@click.option("--rate", help="Plan for so many requests a second.", **_number)
@click.option("--prompt-tokens", help="The prompts' length, without TRAFFIC.", **_tokens)
@click.option("--answer-tokens", help="The answers' length, likewise.", **_tokens)
@click.option(
    "--requests",
    type=click.IntRange(100, 1_000_000),
    help="How many requests a simulation plays; by default 1,000 to 3,000. More take longer.",
)
@click.option("--chart", type=File(), callback=_chart, help="Draw the goodputs to this file.")
@click.option("--json", "as_json", is_flag=True, help="Print JSON in place of a table.")
@admin_options
def plan(files: tuple[Path, ...], chart: Path | None, as_json: bool, **values: Any) -> None:
    """Find how many engines some traffic needs, by simulating Baton's scheduler and the engines.

    TRAFFIC is an access log, or a trace in the format of Mooncake, Azure or WEKA. Without it, give
    --rate, --prompt-tokens and --answer-tokens. Exits with 1 if no fleet meets the targets.
    """
    rate, sizes = values["rate"], (values["prompt_tokens"], values["answer_tokens"])
    if any(sizes) if files else not (rate and all(sizes)):
        raise click.UsageError(
            "give either a file of traffic, or --rate with --prompt-tokens and --answer-tokens"
        )
    if files and rate and values["scale"]:
        raise click.UsageError("give --rate or --scale, but not both")
    profile, usual = _engines(values)
    profile = replace(profile, slots=values["slots"] or profile.slots)
    given = values["first_token_target_ms"], values["token_gap_target_ms"]
    targets = Targets(*(ms / 1000 if ms else secs for ms, secs in zip(given, usual, strict=True)))
    tell, requests = _Progress(), values["requests"]

    def scale_of(own_rate: float) -> float:
        return float((rate / own_rate if rate else 1) * (values["scale"] or 1))

    try:
        tell("Reading the traffic")
        trace = (
            traces.read(files, profile.models)
            if files
            else traces.made_up(rate, *sizes, requests or MOST_REQUESTS)
        )
        found = make_plan(trace, profile, targets, scale_of, requests, tell)
    except TrafficError as error:
        raise click.ClickException(printable(f"{error}.")) from None
    text = json.dumps(msgspec.to_builtins(found), indent=2) if as_json else output.as_text(found)
    click.echo(text)
    try:
        if chart and found.goodput:
            output.draw(found, chart)
    except OSError as error:
        raise click.ClickException(printable(f"Cannot write {chart}: {error.strerror}.")) from None
    sys.exit(1 if found.engines is None else 0)


def _engines(values: dict[str, Any]) -> tuple[Profile, Targets]:
    """Return the costs and the targets. Of the proxy, a file of costs leaves only the targets."""
    try:
        saved = read_profile(values["costs"]) if values["costs"] else None
    except ValueError as error:
        raise click.ClickException(printable(f"{error}.")) from None
    if values["proxy_url"] is None:
        if saved is None:
            raise click.UsageError(
                "give a running proxy with --proxy URL, or the file that `baton check --size` has "
                "saved with --costs FILE"
            )
        return saved, Targets()
    models = Admin(values).call("GET", "/status", _Status).models
    wanted = values["model"].strip("\"'").casefold()
    names = [name for name in models if wanted in ("", name.casefold())]
    if len(names) != 1:
        served = ", ".join(filter(None, models)) or "no model yet"
        raise click.UsageError(printable(f"the proxy serves {served}; choose one with --model"))
    if (profile := saved or models[names[0]].costs) is None:
        raise click.ClickException(
            "The proxy has not timed its engines yet. Send it a few dozen streams like your usual "
            "ones, or time an engine with `baton check --size` and give its file with --costs."
        )
    return profile, Targets(*astuple(models[names[0]].targets))


class _Progress:
    """Reports on standard error, every few seconds in each process."""

    def __init__(self) -> None:
        self._began, self._told_at = time.monotonic(), -math.inf

    def __call__(self, text: str) -> None:
        if (now := time.monotonic()) > self._told_at + _TELL_SECS:
            self._told_at = now
            click.echo(f"[{now - self._began:3.0f} s] {text}", err=True)
