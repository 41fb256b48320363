"""What Baton chooses for an engine on one kind of hardware."""

from collections.abc import Mapping, Sequence
from typing import NamedTuple


class Choices(NamedTuple):
    flags: Sequence[str]  # for vLLM, before the user's own
    environment: Mapping[str, str]  # defaults only: a variable that is set keeps its value
    recomputes: bool = True  # or else a failed transfer fails its leg, and the proxy tries again
    summary: str = ""
    block_tokens: int = 0  # if it is known before vLLM starts
