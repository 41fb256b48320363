"""Times a new cluster's engines: whether they can meet the targets, and what splitting gains."""

import shutil
from collections.abc import Iterator
from itertools import pairwise

import click

from baton_deploy.check.calls import Server, new_client
from baton_deploy.check.engine import Engine
from baton_deploy.check.findings import Fault
from baton_deploy.check.output import paragraph
from baton_deploy.check.sizing import Timer
from baton_deploy.check.stalls import Stall, time_stall
from baton_proxy.app import Proxy
from baton_proxy.fleet.engine import Role
from baton_proxy.settings import Targets
from baton_proxy.telemetry.words import duration, out_of_reach

_TIMEOUT_SECS = 600.0
_SHORT_TOKENS, _TIMED_TOKENS, _USUAL_TOKENS, _STEPS = 8, 250, 1000, 8
_RACE_SECS, _MOST_RACE_TOKENS = 5.0, 32_768  # of the long prompt's prefill
_MOST_COLUMNS = 96


async def try_engines(proxy: Proxy, url: str, races: bool) -> None:
    """Run the race if it is asked for, and name any target that even idle engines would miss."""
    if not (races or proxy.metrics.targets_apply()):
        return
    known = next(each for each in proxy.fleet if each.takes(Role.DECODE))
    model, keys = known.first_model or "", proxy.keys
    async with new_client(trust=False) as client:  # all of these servers are this command's own
        engine = Engine(
            Server(client, known.url, _TIMEOUT_SECS, keys.for_engines(), "", ""), known.role
        )
        try:
            await engine.check_reach()
            timer = Timer(engine, model)
            step_secs = await timer.step_secs(1, _SHORT_TOKENS, _STEPS)
            tokens = min(_TIMED_TOKENS, timer.context_tokens - 1)
            first_secs = await timer.prefill_secs(tokens, rounds=2)
            token_secs = max(first_secs - step_secs, first_secs / 10) / tokens
            if races:
                front = Server(client, url, _TIMEOUT_SECS, keys.for_clients(), "", "")
                await _race(timer, front, round(_RACE_SECS / token_secs))
        except Fault as fault:
            click.echo(paragraph("  ", f"The engines could not be timed: {fault.detail}.") + "\n")
            return
    tokens = min(_USUAL_TOKENS, timer.context_tokens - 1)
    idle = Targets(step_secs + tokens * token_secs, step_secs)
    targets = proxy.scheduler.world.targets(model)
    if problem := out_of_reach(targets, idle, f"a prompt of {tokens:,} tokens"):
        click.echo(paragraph("Note: ", problem) + "\n")


async def _race(timer: Timer, front: Server, tokens: int) -> None:
    tokens = max(_SHORT_TOKENS, min(tokens, _MOST_RACE_TOKENS, timer.context_tokens * 3 // 4))
    click.echo(
        f"A race: a prompt of {tokens:,} tokens arrives while an answer is being streamed.\n"
    )
    stalls = {}
    for name, server in (("Unsplit, on one engine", timer.engine.server), ("Through Baton", front)):
        prompts = await timer.prompt(_SHORT_TOKENS), await timer.prompt(tokens)
        stalls[name] = await time_stall(server, *prompts, timer.context_tokens - _SHORT_TOKENS)
    columns = min(shutil.get_terminal_size().columns, _MOST_COLUMNS) - 4
    click.echo("\n".join(drawing(stalls, max(20, columns))))


def drawing(stalls: dict[str, Stall], columns: int) -> Iterator[str]:
    """Draw the streams on one scale of time, with a mark in each column that has a token."""
    span_secs = max(
        max(each.times[-1], each.answered_at) - each.times[0] for each in stalls.values()
    )
    for name, stall in stalls.items():
        times = (*stall.times, stall.sent_at, stall.answered_at)
        *marks, sent, answered = (int((at - times[0]) / span_secs * (columns - 1)) for at in times)
        gaps = (
            " " * (later - earlier - 1) + "|"
            for earlier, later in pairwise(marks)
            if later > earlier
        )
        gap = click.style(duration(stall.longest_gap_secs), bold=True)
        yield f"  {name}: the stream's longest gap is {gap}"
        yield f"  |{''.join(gaps)}"
        yield f"  {' ' * sent}{'=' * max(1, answered - sent)}\n"
    yield f"  | is a token, and = is the long prompt. The width is {duration(span_secs)}.\n"
