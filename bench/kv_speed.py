"""KV between two real engines: BatonConnector beside NixlConnector, a bare socket and memcpy.

The model has random weights and 256 KiB of KV a token. Both connectors are timed by vLLM's own
clock: how long the decode engine kept the request in its queue, which takes in the steps that start
and report the load. Rounds are interleaved, and engines are frozen outside their turn, since NIXL's
spin while idle. Each engine has one core, as has each end of the bare socket. Needs `make peers`.
"""

import argparse
import contextlib
import os
import signal
import statistics
import tempfile
import time
from collections import defaultdict
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from itertools import pairwise
from pathlib import Path
from typing import NamedTuple

from bench.yardsticks import ANY_CORES, OWN_CORES, Cores, bare_socket, memcpy, on_core, ratio
from tests.support.engines import Server, baton_engine
from tests.support.outside.peers import nixl_engine
from tests.support.real.models import save_model
from tests.support.waiting import until

TOKENS, BLOCK_TOKENS, CONTEXT, NUM_BYTES = 1024, 128, 2048, 256 << 20
WAYS = {  # Baton's flags, and NIXL's transports, which never encrypt
    "encrypted": (("--kv-transport", "tcp"), "tcp,self"),
    "clear": (("--kv-transport", "tcp", "--no-kv-encryption"), "tcp,self"),
    "shm": (("--kv-transport", "shm"), "sm,tcp,self"),
}
ROLES = {"prefill": "kv_producer", "decode": "kv_consumer"}


class Pair(NamedTuple):
    prefill: Server
    decode: Server

    def signal(self, number: int) -> None:
        for engine in self:
            os.killpg(engine.process.pid, number)

    @contextlib.contextmanager
    def thawed(self) -> Iterator[None]:
        self.signal(signal.SIGCONT)
        yield
        self.signal(signal.SIGSTOP)

    def ticket(self, num_tokens: int) -> dict:
        """The body of a decode leg, none of whose prompt the decode engine has."""
        for engine in self:
            until(lambda engine=engine: engine.metrics()("vllm:kv_cache_usage_perc") == 0)
        self.decode.http.post("/reset_prefix_cache").raise_for_status()
        prompt = list(range(1000, 1000 + num_tokens))
        ticket = self.prefill.ticket(prompt)
        return {"prompt": prompt, "max_tokens": 1, "kv_transfer_params": ticket}

    def hand_over_secs(self, num_tokens: int) -> float:
        leg, before = self.ticket(num_tokens), self.decode.metrics()
        self.decode.http.post("/v1/completions", json=leg).raise_for_status()
        after = self.decode.metrics()

        def rise(name: str, **labels: str) -> float:
            return after(name, **labels) - before(name, **labels)

        loaded = rise("vllm:prompt_tokens_by_source_total", source="external_kv_transfer")
        assert loaded >= num_tokens - 1, f"{loaded} of {num_tokens} tokens crossed"
        assert rise("vllm:request_queue_time_seconds_count") == 1
        return rise("vllm:request_queue_time_seconds_sum")

    def token_gaps(self) -> tuple[float, float]:
        """Another stream's usual gap, and its longest while the KV comes and its request starts."""
        leg, times = self.ticket(TOKENS), []
        body = {"prompt": [5, 6], "max_tokens": 1000, "ignore_eos": True, "stream": True}
        with (
            ThreadPoolExecutor(1) as pool,
            self.decode.http.stream("POST", "/v1/completions", json=body) as stream,
        ):
            for _ in filter(None, stream.iter_lines()):
                times.append(time.perf_counter())
                if len(times) == 12:
                    loading = pool.submit(self.decode.http.post, "/v1/completions", json=leg)
                elif len(times) > 12 and loading.done():
                    loading.result().raise_for_status()
                    break
        gaps = [later - earlier for earlier, later in pairwise(times)]
        return statistics.median(gaps[:11]), max(gaps[11:])


def start(
    stack: contextlib.ExitStack, folder: Path, model: str, transport: str, cores: Cores
) -> dict[str, Pair]:
    def baton(role: str) -> Server:
        log = folder / f"baton-{role}.log"
        return baton_engine(log, role, model=model, flags=WAYS[transport][0])

    def nixl(role: str) -> Server:
        log = folder / f"nixl-{role}.log"
        return nixl_engine(log, ROLES[role], model, WAYS[transport][1], CONTEXT)

    pairs = {}
    for name, engine in {"Baton": baton, "NIXL": nixl}.items():
        servers = []
        for role, core in zip(ROLES, cores, strict=True):
            with on_core(core):
                servers.append(stack.enter_context(contextlib.closing(engine(role))))
        pair = Pair(*servers)
        stack.callback(pair.signal, signal.SIGCONT)
        with pair.thawed():
            for server in pair:
                # A thawed engine closes its idle connections, just as they are used again.
                server.http.headers["connection"] = "close"
                server.wait_until_ready()
            pair.hand_over_secs(TOKENS)  # shakes hands and connects
        pairs[name] = pair
    return pairs


def measure(pairs: dict[str, Pair], rounds: int, cores: Cores) -> dict[str, list[float]]:
    secs, copy = defaultdict(list), memcpy(NUM_BYTES)
    with bare_socket(NUM_BYTES, cores) as socket_secs:
        for _ in range(rounds):
            secs["bare socket"].append(socket_secs())
            secs["memcpy"].append(copy())
            for name, pair in pairs.items():
                with pair.thawed():
                    secs[f"{name}'s block"].append(pair.hand_over_secs(BLOCK_TOKENS))
                    secs[name].append(pair.hand_over_secs(TOKENS))
                    usual, longest = pair.token_gaps()
                    secs[f"{name}'s usual gap"].append(usual)
                    secs[f"{name}'s longest gap"].append(longest)
    return secs


def report(transport: str, secs: dict[str, list[float]]) -> None:
    def ms(name: str) -> str:
        return f"{statistics.median(secs[name]) * 1000:.1f} ms"

    print(f"{transport}: 256 MiB, medians of {len(secs['Baton'])} rounds")
    for name in ("Baton", "NIXL", "bare socket", "memcpy"):
        line = f"  {name:<12} {NUM_BYTES / statistics.median(secs[name]) / 1e9:5.2f} GB/s"
        if name != "Baton":
            line += f"   Baton's speed over it: {ratio(secs[name], secs['Baton'])}"
        print(line)
    blocks = "Baton's block", "NIXL's block"
    print(f"  one block: Baton {ms(blocks[0])}, NIXL {ms(blocks[1])}", end=", ")
    print(f"ratio {ratio(*(secs[name] for name in blocks))}")
    for name in ("Baton", "NIXL"):
        usual, longest = f"{name}'s usual gap", f"{name}'s longest gap"
        print(f"  another stream beside {name}: gaps of {ms(usual)}, at most {ms(longest)}", end="")
        print(f", ratio {ratio(secs[longest], secs[usual])}", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--transports", nargs="+", choices=WAYS, default=WAYS)
    parser.add_argument("--rounds", type=int, default=11)
    parser.add_argument("--any-cores", action="store_true", help="let processes share all cores")
    options = parser.parse_args()
    cores = ANY_CORES if options.any_cores else OWN_CORES
    with tempfile.TemporaryDirectory() as name:
        model = save_model(Path(name, "model"), "wide", context=CONTEXT)
        for transport in options.transports:
            with contextlib.ExitStack() as stack:
                pairs = start(stack, Path(name), model, transport, cores)
                report(transport, measure(pairs, options.rounds, cores))


if __name__ == "__main__":
    main()
