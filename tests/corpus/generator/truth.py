"""Read the true weights from a live DeepSpeed engine, without looking at any checkpoint file."""

from __future__ import annotations

import json
from dataclasses import dataclass, field
from itertools import chain
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
from safetensors.torch import save_file
from torch import Tensor, nn

from .cpu import deepspeed

Tensors = dict[str, Tensor]


def working_value(parameter: nn.Parameter) -> Tensor:
    """The whole tensor that the forward pass uses."""
    if not hasattr(parameter, "ds_id"):
        return parameter.detach().clone()
    with deepspeed.zero.GatheredParameters([parameter]):
        return parameter.detach().clone().view(parameter.ds_shape)


def gather_flat(local: Tensor) -> Tensor:
    parts = [torch.empty_like(local) for _ in range(dist.get_world_size())]
    dist.all_gather(parts, local.detach().contiguous())
    return torch.cat(parts)


def master_by_address(optimizer: Any, parameter: nn.Parameter) -> Tensor:
    """A master sits where the working copy sits in its own flat buffer."""
    sharded = hasattr(parameter, "ds_id")
    view = parameter.ds_tensor if sharded else parameter
    if sharded:
        pairs = zip(optimizer.fp16_partitioned_groups_flat, optimizer.fp32_partitioned_groups_flat, strict=True)
    else:
        flats = getattr(optimizer, "bit16_groups_flat", None) or optimizer.fp16_groups_flat
        pairs = zip(flats, optimizer.single_partition_of_fp32_groups, strict=True)
    for flat, masters in pairs:
        start = (view.data_ptr() - flat.data_ptr()) // flat.element_size()
        if 0 <= start < flat.numel():
            span = slice(start, start + view.numel())
            if sharded:
                return gather_flat(masters[span])[: parameter.ds_numel].view(parameter.ds_shape)
            return gather_flat(masters)[span].view(parameter.shape)
    raise LookupError("the parameter is in no flat buffer")


def unsharded_flat_master(optimizer: Any, parameter: nn.Parameter) -> Tensor:
    """Without ZeRO, a fused optimizer has one whole flat master for each group."""
    for group, masters in zip(optimizer.fp16_groups, optimizer.fp32_groups_flat, strict=True):
        for member, master in zip(group, masters.detach().split([p.numel() for p in group]), strict=True):
            if member is parameter:
                return master.view(parameter.shape)
    raise LookupError("the parameter is in no group")


def master_value(engine: Any, parameter: nn.Parameter, working: Tensor) -> Tensor:
    optimizer = engine.optimizer
    if type(optimizer).__name__ == "FP16_UnfusedOptimizer":
        if working.dtype == torch.bfloat16 and deepspeed.__version__.startswith("0.18."):
            return working  # that release saves no masters
        pairs = zip(chain(*optimizer.fp16_groups), chain(*optimizer.fp32_groups), strict=True)
        return next(master for low, master in pairs if low is parameter).detach().clone()
    if type(optimizer).__name__ == "FP16_Optimizer":
        return unsharded_flat_master(optimizer, parameter).clone()
    plain = isinstance(optimizer, torch.optim.Optimizer) and not hasattr(optimizer, "bf16_groups")
    if plain and not engine.zero_optimization():
        return working
    # DeepSpeed's own accessor looks in the wrong place when the group is reordered.
    reordered = getattr(optimizer, "round_robin_gradients", False)
    if not reordered and (hasattr(parameter, "_hp_mapping") or hasattr(parameter, "_z3_optimizer")):
        return deepspeed.utils.safe_get_full_fp32_param(parameter).detach().float().clone()
    return master_by_address(optimizer, parameter).clone()


@dataclass
class Truth:
    tensors: Tensors = field(default_factory=dict)
    kinds: dict[str, str] = field(default_factory=dict)  # trainable, frozen or buffer
    tied: dict[str, str] = field(default_factory=dict)  # alias -> first name

    def write(self) -> None:
        """Rank 0 writes truth.safetensors and the start of case.json in the working folder."""
        if dist.get_rank() == 0:
            tensors = {name: value.contiguous().clone() for name, value in self.tensors.items()}
            save_file(tensors, "truth.safetensors")
            facts = {
                kind: [name for name, found in self.kinds.items() if found == kind] for kind in ("frozen", "buffer")
            }
            summary = {"tied": self.tied, "buffers": facts["buffer"], "frozen": facts["frozen"]}
            Path("case.json").write_text(json.dumps(summary))

    def from_all_ranks(self) -> list[Truth]:
        everyone: list[Any] = [None] * dist.get_world_size()
        dist.all_gather_object(everyone, self)
        return everyone


def read_truth(engine: Any) -> Truth:
    """Every rank calls this. Each master must round to the weight the model really uses."""
    assert engine.global_steps > engine.skipped_steps
    truth, first_names = Truth(), {}
    # Not the module's own method: TRL's value head wrapper renames and drops entries in it.
    for name, tensor in nn.Module.state_dict(engine.module, keep_vars=True).items():
        if first_names.setdefault(id(tensor), name) != name:
            truth.tied[name] = first_names[id(tensor)]
        if not isinstance(tensor, nn.Parameter):
            truth.tensors[name], truth.kinds[name] = tensor.detach().clone(), "buffer"
            continue
        value = working = working_value(tensor)
        if tensor.requires_grad:
            value = master_value(engine, tensor, working) if working.numel() else working.float()
            assert torch.equal(value.to(working.dtype), working), name
            assert value.isfinite().all() and ("lora_B" not in name or value.any()), name
        truth.tensors[name] = value
        truth.kinds[name] = "trainable" if tensor.requires_grad else "frozen"
    return truth
