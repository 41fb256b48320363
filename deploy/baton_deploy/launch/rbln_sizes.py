"""Chooses an RBLN engine's block and chunk sizes, so that its kernels can store every chunk."""

import argparse
import math
from typing import NamedTuple

import click

from baton_deploy.launch import model
from baton_proxy.fleet.engine import BOTH, Pool, Role

_BLOCK_TOKENS = 1024
# A chunk is padded to its full size, and a decode engine mostly prefills short prompts. Small
# chunks do not shorten a stall: no decode step runs until every waiting prefill has ended.
# A two-way engine's chunk is the least stall that a prompt can cause. With a decode step it must
# fit the ITL target, or no prompt could run unsplit. It still has to prefill long prompts well.
_CHUNK_TOKENS = {Role.PREFILL: 512, Role.DECODE: 128, BOTH: 256}
_ROUND_TOKENS = 64


class Sizes(NamedTuple):
    block: int
    chunk: int
    follows_chunk: bool = False  # so an engine with another chunk size gets other blocks


def choose_sizes(role: Pool, model_name: str, given: argparse.Namespace, may_span: bool) -> Sizes:
    """Choose both sizes. `may_span` says that the chip can store a chunk across two blocks."""
    context = given.max_model_len or math.inf
    window = sliding_window(model_name, given) or 1
    usual = block = given.block_size or _usual_block(context, window)

    def fits(chunk: int) -> bool:
        return chunk <= block and (block % chunk == 0 or may_span or block >= context)

    if not (chunk := given.max_num_batched_tokens):
        sizes = filter(fits, range(min(_CHUNK_TOKENS[role], block), 0, -1))
        return Sizes(block, max(sizes, key=lambda size: size == block or size % _ROUND_TOKENS == 0))
    if not fits(chunk) and not given.block_size:
        unit = math.lcm(chunk, window)
        block = int(min(math.ceil(usual / unit) * unit, context))
    if not fits(chunk) or (block != usual and block % window):
        raise click.ClickException(
            f"A chunk of {chunk} tokens would span two blocks of {usual}, which this NPU cannot "
            f"store; give a --max-num-batched-tokens that divides {usual}"
            + (", or leave out --block-size." if given.block_size else ".")
        )
    return Sizes(block, chunk, follows_chunk=block != usual)


def sliding_window(model_name: str, given: argparse.Namespace) -> int | None:
    config = model.text_config(model_name)
    window = config.get("sliding_window") if config.get("use_sliding_window", True) else None
    if given.disable_sliding_window or not isinstance(window, int) or window <= 0:
        return None
    return window


def _usual_block(context: float, window: int) -> int:
    """Return the default block size of every role. The vendor's kernel needs whole windows."""
    block = math.lcm(int(min(_BLOCK_TOKENS, context)), window)
    if block > context:
        raise click.ClickException(
            f"Whole sliding windows of {window} tokens would need blocks of {block}, more than the "
            f"context of {context}; pass vLLM --disable-sliding-window, or a --block-size."
        )
    return block
