"""The staged path between two processes, beside a bare socket. It needs torch, but not vLLM.

The shapes are Llama-3.1-8B's: 32 layers of 8 heads of 128 in 16 bits. The cache has RBLN's layout
in CPU tensors or, with `--gpu`, vLLM's layout on a CUDA device. Each process steps as an idle vLLM
engine does, and stages through the default `staging_mb`. A busy prefill engine is played by steps
that each take as long as a forward pass. Every byte of each load is checked.
"""

import argparse
import contextlib
import multiprocessing
import random
import statistics
import time
from collections import defaultdict
from multiprocessing.connection import Connection as Pipe
from typing import NamedTuple

import torch

from baton_connector.layout.groups import Group, Kind
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.memory.pool import pool_bytes
from baton_connector.memory.staged import StagedMemory
from baton_connector.transfer.receiver import Receiver
from baton_connector.transport.tcp import Connection
from baton_connector.vllm_adapter.rank.devices import GatheringDevice, TensorDevice
from baton_connector.vllm_adapter.rank.geometry import Layer, describe
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import Ticket, new_lease_id
from bench.yardsticks import bare_socket, ratio
from tests.support.caches import Prefill

LAYERS, HEADS, HEAD_SIZE = 32, 8, 128
TOKEN_BYTES = LAYERS * 2 * HEADS * HEAD_SIZE * 2
IDLE_SECS = 0.001
SIGNER = Signer("a secret for a benchmark")


class Engine(NamedTuple):
    device: str
    block_shape: tuple[int, ...]  # whose last axis but one counts tokens
    prefill_tokens: int  # in one forward pass, under `baton engine`
    decode_tokens: int
    forward_secs: float

    @property
    def block_tokens(self) -> int:
        return self.block_shape[-2]


RBLN = Engine("cpu", (2, HEADS, 1, 1024, HEAD_SIZE), 512, 128, 0.1)
GPU = Engine("cuda", (HEADS, 16, 2 * HEAD_SIZE), 8192, 8192, 0.17)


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
        device = TensorDevice(parts) if engine == RBLN else GatheringDevice(parts)
        self.memory = StagedMemory(layers, device, num_bytes)
        if isinstance(device, GatheringDevice):
            device.attach(self.memory.pool.memory, pin=True)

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
            assert torch.equal(tensor.view(torch.int16)[self._order], expected), number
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
    """For each (tokens, forward_secs): send a ticket, then step until told to stop."""
    cache = Cache(engine, max_tokens, engine.prefill_tokens, seed=0)
    cache.fill()
    prefill = Prefill([cache], SIGNER)
    while work := pipe.recv():
        (num_tokens, forward_secs), lease_id, control = work, new_lease_id(), prefill.control
        control.open(Open(lease_id, lease_id, "digest", (cache.blocks_of(num_tokens),), num_tokens))
        prefill.step()
        pipe.send(Ticket(control.engine_id, "127.0.0.1", control.port, lease_id, 0, "digest", {}))
        while not pipe.poll():
            step(cache.memory, forward_secs)
        pipe.recv()
    prefill.close()


class Decode:
    def __init__(self, pipe: Pipe, engine: Engine, max_tokens: int) -> None:
        self._pipe, self._cache = pipe, Cache(engine, max_tokens, engine.decode_tokens, seed=1)
        self.engine, self.memory = engine, self._cache.memory
        self.receivers = {
            name: Receiver(self.memory, 0, SIGNER, 10, name, ()) for name in ("tcp", "shm")
        }

    def load_secs(self, transport: str, num_tokens: int, forward_secs: float = 0) -> float:
        self._pipe.send((num_tokens, forward_secs))
        ticket, receiver = self._pipe.recv(), self.receivers[transport]
        blocks, began = self._cache.blocks_of(num_tokens), time.perf_counter()
        receiver.apply([Start("request", ticket, (0,), (blocks,), num_tokens)])
        while not (outcomes := receiver.take_finished()):
            step(self.memory)
        secs = time.perf_counter() - began
        self._pipe.send("stop")
        assert outcomes["request"].num_bytes == num_tokens * TOKEN_BYTES, outcomes
        self._cache.check_and_clear(num_tokens)
        return secs

    def wire_bytes(self, num_tokens: int) -> int:
        """All that one load over an open connection sends and receives, frames included."""
        counts, move = [], Connection._move

        def count(connection: Connection, call: object, buffers: list[memoryview]) -> None:
            counts.extend(map(len, buffers))
            move(connection, call, buffers)

        Connection._move = count
        try:
            self.load_secs("tcp", num_tokens)
        finally:
            Connection._move = move
        return sum(counts)


def report(decode: Decode, num_tokens: int, rounds: int) -> None:
    engine, num_bytes, secs = decode.engine, num_tokens * TOKEN_BYTES, defaultdict(list)
    with bare_socket(num_bytes) as socket_secs:
        for transport in decode.receivers:
            decode.load_secs(transport, num_tokens)
        for _ in range(rounds):
            secs["socket"].append(socket_secs())
            for transport in decode.receivers:
                secs[transport].append(decode.load_secs(transport, num_tokens))
            secs["busy"].append(decode.load_secs("tcp", num_tokens, engine.forward_secs))
    print(f"{num_tokens:,} tokens, {num_bytes / 2**20:,.0f} MiB, medians of {rounds} rounds")
    for name in decode.receivers:
        line = f"  {name}: {num_bytes / statistics.median(secs[name]) / 1e9:.2f} GB/s"
        print(f"{line}, {ratio(secs['socket'], secs[name])} of a bare socket")
    made_secs = [num_tokens / engine.prefill_tokens * engine.forward_secs] * rounds
    print(f"  a busy engine hands KV over at {ratio(made_secs, secs['busy'])} of its own pace")
    print(f"  bytes on the wire: {decode.wire_bytes(num_tokens) / num_bytes:.5f} of the KV")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2096, 21008])
    parser.add_argument("--gpu", action="store_true")
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    engine, max_tokens = GPU if options.gpu else RBLN, max(options.tokens)
    if options.gpu and any(count % GPU.block_tokens for count in options.tokens):
        parser.error(f"a GPU's blocks cross whole; give --tokens multiples of {GPU.block_tokens}")
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    prefill = spawn.Process(target=run_prefill, args=(theirs, engine, max_tokens), daemon=True)
    prefill.start()
    decode = Decode(ours, engine, max_tokens)
    with contextlib.ExitStack() as stack:
        for receiver in decode.receivers.values():
            stack.callback(receiver.close)
        for num_tokens in options.tokens:
            report(decode, num_tokens, options.rounds)
    ours.send(None)
    prefill.join()


if __name__ == "__main__":
    main()
