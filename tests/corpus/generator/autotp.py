"""One rank of an AutoTP run, whose truth is joined from the tensor-parallel peers."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from typing import Any

import torch
from torch import Tensor

from .case import CURRENT, Case
from .cpu import deepspeed
from .engines import start_engine, train
from .prepare import trainable_model
from .truth import Truth, read_truth, working_value

Join = Callable[[Sequence[Tensor]], Tensor]


def join_fused(rows: Sequence[int]) -> Join:
    """Each shard holds its share of every part of a fused projection."""

    def join(shards: Sequence[Tensor]) -> Tensor:
        pieces = [shard.split([size * len(shard) // sum(rows) for size in rows]) for shard in shards]
        return torch.cat([torch.cat(part) for part in zip(*pieces, strict=True)])

    return join


def find_join(name: str, shards: Sequence[Tensor], whole: Tensor, config: Any) -> Join:
    """The way of joining that turns the untrained shards back into the untrained tensor."""
    axes = [axis for axis, size in enumerate(whole.shape) if size != shards[0].shape[axis]]
    joins: list[Join] = [lambda parts: torch.cat(list(parts), axes[0]) if axes else parts[0]]
    if "qkv_proj" in name:
        shared = (len(whole) - config.hidden_size) // 2
        joins.append(join_fused([config.hidden_size, shared, shared]))
    if "gate_up_proj" in name:
        joins.append(join_fused([len(whole) // 2] * 2))
    for join in joins:
        if torch.equal(join(shards), whole):
            return join
    raise LookupError(f"no known way to join {name}")


def run_autotp(case: Case) -> None:
    size = case.config["tensor_parallel"]["autotp_size"]
    module = trainable_model(case)
    untrained = {name: tensor.clone() for name, tensor in module.state_dict().items()}
    if case.release != CURRENT:  # older releases do not split the model in `initialize`
        deepspeed.accelerator.get_accelerator().current_device = lambda: "cpu"
        module = deepspeed.tp_model_init(module, tp_size=size, dtype=case.dtype)
    engine = start_engine(case, module)
    if module.config.model_type == "phi3":  # its forward pass slices qkv_proj's output by this count
        module.config.num_attention_heads //= size
        module.config.head_dim = module.model.layers[0].self_attn.head_dim
    local = {name: working_value(tensor) for name, tensor in module.state_dict(keep_vars=True).items()}
    before = Truth(local).from_all_ranks()[:size]
    truth = read_truth(train(case, engine))
    after = truth.from_all_ranks()[:size]
    for name, whole in untrained.items():
        join = find_join(name, [peer.tensors[name] for peer in before], whole, module.config)
        truth.tensors[name] = join([peer.tensors[name] for peer in after])
    if case.release == CURRENT:  # older releases fail to gather a fused projection
        for name, whole in (engine._consolidated_16bit_state_dict() or {}).items():
            assert torch.equal(truth.tensors[name].to(whole.dtype), whole), name
    truth.write()
