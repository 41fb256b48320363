"""Puts figures into words, for the status page and the commands."""

from collections.abc import Sequence

from baton_proxy.settings import Targets

_MOST_NAMED = 3


def duration(secs: float) -> str:
    value, unit = (secs * 1000, "ms") if 0 < secs < 0.9995 else (secs, "s")
    return f"{float(f'{value:.3g}'):,.12g} {unit}"


def percent(share: float) -> str:
    """Round down, so that 100% means all."""
    return f"{int(share * 100 + 1e-9)}%"


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}{'s' * (count != 1)}"


def listed(names: Sequence[str]) -> str:
    if len(names) > _MOST_NAMED + 1:
        names = [*names[:_MOST_NAMED], f"{len(names) - _MOST_NAMED:,} more"]
    return " and ".join(filter(None, [", ".join(names[:-1]), *names[-1:]]))


def out_of_reach(targets: Targets, idle: Targets, prompts: str) -> str:
    """Say which targets even idle engines miss, and suggest others. Return "" if they miss none."""
    facts = (
        f"take {duration(idle.first_token_secs)} to begin {prompts}, which misses the TTFT",
        f"take {duration(idle.token_gap_secs)} for each token, which misses the ITL",
    )
    flags = ("--first-token-target-ms", "--token-gap-target-ms")
    missed = [
        (f"{fact} target of {duration(secs)}", f"{flag} {1000 * better:.0f}")
        for fact, flag, secs, better in zip(
            facts, flags, targets, targets.within_reach_of(idle), strict=True
        )
        if better != secs
    ]
    if not missed:
        return ""
    return (
        f"Even when idle, these engines {', and '.join(fact for fact, _ in missed)}. "
        f"More engines would not help. Try {' '.join(flag for _, flag in missed)}."
    )
