"""Reads traffic: Baton's access log, and traces in the formats of Mooncake, Azure and WEKA."""

import csv
import gzip
import random
import re
import zlib
from collections import Counter
from collections.abc import Collection, Iterable, Iterator, Sequence
from datetime import datetime
from itertools import accumulate, chain, count, cycle, pairwise
from pathlib import Path
from typing import Annotated, Any, NamedTuple

import msgspec
from msgspec import Meta, Struct

from baton_deploy.plan.traffic import Parts, Row, TrafficError, in_order
from baton_proxy.teams.team import LIMITS
from baton_proxy.telemetry.words import counted

MOST_TOKENS = 1 << 24
_Tokens = Annotated[int, Meta(ge=0, le=MOST_TOKENS)]
_Time = Annotated[float, Meta(ge=0, le=1e14)]

_MOONCAKE_BLOCK_TOKENS = 512
_AZURE_COLUMNS = ("timestamp", "contexttokens", "generatedtokens")
_AGENTS_SECS, _MOST_PAUSE_SECS = 3600.0, 300.0  # a user who is away for longer is not at work
_NEAR_TOKENS = 128  # by which a next turn's cached tokens may fall short of the last prompt
_QUOTED_CHARS = 60
# So many unreadable lines are passed over. More may all be of one kind, such as the long prompts.
_ODD_LINES, _ODD_SHARE = 5, 0.01


class Trace(NamedTuple):
    rows: list[Row]
    notes: list[str]
    is_steady: bool = False  # so that any part of it stands for the whole


class _Table(NamedTuple):
    delimiter: str
    width: int
    columns: list[int]  # the places of `_AZURE_COLUMNS`


class _Logged(Struct):
    time: _Time
    secs: _Time = 0.0
    model: str | None = None
    refusal: str | None = None
    priority: int | None = None
    first_token_secs: float | None = None
    prompt_tokens: _Tokens | None = None
    cached_tokens: _Tokens | None = None
    output_tokens: _Tokens | None = None


class _Mooncake(Struct):
    timestamp: _Time  # in milliseconds
    input_length: _Tokens
    output_length: _Tokens
    hash_ids: list[int] | None = None


class _Turn(Struct):
    t: _Time
    tokens: _Tokens = msgspec.field(default=0, name="in")
    out: _Tokens = 0
    hash_runs: list[tuple[int, int]] = []
    hash_ids: list[int] = []
    requests: "list[_Turn]" = []  # of a sub-agent, whose times count from its own


class _Conversation(Struct):
    requests: list[_Turn]
    block_size: Annotated[int, Meta(ge=1)] = 64
    tool_tokens: _Tokens = 0


_KINDS: dict[str, type[Struct]] = {  # by a key that only their lines have
    "route": _Logged,
    "input_length": _Mooncake,
    "requests": _Conversation,
}


def read(paths: Sequence[Path], models: Collection[str]) -> Trace:
    """Read files of one kind, such as the logs of several replicas. Raises `TrafficError`."""
    notes: list[str] = []
    records: list[Any] = [each for path in paths for each in _records(path, notes)]
    if len(kinds := {type(each) for each in records}) > 1:
        raise TrafficError("the traffic mixes several formats; give files of one kind")
    if _Logged in kinds:
        rows = _from_log(records, models, notes)
    elif _Conversation in kinds:
        rows = [row for at, each in enumerate(records) for row in _from_agent(at, each)]
        notes.append(f"Each of the {len(records):,} conversations is one agent at work.")
    else:
        rows = [_from_mooncake(at, each) for at, each in enumerate(records)]
    if not (rows := in_order(rows)):
        raise TrafficError("none of the requests has counts of prompt and output tokens")
    return Trace(rows, notes)


def made_up(rate: float, prompts: range, answers: range, requests: int) -> Trace:
    """Make up requests that come at random and share nothing."""
    chance = random.Random(0)
    times = accumulate(chance.expovariate(rate) for _ in range(requests))
    rows = [
        Row(secs, ((at, chance.choice(prompts)),), chance.choice(answers), session=at)
        for at, secs in enumerate(times)
    ]
    return Trace(rows, [], is_steady=True)


def _records(path: Path, notes: list[str]) -> list[Struct]:
    """Read a file's requests, and pass over other lines and whatever a log puts before each."""
    records, problems, first = list[Struct](), list[str](), ""
    table: _Table | None = None
    for number, line in enumerate(_lines(path), 1):
        first = first or line.strip()
        try:
            if table and line.strip():
                records.append(_from_csv(line, table))
            elif "{" in line:
                records += _from_json(line[line.index("{") :])
            elif "token" in line.lower():
                table = _table(line)
        except (ValueError, RecursionError, csv.Error) as error:
            problems.append(f"line {number:,}: {error}")
    if problems:
        lines = counted(len(problems), "line")
        text = f"{path} has {lines} that cannot be read. The first is {problems[0]}"
        if not records or len(problems) > max(_ODD_LINES, _ODD_SHARE * len(records)):
            raise TrafficError(text)
        notes.append(f"{text}.")
    if not records:
        begins = f"it begins with {first[:_QUOTED_CHARS]!r}" if first else "it is empty"
        raise TrafficError(
            f"{path} has no requests: {begins}. Give Baton's access log, or a trace in the format "
            "of Mooncake, Azure or WEKA, as UTF-8 text with one record in each line"
        )
    return records


def _lines(path: Path) -> Iterator[str]:
    opener: Any = gzip.open if path.suffix.lower() == ".gz" else open
    try:
        with opener(path, "rt", encoding="utf-8-sig", errors="replace") as file:
            yield from file
    except (OSError, EOFError, zlib.error) as error:
        cause = getattr(error, "strerror", None) or error
        raise TrafficError(f"{path} cannot be read: {cause}") from None


def _from_json(text: str) -> list[Struct]:
    try:
        fields = msgspec.json.decode(text)
    except msgspec.DecodeError:
        if any(f'"{key}"' in text for key in _KINDS):
            raise
        return []
    kind = next((kind for key, kind in _KINDS.items() if key in fields), None)
    return [msgspec.convert(fields, kind, strict=False)] if kind else []


def _table(header: str) -> _Table | None:
    for delimiter in ",;\t":
        names = [re.sub(r"[\s_]", "", each) for each in _cells(header, delimiter)]
        if {*_AZURE_COLUMNS} <= {*names}:
            return _Table(delimiter, len(names), [*map(names.index, _AZURE_COLUMNS)])
    return None


def _cells(line: str, delimiter: str) -> list[str]:
    cells = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True))
    return [cell.strip().lower() for cell in cells]


def _from_csv(line: str, table: _Table) -> _Mooncake:
    cells = _cells(line, table.delimiter)
    if len(cells) <= max(table.columns) or any(cells[table.width :]):
        raise ValueError(f"it has {counted(len(cells), 'cell')}, and the header {table.width}")
    when, prompt, answer = (cells[at] for at in table.columns)
    for cell in (prompt, answer):
        if not cell.isdecimal():
            raise ValueError(f"{cell[:_QUOTED_CHARS]!r} is not a count of tokens in plain digits")
    if re.fullmatch(r"[\d.]+", when):
        secs = float(when)
    else:  # Azure's have more digits than RFC 3339's parser in Python 3.10 takes
        secs = msgspec.convert(when.upper(), datetime).timestamp()
    fields = {"timestamp": 1000 * secs, "input_length": int(prompt), "output_length": int(answer)}
    return msgspec.convert(fields, _Mooncake)


def _from_mooncake(number: int, record: _Mooncake) -> Row:
    ids, tokens = record.hash_ids or [], max(1, record.input_length)
    ends = count(_MOONCAKE_BLOCK_TOKENS, _MOONCAKE_BLOCK_TOKENS)
    parts = _cut(zip((_text("block", each) for each in ids), ends, strict=False), tokens, number)
    # The first block is often a system prompt, which tells no conversations apart.
    session = parts[1][0] if len(parts) > 2 else _text("own", number)
    return Row(record.timestamp / 1000, parts, max(1, record.output_length), session)


def _from_agent(number: int, conversation: _Conversation) -> Iterator[Row]:
    """Yield an hour of an agent that repeats a conversation, from some point within it."""
    turns = sorted(_turns(conversation.requests, 0.0), key=lambda each: each[0])
    if not turns:
        return
    pauses = [min(later[0] - earlier[0], _MOST_PAUSE_SECS) for earlier, later in pairwise(turns)]
    pauses.append(_MOST_PAUSE_SECS / 10)
    secs, size = -random.Random(number).random() * sum(pauses), conversation.block_size
    for at, ((_, turn), pause_secs) in enumerate(cycle(zip(turns, pauses, strict=True))):
        if secs >= _AGENTS_SECS:
            return
        if secs + pause_secs >= 0:  # so that one before the hour is there too
            session, blocks = _text("agent", number, at // len(turns)), 0
            parts = [(-1, conversation.tool_tokens)]
            for first, last in turn.hash_runs or [(each, each) for each in turn.hash_ids]:
                text, blocks = _text("run", session, first - blocks), blocks + last + 1 - first
                parts.append((text, blocks * size))
            own = _text("end", session, at)
            yield Row(secs, _cut(parts, turn.tokens, own), max(1, turn.out), session)
        secs += pause_secs


def _turns(requests: list[_Turn], began: float) -> Iterator[tuple[float, _Turn]]:
    for each in requests:
        if each.requests:
            yield from _turns(each.requests, began + each.t)
        elif each.tokens:
            yield began + each.t, each


def _from_log(records: list[_Logged], models: Collection[str], notes: list[str]) -> list[Row]:
    """The log has no prompts. A request goes on from one as long as its own cached tokens."""
    if refused := sum(each.refusal not in (None, *LIMITS) for each in records):
        notes.append(
            f"The log has no sizes for {counted(refused, 'request')} that got a 429 for lack of "
            "room. To allow for them, give --scale."
        )
    records = [each for each in records if each.prompt_tokens and each.output_tokens]
    counts = Counter(each.model or "" for each in records)
    if others := counts.keys() - {"", *models}:
        names = ", ".join(sorted(others))
        if counts.keys() & models:
            records = [each for each in records if each.model not in others]
            notes.append(f"The requests for other models are left out: {names}.")
        elif models:
            notes.append(f"The requests are for {names}, and the costs are another model's.")
    has_streams = any(each.first_token_secs is not None for each in records)
    rows, lasts = [], dict[int, tuple[Row, float]]()  # by where a next turn's hit could end
    continued: set[int] = set()
    for number, record in enumerate(sorted(records, key=lambda each: each.time)):
        tokens, answer = record.prompt_tokens or 1, record.output_tokens or 1
        cached = min(record.cached_tokens or 0, tokens - 1)
        last, ended = lasts.get(cached // _NEAR_TOKENS, (None, 0.0))
        if cached and last and ended <= record.time and id(last) not in continued:
            continued.add(id(last))
            row = Row(record.time, (*last.parts[:-1], (last.parts[-1][0], tokens)), answer, 0)
            row.parts, row.session = _cut(row.parts, tokens, number), last.session
        else:  # equal counts are taken for one prefix, such as a system prompt
            parts = _cut([(_text("start", cached), cached)], tokens, number)
            row = Row(record.time, parts, answer, parts[-1][0])
        row.known_tokens, row.priority = cached, record.priority or 0
        row.is_stream = record.first_token_secs is not None or not has_streams
        rows.append(row)
        for near in range(tokens // _NEAR_TOKENS - 1, (tokens + answer) // _NEAR_TOKENS + 1):
            lasts[near] = row, record.time + record.secs
    return rows


def _cut(parts: Iterable[tuple[int, int]], tokens: int, number: int) -> Parts:
    """Cut a prompt's pieces to its length, or fill it up with a text of its own."""
    kept: list[tuple[int, int]] = []
    for text, end in chain(parts, [(_text("own", number), tokens)]):
        if (end := min(end, tokens)) > (kept[-1][1] if kept else 0):
            if kept and kept[-1][0] == text:
                kept.pop()
            kept.append((text, end))
    return tuple(kept)


def _text(kind: str, *numbers: int) -> int:
    """Return a number for a text. Unlike the hash of a string, it is the same in every run."""
    return abs(hash((zlib.crc32(kind.encode()), *numbers)))
