"""What sharing caches saves: two real engines with a core each, with and without `--no-fetch`.

It plays a conversation's second turn, a prefix on an engine that another client keeps busy, and a
drain under a long stream. It takes about ten minutes.
"""

import argparse
import contextlib
import itertools
import json
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.yardsticks import OWN_CORES, on_core
from tests.support.answers import CHAT, COMPLETIONS, events_of, text_of
from tests.support.engines import BATON, MODEL, NEVER_REFUSE, Server, baton_engine, prose
from tests.support.real.pools import CHUNK_TOKENS, IN_CHUNKS
from tests.support.waiting import until

ANSWER_TOKENS, PREFIX_TOKENS, STREAM_TOKENS = 400, 2000, 700
STORY = "Write a very long story about a miller and his seven children, number {}."

Figures = dict[str, float]
Front = Callable[..., contextlib.AbstractContextManager[Server]]

_seeds = itertools.count()


def counted(name: str, *engines: Server, **labels: str) -> float:
    return sum(engine.metrics()(f"vllm:{name}", **labels) for engine in engines)


def computed(*engines: Server) -> float:
    return counted("prompt_tokens_by_source_total", *engines, source="local_compute")


def post(server: Server, path: str, **body: object) -> dict:
    body = {"model": MODEL, "max_tokens": 1, "temperature": 0, **body}
    return server.http.post(path, json=body).raise_for_status().json()


def timed(server: Server, path: str, **body: object) -> tuple[float, dict]:
    began = time.monotonic()
    answer = post(server, path, **body)
    return time.monotonic() - began, answer


def second_turn(front: Front, one: Server, other: Server) -> Figures:
    with front("--prefill", one.url, "--decode", other.url, "--min-prefill-tokens=0") as proxy:
        turns = [{"role": "user", "content": STORY.format(next(_seeds))}]
        limits = {"max_tokens": ANSWER_TOKENS, "min_tokens": ANSWER_TOKENS}
        first = post(proxy, CHAT, messages=turns, cache_salt=(salt := f"{next(_seeds)}"), **limits)
        turns += [{"role": "assistant", "content": first["choices"][0]["message"]["content"]}]
        turns += [{"role": "user", "content": "What did the youngest do next?"}]
        before = computed(one, other)
        secs, second = timed(proxy, CHAT, messages=turns, cache_salt=salt)
    new_tokens = second["usage"]["prompt_tokens"] - first["usage"]["total_tokens"]
    return {"new tokens": new_tokens, "computed": computed(one, other) - before, "secs": secs}


def busy_holder(front: Front, *engines: Server) -> Figures:
    prefix, *questions = (engines[0].tokens(next(_seeds), n) for n in (PREFIX_TOKENS, 48, 48))
    with (
        front(*(f"--engine={each.url}" for each in engines)) as proxy,
        ThreadPoolExecutor() as pool,
    ):
        before = computed(engines[0])
        post(proxy, COMPLETIONS, prompt=prefix + questions[0])
        holder, idle = engines if computed(engines[0]) - before > PREFIX_TOKENS else engines[::-1]
        steps = 24
        others = holder.tokens(next(_seeds), steps * CHUNK_TOKENS)
        busy = pool.submit(timed, holder, COMPLETIONS, prompt=others)
        time.sleep(2)
        names = ("request_queue_time_seconds_sum", "baton_transfer_seconds_sum")
        before, sums = computed(idle), [counted(name, idle) for name in names]
        secs, _ = timed(proxy, COMPLETIONS, prompt=prefix + questions[1])
        waited, transfer = (counted(name, idle) - at for name, at in zip(names, sums, strict=True))
        step_secs = busy.result()[0] / steps
    figures = {"computed by the idle one": computed(idle) - before, "secs": secs}
    return figures | {"transfer secs": transfer, "holder's steps": (waited - transfer) / step_secs}


def drain(front: Front, *engines: Server) -> Figures:
    body = {"model": MODEL, "prompt": prose(next(_seeds), 500), "max_tokens": STREAM_TOKENS}
    body |= {"temperature": 0, "ignore_eos": True}
    with front(*(f"--engine={each.url}" for each in engines), "--admin-key=k") as proxy:
        lines, times, empty_at = [], [], None
        with (
            ThreadPoolExecutor() as pool,
            proxy.http.stream("POST", COMPLETIONS, json={**body, "stream": True}) as response,
        ):
            for line in filter(None, response.iter_lines()):
                lines.append(f"{line}\n\n")
                times.append(time.monotonic())
                if len(lines) == STREAM_TOKENS // 2:
                    before, empty_at = computed(*engines), pool.submit(emptied, proxy, engines)
        again = computed(*engines) - before
    unbroken = post(engines[0], COMPLETIONS, **body, cache_salt="its own")["choices"][0]["text"]
    return {
        "secs until empty": empty_at.result(),
        "computed again": again,
        "longest gap": max(b - a for a, b in itertools.pairwise(times)),
        "same text": text_of(events_of("".join(lines))) == unbroken,
    }


def emptied(proxy: Server, engines: tuple[Server, ...]) -> float:
    """Drain the engine that writes, and return how long it takes to hold no block."""
    (url,) = (w["url"] for w in proxy.http.get("/workers").json()["workers"] if w["load"])
    (engine,), began = (each for each in engines if each.url == url), time.monotonic()
    proxy.http.delete(f"/workers/{url}", headers={"authorization": "Bearer k"}).raise_for_status()
    until(lambda: time.sleep(0.05) or url not in proxy.http.get("/workers").text, limit_secs=300)
    until(lambda: not counted("kv_cache_usage_perc", engine))
    return time.monotonic() - began


def main() -> None:
    cases = {case.__name__: case for case in (second_turn, busy_holder, drain)}
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--cases", nargs="+", default=list(cases), choices=cases)
    parser.add_argument("--rounds", type=int, default=3)
    options = parser.parse_args()
    with contextlib.ExitStack() as stack:
        logs, engines = Path(stack.enter_context(tempfile.TemporaryDirectory())), []
        for number, core in enumerate(OWN_CORES):
            with on_core(core):
                engine = baton_engine(logs / f"{number}.log", "both", *IN_CHUNKS)
            engines.append(stack.enter_context(contextlib.closing(engine)))
        for engine in engines:
            engine.wait_until_ready()
        for name in options.cases:
            results: dict[str, defaultdict[str, list[float]]] = {}
            for _, flags in itertools.product(range(options.rounds), ((), ("--no-fetch",))):

                @contextlib.contextmanager
                def front(*named: str, flags: tuple = flags) -> Iterator[Server]:
                    command = [*BATON, "serve", *named, *NEVER_REFUSE, *flags]
                    with contextlib.closing(Server(command, logs / "proxy.log")) as proxy:
                        yield proxy.wait_until_ready("/readiness")

                found = results.setdefault("".join(flags) or "fetching", defaultdict(list))
                for figure, value in cases[name](front, *engines).items():
                    found[figure].append(round(value, 2))
            for way, found in results.items():
                medians = {k: [statistics.median(v), min(v), max(v)] for k, v in found.items()}
                print(f"{name}, {way} (median, least, most): {json.dumps(medians)}", flush=True)


if __name__ == "__main__":
    main()
