"""A model whose "KV" is arithmetic, so that each step can check all the KV that it attends to.

Every value depends on the whole prompt up to its token, on its layer, and on its place in the
token's entry. All of them are exact in 16 bits.
"""

from typing import NamedTuple

import torch

_MODULUS = 2039

torch.set_num_threads(1)  # on tensors this small, more threads only wait for each other


class Layer(NamedTuple):
    group: int
    kv: torch.Tensor  # a view of the cache as [blocks, tokens, ...]; one "token" for a state
    window: int = 0
    chunk: int = 0
    is_state: bool = False


def forward(layers, tables, token_ids, start):
    """Compute the tokens from `start` on."""
    sums, stop = torch.tensor(token_ids).cumsum(0), len(token_ids)
    for number, layer in enumerate(layers):
        table, block_size = torch.tensor(tables[layer.group]), layer.kv.shape[1]
        if layer.is_state:
            if start:
                _check(layer.kv[table[0]], _values(layer, number, sums[start - 1 : start]))
            layer.kv[table[0]] = _values(layer, number, sums[-1:])
            continue
        first = max(0, start - layer.window + 1) if layer.window else 0
        first = start - start % layer.chunk if layer.chunk else first
        places = torch.arange(first, stop)
        blocks, slots = table[places // block_size], places % block_size
        assert blocks.all(), "a token attends to the null block"
        values, old = _values(layer, number, sums[first:]), start - first
        _check(layer.kv[blocks[:old], slots[:old]], values[:old])
        layer.kv[blocks[old:], slots[old:]] = values[old:]


def _values(layer, number, sums):
    entry = layer.kv.shape[2:]
    spread = torch.arange(entry.numel()).view(entry) * 7 + number * 131
    return ((sums.view(-1, *[1] * len(entry)) + spread) % _MODULUS).to(layer.kv.dtype)


def _check(found, expected):
    assert torch.equal(found, expected.expand_as(found)), "wrong KV"
