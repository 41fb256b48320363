"""One load over four links: two real engines, a core each, in network namespaces. It needs root.

The load is `bench.kv_speed`'s 256 MiB, encrypted, and is timed in the same way. The yardstick is a
bare socket on one of the links. The links are so slow that two cores can fill all four.
"""

import argparse
import contextlib
import os
import socket
import statistics
import tempfile
import time
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

from bench.kv_speed import CONTEXT, NUM_BYTES, ROLES, TOKENS, Pair
from bench.link import HOSTS, Link
from bench.yardsticks import OWN_CORES, noise, on_core, ratio
from tests.support.engines import baton_engine
from tests.support.real.models import save_model

NUM_LINKS = 4
NETWORK = "10.78.0.0/16"


def start(stack: contextlib.ExitStack, folder: Path, model: str, link: Link) -> Pair:
    engines = []
    for role, core in zip(ROLES, OWN_CORES, strict=True):
        flags = ("--kv-transport", "tcp", "--kv-host", f"{HOSTS[role]},{NETWORK}")
        with on_core(core):
            log = folder / f"{role}.log"
            engine = baton_engine(log, role, model=model, flags=flags, host=link.host(role))
        engines.append(stack.enter_context(contextlib.closing(engine)))
    return Pair(*(engine.wait_until_ready() for engine in engines))


def one_link_secs(link: Link) -> float:
    with link.on("prefill"):
        listener = socket.create_server((HOSTS["prefill"], 0))
    with link.on("decode"):
        reader = socket.create_connection(listener.getsockname())
    with listener, reader, listener.accept()[0] as writer, ThreadPoolExecutor(1) as pool:
        source, target, began = noise(NUM_BYTES), noise(NUM_BYTES), time.perf_counter()
        pool.submit(writer.sendall, source)
        assert reader.recv_into(target, 0, socket.MSG_WAITALL) == NUM_BYTES
        return time.perf_counter() - began


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--mbit", type=float, default=500, help="the speed of one link")
    options = parser.parse_args()
    speed = options.mbit * 1e6 / 8
    with contextlib.ExitStack() as stack:
        folder = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        model = save_model(folder / "model", "wide", context=CONTEXT)
        os.environ["HF_HUB_OFFLINE"] = "1"  # no way leads out of the namespaces
        link = stack.enter_context(Link(NUM_LINKS))
        pair = start(stack, folder, model, link)

        def measure(title: str, shares: list[float]) -> None:
            for number, share in enumerate(shares):
                link.carry(speed * share, number) if share else link.unplug(number)
            rounds = [
                (one_link_secs(link), pair.hand_over_secs(TOKENS)) for _ in range(options.rounds)
            ]
            socket_secs, load_secs = zip(*rounds, strict=True)
            print(f"{title}: {ratio(socket_secs, load_secs)} links' worth of {sum(shares):g}")
            print(f"  one link takes {statistics.median(socket_secs):.2f} s, and the loads", end="")
            print("".join(f" {secs:.2f}" for secs in load_secs), flush=True)

        measure("Four equal links", [1, 1, 1, 1])
        measure("One of them at a quarter of its speed", [1, 1, 1, 0.25])
        measure("One of them unplugged", [1, 1, 1, 0])


if __name__ == "__main__":
    main()
