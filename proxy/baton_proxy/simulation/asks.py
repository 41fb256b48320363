"""The requests of a simulation, and what comes of them."""

import random
from typing import NamedTuple

from baton_proxy.scheduler.job import Party, Why
from baton_proxy.settings import Targets

_MISCOUNT = 0.08  # the spread of a prompt's bytes a token, which the proxy cannot know


class Ask(NamedTuple):
    secs: float  # when it comes or, in a conversation, how long after the last answer
    blocks: tuple[int, ...]  # equal ids mean an equal prefix
    tokens: int
    answer_tokens: int
    limit: int = 4096  # all that the proxy is told of that
    priority: int = 0
    party: Party = Party()
    is_stream: bool = True
    choices: int = 1
    hidden_tokens: int = 0
    session: int | None = None
    itl_secs: float | None = None  # its team's own target
    known_tokens: int = 0  # of its prompt, which an engine has from before the simulation

    def text(self, block_tokens: int) -> bytes:
        """Make up the prompt, at about four bytes a token and one density for a conversation."""
        density = random.Random(self.blocks[0]).gauss(1, _MISCOUNT)
        width = max(20, round(4 * block_tokens * density))
        blocks = self.blocks[: -(-self.tokens // block_tokens)]
        text = b"".join([b"%-*d" % (width, block) for block in blocks])
        return text[: max(20, width * self.tokens // block_tokens)]


class Result(NamedTuple):
    ask: Ask
    first_token: float = float("inf")  # infinite if it was refused
    longest_gap: float = 0.0
    mean_gap: float = 0.0
    ended: float = 0.0  # seconds into the run
    why: Why | None = None
    prefill: int = -1  # by its place in the layout
    decode: int = -1

    @property
    def is_refused(self) -> bool:
        return self.first_token == float("inf")

    def meets(self, targets: Targets, by_mean: bool = False) -> bool:
        gap = self.mean_gap if by_mean else self.longest_gap
        itl_secs = self.ask.itl_secs or targets.token_gap_secs
        return self.first_token <= targets.first_token_secs and gap <= itl_secs
