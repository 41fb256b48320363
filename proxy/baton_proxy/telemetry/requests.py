"""Keeps this replica's open and last requests, and finds them by id."""

import re
from collections import deque
from collections.abc import Callable, Sequence
from itertools import islice
from typing import Any, TypeVar

import msgspec

from baton_proxy.telemetry import story
from baton_proxy.telemetry.access import Record
from baton_proxy.telemetry.words import listed

_T = TypeVar("_T")
Row = dict[str, Any]

_SHOWN, SHOWN_OPEN, _KEPT = 30, 10, 5000
# What vLLM puts around a request's id: its route's prefix, a prompt's number, and a random part.
_ANSWER_END = re.compile(r"(-\d+)?(-[0-9a-f]{8})?")
_PREFIXES = (
    *("chatcmpl-", "cmpl-", "resp_", "msg_", "embd-", "pooling-", "classify-", "score-"),
    *("rerank-", "transcribe-", "translate-", "tokenize-"),
)


class Requests(deque[Record]):
    """The requests that have ended, oldest first."""

    def __init__(self) -> None:
        super().__init__(maxlen=_KEPT)
        self.open: dict[object, Callable[[], Record]] = {}  # each gives its record so far

    def longest_open(self) -> list[Row]:
        return [_row(so_far()) for so_far in islice(self.open.values(), SHOWN_OPEN)]

    def find(self, text: str) -> list[Row]:
        """Return the last requests or, given an id, the open and last ones that it may mean."""
        if not text.strip():
            return [_row(each) for each in islice(reversed(self), _SHOWN)]
        records = [*(so_far() for so_far in reversed(self.open.values())), *reversed(self)]
        found, is_exact = best_matches(records, text, lambda each: each.request_id)
        rows = [_row(each) for each in found]
        if is_exact and (names := story.stalled_by(found[0], records)):
            prompts = f"prompt{'s' * (len(names) > 1)} of {listed(names)}"
            rows[0]["story"].append(f"During that pause, its engine was computing the {prompts}.")
        return rows


def best_matches(
    newest_first: Sequence[_T], text: str, id_of: Callable[[_T], str]
) -> tuple[list[_T], bool]:
    """Find the requests that have an id, or whose answer has it, and say if those were found.

    Otherwise return the requests whose ids contain it.
    """
    text, ids = text.strip().lower(), [(id_of(each).lower(), each) for each in newest_first]
    for typed in (text, text.strip("\"'`")):
        if found := [each for name, each in ids if typed and name == typed]:
            return found[:_SHOWN], True
    inner = next((typed.removeprefix(each) for each in _PREFIXES if typed.startswith(each)), "")
    names = [
        n for n, _ in ids if n and inner.startswith(n) and _ANSWER_END.fullmatch(inner, len(n))
    ]
    if longest := max(names, key=len, default=""):
        return [each for name, each in ids if name == longest][:_SHOWN], True
    return [each for name, each in ids if typed in name][:_SHOWN], False


def _row(record: Record) -> Row:
    words = {"summary": story.summary(record), "tone": story.tone(record)}
    return {**msgspec.to_builtins(record), **words, "story": story.story(record)}
