"""What one engine answers, and how far another answer is from that.

Text is poor evidence: rounding flips a near tie, and wrong KV often flips nothing. So the
likeliest tokens' log-probabilities are compared, for as long as both answers have the same past.
"""

from statistics import fmean
from typing import NamedTuple

from baton_deploy.check.engine import COMPLETIONS, Completion, Engine, Logprobs
from baton_deploy.check.prompts import Prompt

ANSWER_TOKENS = 4
WITH_LOGPROBS = {"logprobs": 5, "return_tokens_as_token_ids": True}

# In nats. docs/troubleshooting.md has the measurements behind them.
EXACT = 0.001
_ROUNDING = 0.1  # what 16-bit arithmetic may do, even if no sample of noise shows it
_NOISE_MARGIN = 2
TOO_FAR = 0.5  # no rounding explains this


class Reference(NamedTuple):
    """Two answers of one engine to one prompt, with no transfer."""

    tokens: list[int]
    decoded: Logprobs  # the last token ran in a decode step, as on a decode engine
    prefilled: Logprobs  # it ran in the prefill, with another kernel or batch shape

    @property
    def noise(self) -> float:
        return gap(self.decoded, self.prefilled)

    def gap_to(self, answer: Logprobs) -> float:
        return min(gap(self.decoded, answer), gap(self.prefilled, answer))


# By prefill engine, model and length. Each decode engine gets the same, under a new salt.
References = dict[tuple[Engine, str, int], Reference]


async def make_reference(engine: Engine, model: str, length: int) -> Reference:
    """Get both answers. The prompt ends in the engine's own token, so that it can decode it."""
    start = await engine.tokens(model, length - 1)
    longer = await ask_unsplit(engine, Prompt.cold(model, start), 1 + ANSWER_TOKENS)
    if not (chosen := longer.tokens[0].removeprefix("token_id:")).isdecimal():
        raise engine.server.misread(COMPLETIONS, "it names no token ids")
    tokens = [*start, int(chosen)]
    decoded = Logprobs(longer.tokens[1:], longer.top_logprobs[1:])
    return Reference(tokens, decoded, await ask_unsplit(engine, Prompt.cold(model, tokens)))


async def ask_unsplit(engine: Engine, prompt: Prompt, count: int = ANSWER_TOKENS) -> Logprobs:
    return logprobs_of(engine, await engine.complete(prompt, count, WITH_LOGPROBS), count)


def logprobs_of(engine: Engine, answer: Completion, count: int = ANSWER_TOKENS) -> Logprobs:
    found = answer.choices[0].logprobs
    if found is None or not len(found.tokens) == len(found.top_logprobs) == count:
        raise engine.server.misread(COMPLETIONS, f"it lacks {count} tokens' log-probabilities")
    return found


def gap(one: Logprobs, other: Logprobs) -> float:
    """Return the mean difference, up to and including the first token at which answers part."""
    steps = []
    for place, tops in enumerate(zip(one.top_logprobs, other.top_logprobs, strict=True)):
        steps.append(_step_gap(*tops))
        if one.tokens[place] != other.tokens[place]:
            break
    return fmean(steps)


def tolerance(noise: float, is_float32: bool) -> float:
    """Return the gap that rounding explains. An NPU may compute in 16 bits whatever the dtype."""
    floor = EXACT if is_float32 and noise <= EXACT else _ROUNDING
    return max(floor, _NOISE_MARGIN * noise)


def _step_gap(one: dict[str, float], other: dict[str, float]) -> float:
    def difference(token: str) -> float:
        if token in one and token in other:
            return abs(one[token] - other[token])
        # A token that a list lacks is at most as likely as the last that it has.
        has, lacks = (one, other) if token in one else (other, one)
        return max(0.0, has[token] - min(lacks.values()))

    return fmean(map(difference, one.keys() | other.keys()))
