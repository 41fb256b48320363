"""The check's prompts. Each has a salt of its own, so that no cache can answer for an engine."""

import random
import secrets
from typing import Any, NamedTuple

# Common words in no order: each then matters to what comes next, as in real prose it may not.
_WORDS = """
    the a of and in to with under near after before while because river mill worker bread rain child
    boat moon village school doctor garden winter letter market mountain engine window music number
    city horse question morning stone library ran sang counted opened found carried wrote built
    watched forgot old quiet yellow seven small bright heavy early strange three they she we nobody
"""
# A ticket for one token moves nothing, and one of the reference answers is asked a token early.
_MIN_TOKENS = 4


class Prompt(NamedTuple):
    model: str
    tokens: list[int]
    salt: str

    @classmethod
    def cold(cls, model: str, tokens: list[int]) -> "Prompt":
        return cls(model, tokens, f"baton-check-{secrets.token_hex(16)}")

    def body(self, answer_tokens: int) -> dict[str, Any]:
        return {
            "model": self.model,
            "prompt": self.tokens,
            "cache_salt": self.salt,
            "max_tokens": answer_tokens,
            "temperature": 0,
            "ignore_eos": True,
        }


def words(count: int) -> str:
    return " ".join(random.choices(_WORDS.split(), k=count))


def lengths_around(block_tokens: int, most: int) -> list[int]:
    """Return prompt lengths at and around the first two block edges, none above `most`."""
    wanted = (block_tokens - 1, block_tokens, block_tokens + 1, 2 * block_tokens + 1)
    return sorted({max(_MIN_TOKENS, min(length, most)) for length in wanted})
