"""Random caches in torch tensors, through a whole transfer. They lie on a GPU if there is one.

This file needs no vLLM, so that it runs on any machine with torch.
"""

import contextlib
import time
from typing import NamedTuple

import torch
from hypothesis import given, settings
from hypothesis import strategies as st

from baton_connector.layout.plan import first_head
from baton_connector.ledger.leases import Open
from baton_connector.ledger.loads import Start
from baton_connector.memory.host import HostMemory
from baton_connector.memory.staged import StagedMemory
from baton_connector.vllm_adapter.rank.devices import GatheringDevice, TensorDevice
from baton_connector.vllm_adapter.rank.geometry import Layer, describe
from baton_connector.wire.signing import NO_SECRET
from tests.support.caches import Prefill, receiving

DEVICE = "cuda" if torch.cuda.is_available() else "cpu"

# A tensor's axes, outermost first: Blocks, keys and Values, Heads, 1, Tokens, and a token's Data.
# Orders within one family may pair with each other.
FAMILIES = {
    "rbln": ["BVH1TD", "VBH1TD"],
    "mla": ["BTD"],
    "vllm": ["BHTD"],
}


class Model(NamedTuple):
    family: str
    dtype: torch.dtype
    heads: int
    block_size: int
    head_size: int
    groups: list  # of each layer


class Placement(NamedTuple):
    axes: str
    num_ranks: int
    num_blocks: int
    packing: str
    is_staged: bool
    tables: list  # of each group


class Rank:
    def __init__(self, model, place, rank, seed):
        first = first_head(rank, place.num_ranks, model.heads)
        self.heads = range(first, first + max(1, model.heads // place.num_ranks))
        sizes = dict(B=place.num_blocks, V=2, H=len(self.heads), T=model.block_size)  # noqa: C408
        shape = [{**sizes, "D": model.head_size, "1": 1}[axis] for axis in place.axes]
        count = len(model.groups)
        # One buffer, with layers one after another, or side by side within each block.
        axis = place.axes.index("B") + 1 if place.packing == "by block" else 0
        noise = torch.Generator().manual_seed(seed)
        buffer = torch.randint(100, (*shape[:axis], count, *shape[axis:]), generator=noise)
        is_on_gpu = place.is_staged and model.family == "vllm"  # the others are an NPU's
        self.buffer = buffer.to(DEVICE if is_on_gpu else "cpu", model.dtype)
        tensors = self.buffer.unbind(axis)
        self.views = [in_one_order(tensor, place.axes) for tensor in tensors]
        layers = [
            Layer(str(n), g, model.block_size, self.heads) for n, g in enumerate(model.groups)
        ]
        pages = [
            describe(*one, place.num_blocks, rank) for one in zip(layers, tensors, strict=True)
        ]
        if place.is_staged:
            kind = GatheringDevice if model.family == "vllm" else TensorDevice
            device = kind(list(zip(pages, tensors, strict=True)))
            self.memory = StagedMemory(pages, device, 2 << 20)
            if kind is GatheringDevice:
                device.attach(self.memory.pool.memory, pin=True)
        else:
            data = self.buffer.view(torch.uint8).view(-1).numpy().data
            self.memory = HostMemory([(one, data) for one in pages])


def in_one_order(tensor, axes):
    """A view as [blocks, heads, tokens, ...]."""
    if "H" not in axes:
        return tensor.unsqueeze(1)
    return tensor.movedim([axes.index(axis) for axis in "BHT"], (0, 1, 2))


@st.composite
def cases(draw):
    family = draw(st.sampled_from(list(FAMILIES)))
    model = Model(
        family,
        draw(st.sampled_from([torch.float16, torch.bfloat16, torch.float32, torch.uint8])),
        heads=1 if family == "mla" else draw(st.sampled_from([1, 2, 4])),
        block_size=draw(st.sampled_from([3, 16, 1024])),
        head_size=draw(st.sampled_from([4, 40])),
        groups=[0, *draw(st.lists(st.integers(0, 1), max_size=3))],
    )
    num_tokens = draw(st.integers(1, 4 * model.block_size))
    length = -(-num_tokens // model.block_size)

    def placement():
        num_blocks = draw(st.integers(5, 9))
        return Placement(
            draw(st.sampled_from(FAMILIES[family])),
            draw(st.sampled_from([1, 2, 4])),
            num_blocks,
            draw(st.sampled_from(["by layer", "by block"])),
            draw(st.booleans()),
            [draw(st.permutations(range(1, num_blocks)))[:length] for _ in range(2)],
        )

    # Before each group's first block that crosses, prefill has null blocks.
    firsts = tuple(draw(st.integers(0, length - 1)) for _ in range(2))
    return model, placement(), placement(), firsts, num_tokens


@settings(max_examples=150, deadline=None, derandomize=True)
@given(cases(), st.sampled_from(["tcp", "shm"]))
def test_just_the_prompts_values_cross_between_any_two_layouts(case, transport):
    model, theirs, ours, firsts, num_tokens = case
    sources = []
    for rank in range(theirs.num_ranks):  # ranks that share a head hold the same values
        sources.append(Rank(model, theirs, rank, first_head(rank, theirs.num_ranks, model.heads)))
    with contextlib.ExitStack() as stack:
        prefill = stack.enter_context(contextlib.closing(Prefill(sources, NO_SECRET)))
        ticket = prefill.lease([])
        held = tuple((0,) * n + tuple(t[n:]) for n, t in zip(firsts, theirs.tables, strict=True))
        for sender in prefill.senders:
            sender.apply([Open(ticket.lease_id, "request", "digest", held, num_tokens)])
        wanted = tuple(tuple(t[n:]) for n, t in zip(firsts, ours.tables, strict=True))
        for rank in range(ours.num_ranks):
            target, expected = Rank(model, ours, rank, 99), Rank(model, ours, rank, 99)
            num_bytes = expect(model, sources, expected, held, ours.tables, firsts, num_tokens)
            receiver = stack.enter_context(
                contextlib.closing(receiving(target.memory, rank, NO_SECRET, 10, transport, ()))
            )
            receiver.apply([Start("request", ticket, firsts, wanted, num_tokens)])
            while not (outcomes := receiver.take_finished()):
                for one in (*sources, target):
                    one.memory.pump(ends_step=True)
                time.sleep(0.0005)
            assert (outcomes["request"].error, outcomes["request"].num_bytes) == (None, num_bytes)
            assert torch.equal(target.buffer, expected.buffer)


def expect(model, sources, target, their_tables, our_tables, firsts, num_tokens):
    """Do the load by indexing, and return its size."""
    num_bytes = 0
    for layer, group in enumerate(model.groups):
        for index in range(firsts[group], len(our_tables[group])):
            # Only the vendor's kernels are known to keep a head's tokens one after another.
            valid = None if model.family == "vllm" else num_tokens - index * model.block_size
            for head in target.heads:
                source = next(source for source in sources if head in source.heads)
                values = source.views[layer][their_tables[group][index], head - source.heads[0]]
                place = target.views[layer][our_tables[group][index], head - target.heads[0]]
                place[:valid].copy_(values[:valid])
                num_bytes += values[:valid].nbytes
    return num_bytes
