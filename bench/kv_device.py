"""The staged path on a device's tensors, between two processes. It needs only torch and Baton.

It checks every byte of every load, and times the loads and the copies to and from the device. The
shapes are Llama-3.1-8B's: 32 layers of 8 heads of 128 in 16 bits. Each process steps as an idle
vLLM engine does, and stages through the default `staging_mb`. A busy prefill engine is played by
steps that each take as long as a forward pass.
"""

import argparse
import contextlib
import multiprocessing
import random
import statistics
import sys
import time
from collections import Counter, defaultdict
from collections.abc import Callable, Sequence
from multiprocessing.connection import Connection as Pipe
from typing import NamedTuple

import torch

from baton_connector.layout.groups import Group, Kind
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.memory.pool import Move, pool_bytes
from baton_connector.memory.staged import StagedMemory
from baton_connector.settings import Settings
from baton_connector.transfer.control import ControlServer
from baton_connector.transfer.options import Options
from baton_connector.transfer.receiver import Receiver
from baton_connector.transfer.sender import Sender
from baton_connector.vllm_adapter.rank.devices import GatheringDevice, TensorDevice
from baton_connector.vllm_adapter.rank.geometry import Layer, describe
from baton_connector.wire.address import Address, Endpoint
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import Ticket, new_lease_id
from bench.yardsticks import bare_socket, ratio

LAYERS, HEADS, HEAD_SIZE = 32, 8, 128
TOKEN_BYTES = LAYERS * 2 * HEADS * HEAD_SIZE * 2
IDLE_SECS = 0.001
SIGNER, LOOPBACK = Signer("a secret for a benchmark"), Address("127.0.0.1", 0)


class Engine(NamedTuple):
    block_shape: tuple[int, ...]  # whose last axis but one counts tokens
    prefill_tokens: int  # in one forward pass, under `baton engine`
    decode_tokens: int
    forward_secs: float
    device: str = "cpu"

    @property
    def block_tokens(self) -> int:
        return self.block_shape[-2]


LAYOUTS = {
    "gpu": Engine((HEADS, 16, 2 * HEAD_SIZE), 8192, 8192, 0.17),
    "rbln": Engine((2, HEADS, 1, 1024, HEAD_SIZE), 512, 128, 0.1),
}


class Cache:
    """Its blocks are handed out in an order that depends on the seed, as in a cache long in use."""

    def __init__(self, engine: Engine, max_tokens: int, chunk_tokens: int, seed: int) -> None:
        torch.set_num_threads(1)
        self._engine, num_blocks = engine, 1 - (-max_tokens // engine.block_tokens)
        self._order = random.Random(seed).sample(range(1, num_blocks), num_blocks - 1)
        self.tensors, parts = [], []
        for number in range(LAYERS):
            shape = (num_blocks, *engine.block_shape)
            self.tensors.append(torch.zeros(shape, dtype=torch.float16, device=engine.device))
            layer = Layer(str(number), 0, engine.block_tokens, range(HEADS))
            parts.append((describe(layer, self.tensors[-1], num_blocks, 0), self.tensors[-1]))
        layers = [pages for pages, _ in parts]
        num_bytes = pool_bytes(chunk_tokens, [Group(Kind.FULL, engine.block_tokens)], layers)
        device = GatheringDevice(parts) if len(engine.block_shape) == 3 else TensorDevice(parts)
        device.fetch, device.store = self._timed(device.fetch), self._timed(device.store)
        self._copy_secs = 0.0
        self.memory = StagedMemory(layers, device, num_bytes)
        if isinstance(device, GatheringDevice):
            device.attach(self.memory.pool.memory, pin=True)

    def _timed(self, copy: Callable[[Sequence[Move]], None]) -> Callable[[Sequence[Move]], None]:
        def timed(moves: Sequence[Move]) -> None:
            began = time.perf_counter()
            copy(moves)
            self._copy_secs += time.perf_counter() - began

        return timed

    def spent(self) -> Counter[str]:
        return Counter(cpu=time.process_time(), copies=self._copy_secs)

    def blocks_of(self, num_tokens: int) -> tuple[int, ...]:
        return tuple(self._order[: -(-num_tokens // self._engine.block_tokens)])

    def fill(self) -> None:
        for number, tensor in enumerate(self.tensors):
            tensor.view(torch.int16)[self._order] = self._kv_of(number)

    def check_and_clear(self, num_tokens: int) -> None:
        """The cache must have a filled one's first tokens, and nothing else."""
        whole, rest = divmod(num_tokens, self._engine.block_tokens)
        for number, tensor in enumerate(self.tensors):
            expected = self._kv_of(number)
            expected[whole + 1 :] = expected[whole : whole + 1, ..., rest:, :] = 0
            if not torch.equal(tensor.view(torch.int16)[self._order], expected) or tensor[0].any():
                sys.exit(f"FAILED: layer {number} has wrong bytes after {num_tokens:,} tokens")
            tensor.zero_()

    def _kv_of(self, layer: int) -> torch.Tensor:
        device, shape = self._engine.device, (len(self._order), *self._engine.block_shape)
        seeded = torch.Generator(device).manual_seed(layer)
        words = torch.empty(shape, dtype=torch.int16, device=device).view(torch.int64)
        return words.random_(-(2**63), None, generator=seeded).view(torch.int16)


def step(memory: StagedMemory, forward_secs: float = 0) -> None:
    memory.pump(ends_step=False)
    if forward_secs:
        time.sleep(forward_secs)
    memory.pump(ends_step=True)
    if not forward_secs:
        time.sleep(IDLE_SECS)


def run_prefill(pipe: Pipe, engine: Engine, max_tokens: int) -> None:
    """For each (tokens, forward_secs): send a ticket, step until told to stop, and say the cost."""
    cache = Cache(engine, max_tokens, engine.prefill_tokens, seed=0)
    cache.fill()
    options = Options(SIGNER, encryption=False, connections=64)  # so the decode side chooses
    sender = Sender(cache.memory, [Endpoint(LOOPBACK, LOOPBACK.host)], options, ())
    control = ControlServer(LOOPBACK, [sender.info], SIGNER, lease_secs=600)
    while work := pipe.recv():
        (num_tokens, forward_secs), lease_id, before = work, new_lease_id(), cache.spent()
        control.open(Open(lease_id, lease_id, "digest", (cache.blocks_of(num_tokens),), num_tokens))
        sender.apply(control.take_orders()[0])
        pipe.send(Ticket(control.engine_id, LOOPBACK.host, control.port, lease_id, 0, "digest", {}))
        while not pipe.poll():
            step(cache.memory, forward_secs)
        pipe.recv()
        pipe.send(cache.spent() - before)
    sender.close()
    control.close()


class Decode:
    def __init__(self, pipe: Pipe, engine: Engine, max_tokens: int) -> None:
        self._pipe, self._cache = pipe, Cache(engine, max_tokens, engine.decode_tokens, seed=1)
        self.engine, self.memory = engine, self._cache.memory

    def load(
        self, receiver: Receiver, num_tokens: int, forward_secs: float = 0
    ) -> dict[str, float]:
        """Return the seconds that it took, and those that each end spent on it."""
        self._pipe.send((num_tokens, forward_secs))
        ticket, blocks = self._pipe.recv(), self._cache.blocks_of(num_tokens)
        before, began = self._cache.spent(), time.perf_counter()
        receiver.apply([Start("request", ticket, (0,), (blocks,), num_tokens)])
        while not (outcomes := receiver.take_finished()):
            step(self.memory)
        secs = {"load": time.perf_counter() - began}
        ours = self._cache.spent() - before
        self._pipe.send("stop")
        for side, spent in (("prefill", self._pipe.recv()), ("decode", ours)):
            secs |= {f"{side} {name}": value for name, value in spent.items()}
        if error := outcomes["request"].error:
            sys.exit(f"FAILED: {error}")
        self._cache.check_and_clear(num_tokens)
        return secs


def report(decode: Decode, ways: dict[str, Receiver], num_tokens: int, rounds: int) -> None:
    engine, num_bytes = decode.engine, num_tokens * TOKEN_BYTES
    secs, socket, busy = {name: defaultdict(list) for name in ways}, [], []
    usual = next(iter(ways))
    with bare_socket(num_bytes) as socket_secs:
        for receiver in ways.values():
            decode.load(receiver, num_tokens)  # connects
        for _ in range(rounds):
            socket.append(socket_secs())
            for name, receiver in ways.items():
                for figure, value in decode.load(receiver, num_tokens).items():
                    secs[name][figure].append(value)
            busy.append(decode.load(ways[usual], num_tokens, engine.forward_secs)["load"])

    def speed(some: list[float]) -> str:
        return f"{num_bytes / statistics.median(some) / 1e9:.2f} GB/s"

    print(f"{num_tokens:,} tokens, {num_bytes / 2**20:,.0f} MiB, medians of {rounds} rounds")
    print(f"  a bare socket: {speed(socket)}")
    for name, found in secs.items():
        sending, receiving = (
            statistics.median(found[f"{side} cpu"]) / num_bytes * 1e9
            for side in ("prefill", "decode")
        )
        print(f"  {name}: {speed(found['load'])}, {ratio(socket, found['load'])} of the socket;")
        print(f"    a GB/s takes {sending:.2f} cores to send and {receiving:.2f} to receive")
    print(f"  copies from the device: {speed(secs[usual]['prefill copies'])}", end=", ")
    print(f"and to it: {speed(secs[usual]['decode copies'])}")
    made_secs = [num_tokens / engine.prefill_tokens * engine.forward_secs] * rounds
    print(f"  a busy engine hands KV over at {ratio(made_secs, busy)} of its own pace", flush=True)


def read_arguments() -> tuple[Engine, argparse.Namespace]:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--device", type=str.lower, help="such as cuda:1; by default the first GPU")
    parser.add_argument("--layout", type=str.lower, choices=LAYOUTS, default="gpu")
    parser.add_argument("--tokens", type=int, nargs="+", default=[4096])
    parser.add_argument(
        "--connections", type=int, nargs="+", default=[Settings().most_connections, 1]
    )
    parser.add_argument("--rounds", type=int, default=5)
    options = parser.parse_args()
    name = options.device or ("cuda" if torch.cuda.is_available() else "cpu")
    engine = LAYOUTS[options.layout]._replace(device=name)
    if min(options.rounds, *options.tokens, *options.connections) < 1:
        parser.error("--rounds, --tokens and --connections must be at least 1")
    if options.layout == "gpu" and any(count % engine.block_tokens for count in options.tokens):
        parser.error(
            f"a GPU's blocks cross whole; give --tokens multiples of {engine.block_tokens}"
        )
    try:
        device = torch.zeros(1, device=name).device
    except (AssertionError, ImportError, RuntimeError) as error:
        parser.error(f"torch cannot use the device {name}: {str(error).splitlines()[0]}")
    if device.type == "cpu":
        why = "" if options.device else "torch finds no GPU. "
        print(f"{why}This runs on CPU tensors, so it says nothing about a device's copies.")
    else:
        print(f"On {torch.cuda.get_device_name(device) if device.type == 'cuda' else device}")
    return engine, options


def main() -> None:
    engine, options = read_arguments()
    most = options.connections[0]
    ways = {
        f"TCP, encrypted, {count} connection{'s' * (count > 1)}": Options(
            SIGNER, "tcp", True, count
        )
        for count in options.connections
    }
    ways["TCP, in the clear"] = Options(SIGNER, "tcp", False, most)
    ways["shared memory"] = Options(SIGNER, "shm", True, most)
    spawn, max_tokens = multiprocessing.get_context("spawn"), max(options.tokens)
    ours, theirs = spawn.Pipe()
    prefill = spawn.Process(target=run_prefill, args=(theirs, engine, max_tokens), daemon=True)
    prefill.start()
    theirs.close()  # so that its death ends this process too
    decode = Decode(ours, engine, max_tokens)
    with contextlib.ExitStack() as stack:
        receivers = {
            name: stack.enter_context(contextlib.closing(Receiver(decode.memory, 0, way, ())))
            for name, way in ways.items()
        }
        for num_tokens in options.tokens:
            report(decode, receivers, num_tokens, options.rounds)
    ours.send(None)
    prefill.join()
    print("Every byte of every load was right.")


if __name__ == "__main__":
    main()
