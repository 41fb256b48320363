"""How much of a transfer hides behind its prefill: two real engines, a core each, and a slow link.

A prompt takes 8 chunks. Its first token is timed through each front, and straight from the idle
prefill engine just before. The link is set so that the prompt's KV takes a given share of that
time. Set-ups are frozen outside their turn. It takes about 20 minutes, and needs root and
`make peers`.
"""

import argparse
import asyncio
import contextlib
import itertools
import os
import signal
import statistics
import tempfile
from collections import defaultdict
from pathlib import Path

from bench.link import DEVICE, HOSTS, Link
from bench.splitting import Ask, Setup, Timed, run
from bench.yardsticks import OWN_CORES, on_core, ratio
from tests.support.engines import BATON, LOOPBACK, MODEL, Host, Server, baton_engine
from tests.support.outside.peers import nixl_engine, vllm_router
from tests.support.real.pools import CHUNK_TOKENS, IN_CHUNKS, STAGED

TOKEN_BYTES = 46_080  # SmolLM2-135M's KV, in float32
TOKENS = 8 * CHUNK_TOKENS
FRONTS = ("overlap", "one after the other", "NIXL")

_seeds = map(str, itertools.count())


def start(
    stack: contextlib.ExitStack, logs: Path, link: Link | None, is_staged: bool
) -> dict[str, Setup]:
    def baton(role: str, host: Host) -> Server:
        flags = ("--kv-transport", "tcp") if link else ()
        vllm_flags = IN_CHUNKS + STAGED * is_staged
        return baton_engine(logs / f"{role}.log", role, *vllm_flags, flags=flags, host=host)

    def nixl(role: str, host: Host) -> Server:
        kv_role = "kv_producer" if role == "prefill" else "kv_consumer"
        transports, device = ("tcp,self", DEVICE) if link else ("sm,tcp,self", "lo")
        log = logs / f"nixl-{role}.log"
        return nixl_engine(
            log, kv_role, MODEL, transports, flags=IN_CHUNKS, host=host, device=device
        )

    def proxy(prefill: Server, decode: Server, *flags: str) -> Server:
        command = [*BATON, "serve", "--prefill", prefill.url, "--decode", decode.url, *flags]
        return Server(command, logs / f"proxy{len(flags)}.log")

    def router(prefill: Server, decode: Server) -> Server:
        return vllm_router(logs / "router.log", prefill.url, decode.url)

    kinds = {baton: {FRONTS[0]: proxy, FRONTS[1]: lambda *pair: proxy(*pair, "--no-overlap")}}
    if not is_staged:
        kinds[nixl] = {FRONTS[2]: router}
    setups = {}
    for make_engine, fronts in kinds.items():
        engines = []
        for role, core in zip(HOSTS, OWN_CORES, strict=True):
            with on_core(core):
                engine = make_engine(role, link.host(role) if link else LOOPBACK)
            engine.http.headers["connection"] = "close"  # a thawed engine closes idle ones
            engines.append(stack.enter_context(contextlib.closing(engine)))
        for name, make_front in fronts.items():
            for engine in engines:
                os.killpg(engine.process.pid, signal.SIGCONT)
            front = make_front(*(engine.wait_until_ready() for engine in engines))
            stack.enter_context(contextlib.closing(front)).wait_until_ready("/readiness")
            setup = setups[name] = Setup(front, engines)
            stack.callback(setup.signal, signal.SIGCONT)
            with setup.thawed():
                first_token(front)
    return setups


def first_token(server: Server) -> float:
    (timed,) = asyncio.run(run(server, lambda ask: ask(TOKENS, 1), next(_seeds)))
    return timed.first_token


def longest_gap(setup: Setup, secs: float) -> float:
    """Of another stream on the decode engine, from a long prompt's arrival to its first token."""

    async def long_prompt(ask: Ask) -> None:
        await asyncio.sleep(1)
        await ask(TOKENS, 1)

    async def both() -> tuple[list[Timed], list[Timed]]:
        (probe,) = await run(setup.engines[1], lambda ask: ask(8, 8), next(_seeds))
        tokens = round(1.5 * (secs + 1) / statistics.median(probe.gaps))
        stream = run(setup.engines[1], lambda ask: ask(8, tokens), next(_seeds))
        return await asyncio.gather(stream, run(setup.front, long_prompt, next(_seeds)))

    (stream,), (long,) = asyncio.run(both())
    assert stream.times[0] < long.began and long.times[0] <= stream.times[-1]
    pairs = itertools.pairwise(stream.times)
    return max(b - a for a, b in pairs if b > long.began and a < long.times[0])


def measure(setup: Setup, link: Link | None, share: float, with_gaps: bool) -> dict[str, float]:
    found = {"alone": first_token(setup.engines[0])}
    link_secs, before = share * found["alone"], setup.crossed_tokens()
    if link:
        link.carry(TOKENS * TOKEN_BYTES / link_secs)
    with link.times_in_use() if link and share > 1 else contextlib.nullcontext() as times:
        found["split"] = first_token(setup.front)
    assert setup.crossed_tokens() - before >= TOKENS - 1, "it was recomputed"
    if times:
        found["busy"] = link_secs / (times[-1] - times[0])
    if with_gaps:
        found["gap"] = longest_gap(setup, found["split"])
    return found


def report(title: str, results: dict[str, dict[str, list[float]]]) -> None:
    alone = statistics.median(results[FRONTS[0]]["alone"])
    print(f"{title}; one idle engine takes {alone:.2f} s")
    for name, found in results.items():
        line = f"  {name:<21}first token over one engine's: {ratio(found['split'], found['alone'])}"
        if name == FRONTS[0] and found["busy"]:
            line += f"   link busy: {ratio(found['busy'], [1] * len(found['busy']))}"
        if found["gap"]:
            line += f"   another stream's longest gap: {statistics.median(found['gap']):.3f} s"
        if found["gap"] and name != FRONTS[1]:
            line += f", {ratio(found['gap'], results[FRONTS[1]]['gap'])}"
        print(line, flush=True)


def run_cases(link: Link | None, shares: list[float], rounds: int, is_staged: bool) -> None:
    with contextlib.ExitStack() as stack:
        logs = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        setups = start(stack, logs, link, is_staged)
        for share in shares:
            results = {name: defaultdict(list) for name in setups}
            for _, name in itertools.product(range(rounds), setups):
                with setups[name].thawed():
                    found = measure(setups[name], link, share, 0 < share < 1 and name != "NIXL")
                for figure, value in found.items():
                    results[name][figure].append(value)
            report(f"KV takes {share} of the prefill's time" if link else "Loopback", results)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument(
        "--shares", type=float, nargs="+", default=[0, 0.8, 1.5], help="0 stands for loopback"
    )
    parser.add_argument("--staged", action="store_true", help="copy KV as from and to a device")
    options = parser.parse_args()
    if 0 in options.shares:
        run_cases(None, [0], options.rounds, options.staged)
    if shares := [share for share in options.shares if share]:
        os.environ["HF_HUB_OFFLINE"] = "1"  # no way leads out of the namespaces
        with Link() as link:
            run_cases(link, shares, options.rounds, options.staged)


if __name__ == "__main__":
    main()
