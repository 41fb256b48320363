"""Formats the results as tables or JSON, without any terminal escapes that servers sent."""

import json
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

_WIDTH = 100
_WORDS = {Status.PASS: "ok", Status.WARN: "WARN", Status.FAIL: "FAIL"}
_COLOURS = {"ok": "green", "WARN": "yellow", "FAIL": "red"}
_NOT_RUN = "-"


def as_json(results: Results) -> str:
    # The standard library's, which leaves nothing but printable ASCII in a string.
    return json.dumps({"ok": results.is_ok, **msgspec.to_builtins(results)}, indent=2)


def as_text(results: Results) -> str:
    parts = [*_tables(results), *_problems(results)]
    if results.size and results.size.advice:
        parts.append(_advice(results.size))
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
                        _paragraph("  Cause: ", f"{finding.detail.rstrip('.')}."),
                        _paragraph("  Fix:   ", f"{finding.fix}."),
                    )
                )


def _name(subject: Subject) -> str:
    if isinstance(subject, ProxyResult):
        return f"proxy {subject.url}"
    if isinstance(subject, EngineResult):
        return f"{subject.role.replace('both', 'two-way')} engine {subject.url}"
    assert isinstance(subject, PairResult | SizeResult)
    return f"{subject.prefill} -> {subject.decode}"


def _paragraph(label: str, text: str) -> str:
    return textwrap.fill(
        " ".join(printable(text).split()),
        _WIDTH,
        initial_indent=label,
        subsequent_indent=" " * len(label),
        break_long_words=False,
        break_on_hyphens=False,  # flags and URLs stay whole, to be copied
    )


def _advice(size: SizeResult) -> str:
    advice = size.advice
    assert advice is not None
    lines = [
        f"For prompts of {size.prompt_tokens:,} tokens and answers of {size.answer_tokens:,}:",
        f"  one prefill engine serves {advice.prefill_requests_per_sec:.3g} requests/s",
        f"  one decode engine serves {advice.decode_requests_per_sec:.3g} requests/s, "
        f"{size.concurrency} at once",
        f"  Run prefill and decode engines in the ratio {advice.ratio[0]}:{advice.ratio[1]}.",
        f"  The present {advice.engines[0]} and {advice.engines[1]} can serve "
        f"{advice.requests_per_sec:.3g} requests/s, and {advice.bottleneck} runs out first.",
    ]
    if size.slots and size.concurrency and size.concurrency < size.slots:
        lines.append(f"  The decode engine has {size.slots} slots, and may serve more when full.")
    return "\n".join(lines)


def _verdict(results: Results) -> str:
    statuses = [finding.status for subject in results.subjects for finding in subject.checks]
    passed, warned, failed = (statuses.count(status) for status in Status)
    return (
        f"{'OK' if results.is_ok else 'FAILED'}: {passed} passed, {warned} warned, {failed} failed."
    )
