"""Scaled-down conversations on three real engines with small caches, through Baton and hashed.

Each way gets conversations of its own, of the same sizes. Every answer is then compared with that
of a plain engine. The model is tiny and random, so only the tokens that are computed tell anything.
"""

import argparse
import contextlib
import random
import tempfile
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from tests.support.engines import BATON, NEVER_REFUSE, Server
from tests.support.real.models import CONTEXT, save_model
from tests.support.real.pools import IN_CHUNKS, Engines, ready

SIZE, CACHE_BLOCKS = 3, 24  # of 128 tokens
CONVERSATIONS, FIRST_TOKENS, TURN_TOKENS, ANSWER_TOKENS = 12, 400, 64, 8
Turn = tuple[list[int], str]  # a prompt, and its answer


def answer(server: Server, prompt: list[int]) -> str:
    events = server.client.completions.create(
        model=server.model,
        prompt=prompt,
        max_tokens=ANSWER_TOKENS,
        temperature=0,
        stream=True,
        extra_body={"ignore_eos": True},
    )
    return "".join(choice.text for event in events for choice in event.choices)


def converse(server: Server, tokens: list[int], chance: random.Random) -> list[Turn]:
    turns = []
    for size in range(FIRST_TOKENS, CONTEXT - TURN_TOKENS, TURN_TOKENS):
        time.sleep(chance.expovariate(1))
        turns.append((tokens[:size], answer(server, tokens[:size])))
    return turns


def play(
    name: str, plain: Server, engines: list[Server], server_of: Callable[[int], Server]
) -> int:
    """Return the prompt tokens that the engines computed. Raises if an answer is wrong."""

    def computed() -> int:
        by_source = "vllm:prompt_tokens_by_source_total"
        return round(sum(each.metrics()(by_source, source="local_compute") for each in engines))

    before, numbers = computed(), range(CONVERSATIONS)
    texts = [plain.tokens(f"{name} {number}", CONTEXT) for number in numbers]
    with ThreadPoolExecutor(CONVERSATIONS) as pool:
        played = pool.map(converse, map(server_of, numbers), texts, map(random.Random, numbers))
        turns = [turn for each in played for turn in each]
    tokens = computed() - before
    assert all(text == answer(plain, prompt) for prompt, text in turns), f"{name}: a wrong answer"
    print(f"{name:12}{tokens / len(turns):6.0f} tokens computed a turn; {len(turns)} right answers")
    return tokens


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=3)
    rounds = parser.parse_args().rounds
    with tempfile.TemporaryDirectory() as folder, Engines(logs := Path(folder)) as stack:
        model = save_model(logs / "model", "full")
        some = [stack.baton(str(n), model, *IN_CHUNKS, blocks=CACHE_BLOCKS) for n in range(SIZE)]
        plain, *engines = ready(stack.plain(model), *some)
        command = [*BATON, "serve", *(f"--engine={each.url}" for each in engines), *NEVER_REFUSE]
        proxy = Server(command, logs / "proxy.log", "/readiness", plain.model)
        stack.enter_context(contextlib.closing(proxy)).wait_until_ready()
        for number in range(rounds):
            homes = random.Random(number).choices(engines, k=CONVERSATIONS)
            hashed = play(f"hashed {number}", plain, engines, homes.__getitem__)
            ours = play(f"Baton {number}", plain, engines, lambda _: proxy)
            print(f"Baton over hashing: {ours / hashed:.2f}", flush=True)


if __name__ == "__main__":
    main()
