"""Gives vLLM's CPU ranks what a data-parallel mixture of experts needs, or its first step fails.

They lack two collectives, and their kernel knows nothing of other ranks' experts. Name
`Gathering` in `--worker-extension-cls`.
"""

import torch
from vllm.distributed.device_communicators.cpu_communicator import CpuCommunicator
from vllm.model_executor.layers.fused_moe.experts.cpu_moe import CPUUnquantizedExperts

_apply = CPUUnquantizedExperts.apply


class Gathering:
    pass


def _rows(self, sizes):
    first = sum(sizes[: self.rank_in_group])
    return slice(first, first + sizes[self.rank_in_group])


def _all_gatherv(self, input_, dim=0, sizes=None):
    if not isinstance(input_, torch.Tensor):
        return [_all_gatherv(self, each, dim, sizes) for each in input_]
    sizes = sizes or [len(input_)] * self.world_size
    whole = input_.new_zeros(sum(sizes), *input_.shape[1:])
    whole[_rows(self, sizes)] = input_
    return self.all_reduce(whole)


def _reduce_scatterv(self, input_, dim=0, sizes=None):
    sizes = sizes or [len(input_) // self.world_size] * self.world_size
    return self.all_reduce(input_.clone())[_rows(self, sizes)]


def _apply_own(self, *, topk_ids, topk_weights, expert_map, **rest):
    if expert_map is not None:
        own = expert_map[topk_ids.long()].to(topk_ids.dtype)
        topk_ids, topk_weights = own.clamp(min=0), topk_weights * (own >= 0)
    _apply(self, topk_ids=topk_ids, topk_weights=topk_weights, expert_map=None, **rest)


CPUUnquantizedExperts.apply = _apply_own
CpuCommunicator.all_gatherv = _all_gatherv
CpuCommunicator.reduce_scatterv = _reduce_scatterv
