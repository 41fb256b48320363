"""Makes a stand-in write a stream token by token, as vLLM's completions route does."""

import asyncio
import random

from tests.support.stand_in import event

PROMPT_IDS = [7, 8]
DONE = b"data: [DONE]\n\n"


def story(count, seed=0):
    """What a greedy run writes. Token `n` is the text ` n`."""
    return "".join(f" {token}" for token in _tokens(PROMPT_IDS, count, seed))


def _tokens(prompt, count, seed):
    return [100 + len(prompt) + step + seed for step in range(count)]


def writes(engine, dies_after=None, seed=0, group=1, pause_secs=0.0, dies_with=b"", takes_ids=True):
    """A `behave`. It dies after that many events, and puts `group` tokens in each."""

    async def behave(seen, reply):
        body = seen.body
        if not body.get("stream"):
            await engine.answer(seen, reply)
            return
        if not takes_ids:
            body.pop("kv_transfer_params", None)
        await reply.start_stream()
        for number, data in enumerate(_events(body, seed, group)):
            if number == dies_after:
                if not dies_with:
                    await asyncio.sleep(0.05)  # or the reset could overtake what was written
                    reply.die()
                    return
                await reply.chunk(dies_with)
                break
            await engine.core.wait()
            await reply.chunk(data)
            engine.written += 1
            await asyncio.sleep(pause_secs)
        await reply.chunk(b"")

    engine.behave = behave


def _events(body, seed, group):
    given = body.get("kv_transfer_params", {}).get("prompt_token_ids", body["prompt"])
    prompt = given if isinstance(given, list) else PROMPT_IDS
    tokens = _tokens(prompt, body.get("max_tokens", 16), seed)
    head = {"id": f"cmpl-{random.random()}"}
    for at in range(0, len(tokens), group):
        some, is_last = tokens[at : at + group], at + group >= len(tokens)
        choice = {
            "index": 0,
            "text": "".join(f" {token}" for token in some),
            "logprobs": {"token_logprobs": [-1 / token for token in some]},
            "finish_reason": "length" if is_last else None,
            "prompt_token_ids": prompt if body.get("return_token_ids") and not at else None,
            "token_ids": some if body.get("return_token_ids") else None,
        }
        yield event({**head, "choices": [choice]})
    usage = {"prompt_tokens": len(prompt), "completion_tokens": len(tokens)}
    yield event({**head, "choices": [], "usage": usage})
    yield DONE
