"""Coding agents' conversations: from a trace in WEKA's format, or made up to be like them."""

import json
import math
import random
from collections.abc import Iterator, Sequence
from itertools import count
from pathlib import Path
from typing import NamedTuple

from baton_proxy.simulation.asks import Ask

BLOCK_TOKENS = 64  # the trace's too
_MOST_PAUSE_SECS = 300.0  # before scaling; a user who is away for longer is not live


class Scale(NamedTuple):
    """By how much the prompts, and the answers and pauses, are divided."""

    prompts: int = 8
    answers: int = 4


class Turn(NamedTuple):
    pause_secs: float
    blocks: Sequence[int]  # ids that are local to the conversation
    tokens: int
    answer_tokens: int


class Conversation(NamedTuple):
    shared_blocks: int  # at its start, which all conversations have in common
    turns: list[Turn]


def load(path: Path | None, scale: Scale) -> list[Conversation]:
    if path is None:
        return [_made_up(random.Random(number), scale) for number in range(175)]
    lines = path.read_text("utf-8-sig").splitlines()
    return [_read(json.loads(line), scale) for line in lines if line.strip()]


def client(conversations: Sequence[Conversation], seed: int, number: int) -> Iterator[Ask]:
    """One agent's requests. It begins in the middle of a conversation, and then starts others."""
    chance = random.Random(f"{seed} {number}")
    lengths = [len(each.turns) for each in conversations]
    (conversation,) = chance.choices(conversations, lengths)
    start = chance.randrange(len(conversation.turns))
    for session in count(number << 20):
        for at, turn in enumerate(conversation.turns[start:]):
            blocks, key = [], 0
            for place, block in enumerate(turn.blocks):
                key = hash(
                    (key, place) if place < conversation.shared_blocks else (key, session, block)
                )
                blocks.append(key & (1 << 60) - 1)
            is_first = not at and session == number << 20
            secs = chance.uniform(0, 20) if is_first else turn.pause_secs
            yield Ask(secs, tuple(blocks), turn.tokens, turn.answer_tokens, session=session)
        conversation, start = chance.choice(conversations), 0


def own_tokens(conversations: Sequence[Conversation]) -> float:
    """The mean size of a live conversation, less what it shares with the others."""
    sizes = [
        max(0, turn.tokens - each.shared_blocks * BLOCK_TOKENS)
        for each in conversations
        for turn in each.turns
    ]
    return sum(sizes) / len(sizes)


def _read(row: dict, scale: Scale) -> Conversation:
    turns = []
    for request in row["requests"]:
        if "requests" not in request:  # or it is a sub-agent
            ids = [each for first, last in request["hash_runs"] for each in range(first, last + 1)]
            size = scale.prompts
            blocks = [hash(tuple(ids[at : at + size])) for at in range(0, len(ids) + 1, size)]
            tokens = max(1, min(request["in"], len(ids) * BLOCK_TOKENS) // size)
            pause_secs = min(request.get("think_time") or 0, _MOST_PAUSE_SECS) / scale.answers
            turns.append(Turn(pause_secs, blocks, tokens, max(2, request["out"] // scale.answers)))
    return Conversation(row["tool_tokens"] // scale.prompts // BLOCK_TOKENS, turns)


def _made_up(chance: random.Random, scale: Scale) -> Conversation:
    def some(median: float, spread: float) -> float:
        return chance.lognormvariate(math.log(median), spread)

    turns, tokens = [], 15_000 + some(15_000, 1)
    while len(turns) < 8 or (chance.random() > 1 / 70 and tokens < 200_000):
        size = int(tokens / scale.prompts)
        blocks = [*range(size // BLOCK_TOKENS), -len(turns) - 1]  # the last is not complete
        answer_tokens = max(2, round(some(230, 0.85) / scale.answers))
        pause_secs = min(3 + some(7, 1.8), _MOST_PAUSE_SECS) / scale.answers
        turns.append(Turn(pause_secs, blocks, size, answer_tokens))
        tokens += some(750, 1.3)
    return Conversation(12_000 // scale.prompts // BLOCK_TOKENS, turns)
