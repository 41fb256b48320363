"""The staged path between two processes, with RBLN's layout in CPU tensors, beside a bare socket.

The shapes are Llama-3.1-8B's: 32 layers of 8 heads of 128 in 16 bits, in blocks of 1,024 tokens.
Each process steps as an idle vLLM engine does, and stages through the default `staging_mb`. A busy
prefill engine is played by steps that each take as long as a forward pass.
"""

import argparse
import contextlib
import multiprocessing
import statistics
import time
from collections import defaultdict
from multiprocessing.connection import Connection as Pipe
from types import SimpleNamespace

import torch

from baton_connector.layout.groups import Group, Kind
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.memory.staged import StagedMemory
from baton_connector.transfer.receiver import Receiver
from baton_connector.transport.tcp import Connection
from baton_connector.vllm_adapter.rank.caches import pool_bytes
from baton_connector.vllm_adapter.rank.devices import TensorDevice
from baton_connector.vllm_adapter.rank.geometry import Layer, describe
from baton_connector.wire.signing import Signer
from baton_connector.wire.ticket import Ticket, new_lease_id
from bench.yardsticks import bare_socket, ratio
from tests.support.caches import Prefill

LAYERS, HEADS, HEAD_SIZE, BLOCK_TOKENS = 32, 8, 128, 1024
TOKEN_BYTES = LAYERS * 2 * HEADS * HEAD_SIZE * 2
PREFILL_CHUNK_TOKENS, DECODE_CHUNK_TOKENS = 512, 128  # in one forward pass, under `baton engine`
IDLE_SECS, FORWARD_SECS = 0.001, 0.1
SIGNER = Signer("a secret for a benchmark")


def blocks_of(num_tokens: int) -> tuple[int, ...]:
    return tuple(range(1, 1 - (-num_tokens // BLOCK_TOKENS)))


def open_cache(num_tokens: int, chunk_tokens: int) -> StagedMemory:
    torch.set_num_threads(1)
    num_blocks, parts = 1 + len(blocks_of(num_tokens)), []
    for number in range(LAYERS):
        tensor = torch.ones(num_blocks, 2, HEADS, 1, BLOCK_TOKENS, HEAD_SIZE, dtype=torch.float16)
        layer = Layer(str(number), 0, BLOCK_TOKENS, range(HEADS))
        parts.append((describe(layer, tensor, num_blocks, 0), tensor))
    num_bytes = pool_bytes(chunk_tokens, [Group(Kind.FULL, BLOCK_TOKENS)], parts)
    return StagedMemory([pages for pages, _ in parts], TensorDevice(parts), num_bytes)


def step(memory: StagedMemory, forward_secs: float = 0) -> None:
    memory.pump(ends_step=False)
    if forward_secs:
        time.sleep(forward_secs)
    memory.pump(ends_step=True)
    if not forward_secs:
        time.sleep(IDLE_SECS)


def run_prefill(pipe: Pipe, max_tokens: int) -> None:
    """For each (tokens, forward_secs): send a ticket, then step until told to stop."""
    memory = open_cache(max_tokens, PREFILL_CHUNK_TOKENS)
    prefill = Prefill([SimpleNamespace(memory=memory)], SIGNER)
    while work := pipe.recv():
        (num_tokens, forward_secs), lease_id, control = work, new_lease_id(), prefill.control
        control.open(Open(lease_id, lease_id, "digest", (blocks_of(num_tokens),), num_tokens))
        prefill.step()
        pipe.send(Ticket(control.engine_id, "127.0.0.1", control.port, lease_id, 0, "digest", {}))
        while not pipe.poll():
            step(memory, forward_secs)
        pipe.recv()
    prefill.close()


class Decode:
    def __init__(self, pipe: Pipe, max_tokens: int) -> None:
        self._pipe, self.memory = pipe, open_cache(max_tokens, DECODE_CHUNK_TOKENS)
        self.receivers = {
            name: Receiver(self.memory, 0, SIGNER, 10, name, ()) for name in ("tcp", "shm")
        }

    def load_secs(self, transport: str, num_tokens: int, forward_secs: float = 0) -> float:
        self._pipe.send((num_tokens, forward_secs))
        ticket, receiver = self._pipe.recv(), self.receivers[transport]
        began = time.perf_counter()
        receiver.apply([Start("request", ticket, (0,), (blocks_of(num_tokens),), num_tokens)])
        while not (outcomes := receiver.take_finished()):
            step(self.memory)
        secs = time.perf_counter() - began
        self._pipe.send("stop")
        assert outcomes["request"].num_bytes == num_tokens * TOKEN_BYTES, outcomes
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
    num_bytes, secs = num_tokens * TOKEN_BYTES, defaultdict(list)
    with bare_socket(num_bytes) as socket_secs:
        for transport in decode.receivers:
            decode.load_secs(transport, num_tokens)
        for _ in range(rounds):
            secs["socket"].append(socket_secs())
            for transport in decode.receivers:
                secs[transport].append(decode.load_secs(transport, num_tokens))
            secs["busy"].append(decode.load_secs("tcp", num_tokens, FORWARD_SECS))
    print(f"{num_tokens:,} tokens, {num_bytes / 2**20:,.0f} MiB, medians of {rounds} rounds")
    for name in decode.receivers:
        line = f"  {name}: {num_bytes / statistics.median(secs[name]) / 1e9:.2f} GB/s"
        print(f"{line}, {ratio(secs['socket'], secs[name])} of a bare socket")
    made_secs = [num_tokens / PREFILL_CHUNK_TOKENS * FORWARD_SECS] * rounds
    print(f"  a busy engine hands KV over at {ratio(made_secs, secs['busy'])} of its own pace")
    print(f"  bytes on the wire: {decode.wire_bytes(num_tokens) / num_bytes:.5f} of the KV")


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--tokens", type=int, nargs="+", default=[2100, 21000])
    parser.add_argument("--rounds", type=int, default=9)
    options = parser.parse_args()
    spawn = multiprocessing.get_context("spawn")
    ours, theirs = spawn.Pipe()
    prefill = spawn.Process(target=run_prefill, args=(theirs, max(options.tokens)), daemon=True)
    prefill.start()
    decode = Decode(ours, max(options.tokens))
    with contextlib.ExitStack() as stack:
        for receiver in decode.receivers.values():
            stack.callback(receiver.close)
        for num_tokens in options.tokens:
            report(decode, num_tokens, options.rounds)
    ours.send(None)
    prefill.join()


if __name__ == "__main__":
    main()
