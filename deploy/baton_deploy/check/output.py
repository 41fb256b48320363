"""Formats the results as tables or JSON, without any terminal escapes that servers sent."""

import json
import shlex
import textwrap
from collections.abc import Iterator, Sequence

import click
import msgspec

from baton_deploy.check.findings import (
    EngineResult,
    PairResult,
    ProxyResult,
    Results,
    SizeResult,
    Status,
    Subject,
)
from baton_proxy.settings import Targets
from baton_proxy.simulation.profile import Profile
from baton_proxy.telemetry.words import duration, out_of_reach

_WIDTH = 100
_WORDS = {Status.PASS: "ok", Status.WARN: "WARN", Status.FAIL: "FAIL"}
_COLOURS = {"ok": "green", "WARN": "yellow", "FAIL": "red"}
_NOT_RUN = "-"


def as_json(results: Results) -> str:
    # The standard library's, which leaves nothing but printable ASCII in a string.
    return json.dumps({"ok": results.is_ok, **msgspec.to_builtins(results)}, indent=2)


def as_text(results: Results) -> str:
    parts = [*_tables(results), *_problems(results)]
    if results.size and results.size.costs:
        parts.append(_costs(results.size, results.size.costs))
    parts.append(_verdict(results))
    return "\n\n".join(parts)


def printable(text: str) -> str:
    return "".join(char if char.isprintable() else " " for char in text)


def _tables(results: Results) -> Iterator[str]:
    if proxy := results.proxy:
        checks: tuple[str, ...] = ("reach", "pools", "split")
        yield table(("proxy", *checks), [(proxy.url, *_marks(proxy, checks))])
    if results.engines:
        checks = ("reach", "connector")
        rows = [(each.url, each.role, *_marks(each, checks)) for each in results.engines]
        yield table(("engine", "role", *checks), rows)
    if results.pairs:
        checks = ("layout", "kv", "answers", "overlap", "blocks")
        rows = [(p.prefill, p.decode, *_marks(p, checks), *_figures(p)) for p in results.pairs]
        pairs = table(("prefill", "decode", *checks, "gap", "GB/s"), rows)
        is_mixed = any(pair.speed and pair.speed.is_mixed for pair in results.pairs)
        yield pairs + ("\n* together with other clients' transfers" if is_mixed else "")


def _marks(subject: Subject, checks: Sequence[str]) -> list[str]:
    words = {finding.check: _WORDS[finding.status] for finding in subject.checks}
    return [words.get(check, _NOT_RUN) for check in checks]


def _figures(pair: PairResult) -> tuple[str, str]:
    gap = _NOT_RUN if pair.gap is None else f"{pair.gap:.4f}"
    if (speed := pair.speed) is None:
        return gap, _NOT_RUN
    return gap, f"{speed.gb_per_sec:.3g}{'*' * speed.is_mixed} {speed.transport}"


def table(head: Sequence[str], rows: Sequence[Sequence[str]]) -> str:
    lines = [[name if name == "GB/s" else name.upper() for name in head]]
    lines += [[printable(cell) for cell in row] for row in rows]
    widths = [max(map(len, column)) for column in zip(*lines, strict=True)]
    return "\n".join(
        "  ".join(
            _coloured(cell) + " " * (width - len(cell))
            for cell, width in zip(line, widths, strict=True)
        ).rstrip()
        for line in lines
    )


def _coloured(word: str) -> str:
    return click.style(word, fg=_COLOURS[word]) if word in _COLOURS else word


def _problems(results: Results) -> Iterator[str]:
    for subject in results.subjects:
        for finding in subject.checks:
            if finding.status is not Status.PASS:
                title = printable(f"{_name(subject)}: {finding.check} ({finding.cause})")
                yield "\n".join(
                    (
                        f"{_coloured(_WORDS[finding.status])}  {title}",
                        paragraph("  Cause: ", f"{finding.detail.rstrip('.')}."),
                        paragraph("  Fix:   ", f"{finding.fix}."),
                    )
                )


def _name(subject: Subject) -> str:
    if isinstance(subject, ProxyResult):
        return f"proxy {subject.url}"
    if isinstance(subject, EngineResult):
        return f"{subject.role.replace('both', 'two-way')} engine {subject.url}"
    if isinstance(subject, SizeResult):
        return f"engine {subject.engine}"
    assert isinstance(subject, PairResult)
    return f"{subject.prefill} -> {subject.decode}"


def paragraph(label: str, text: str) -> str:
    return textwrap.fill(
        " ".join(printable(text).split()),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,  # flags and URLs stay whole, to be copied
    )


def _costs(size: SizeResult, profile: Profile) -> str:
    costs, batch = profile.costs(), size.concurrency or 1
    idle = Targets(costs.prefill_secs(size.prompt_tokens), costs.step + costs.stream)
    prompts = f"a prompt of {size.prompt_tokens:,} tokens"
    stalls = "for one chunk at a time" if profile.mixes_steps else "until it has ended"
    lines = [
        printable(f"The costs of {size.engine}:"),
        f"  The prefill of {prompts} takes {duration(idle.first_token_secs)}.",
        f"  A prefill stalls the engine's streams {stalls}.",
        f"  A decode step takes {duration(idle.token_gap_secs)} for one request, and "
        f"{duration(costs.step + batch * costs.stream)} for {batch}.",
    ]
    if problem := out_of_reach(Targets(), idle, prompts):
        lines.append(paragraph("  ", f"The default targets are too tight. {problem}"))
    if size.file:
        command = printable(f"baton plan TRAFFIC --costs {shlex.quote(size.file)}")
        lines.append(f"To learn how many engines you need, run: {command}")
    return "\n".join(lines)


def _verdict(results: Results) -> str:
    statuses = [finding.status for subject in results.subjects for finding in subject.checks]
    passed, warned, failed = (statuses.count(status) for status in Status)
    return (
        f"{'OK' if results.is_ok else 'FAILED'}: {passed} passed, {warned} warned, {failed} failed."
    )
