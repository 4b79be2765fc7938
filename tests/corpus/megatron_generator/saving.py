"""Saves a case as Megatron-LM's trainer would."""

from __future__ import annotations

import io
import random
from collections import OrderedDict
from collections.abc import Sequence
from pathlib import Path
from typing import Any

import numpy as np
import torch
import torch.distributed as dist
from megatron.core import dist_checkpointing, parallel_state

from .arguments import training_args
from .case import ITERATION, Case, StateDict
from .models import build, chunk_keys, load_dist, sharded, sharding_metadata
from .naming import rank_file, stored_names


def rng_state() -> list[StateDict]:
    random.seed(1234)
    np.random.seed(1234)
    stand_in = torch.zeros(16, dtype=torch.uint8)
    return [
        {
            "random_rng_state": random.getstate(),
            "np_rng_state": np.random.get_state(),
            "torch_rng_state": torch.get_rng_state(),
            "cuda_rng_state": stand_in,
            "rng_tracker_states": {"model-parallel-rng": stand_in.clone()},
        }
    ]


def te_extra_state(key: str) -> io.BytesIO | torch.Tensor:
    """Stand-ins for the two forms that Transformer Engine releases give `_extra_state`."""
    if ".mlp." in key:
        return torch.empty(0, dtype=torch.uint8)
    buffer = io.BytesIO()
    torch.save(None, buffer)
    return buffer


def optimizer_state(chunk: Any, state: StateDict) -> StateDict:
    """Sharded state of Megatron's distributed optimizer after a step that moves no weight."""
    from megatron.core.distributed import DistributedDataParallel, DistributedDataParallelConfig
    from megatron.core.optimizer import OptimizerConfig, get_megatron_optimizer

    # The optimizer asks for CUDA scalars and accepts only parameters of a CUDA type.
    real_type, real_tensor = torch.Tensor.type, torch.tensor
    torch.tensor = lambda *args, **kwargs: real_tensor(*args, **kwargs | {"device": "cpu"})
    torch.Tensor.type = lambda self, *args, **kwargs: (  # type: ignore[method-assign]
        real_type(self, *args, **kwargs) if args or kwargs else real_type(self).replace("torch.", "torch.cuda.")
    )
    settings = DistributedDataParallelConfig(use_distributed_optimizer=True)
    wrapped = DistributedDataParallel(chunk.config, settings, chunk)
    config = OptimizerConfig(lr=0.0, bf16=True, params_dtype=torch.bfloat16, use_distributed_optimizer=True)
    optimizer = get_megatron_optimizer(config, [wrapped])
    adam = optimizer.chained_optimizers[0].optimizer
    for group in adam.param_groups:
        for parameter in group["params"]:
            parameter.grad = torch.randn_like(parameter)
    adam.step()
    metadata = sharding_metadata() | {"distrib_optim_sharding_type": "dp_reshardable"}
    result: StateDict = optimizer.sharded_state_dict(state, metadata=metadata)
    return result


def save_dist(case: Case, chunks: Sequence[Any], state: StateDict) -> None:
    from megatron.core.dist_checkpointing.mapping import ShardedObject
    from megatron.core.dist_checkpointing.strategies.fully_parallel import (
        FullyParallelSaveStrategyWrapper,
    )
    from megatron.core.dist_checkpointing.strategies.torch import TorchDistSaveShardedStrategy

    content = sharding_metadata()
    replicas = content.pop("dp_cp_group")
    state |= sharded(chunks)
    if case.optimizer:
        state["optimizer"] = optimizer_state(chunks[0], state)
        content["distrib_optim_sharding_type"] = "dp_reshardable"
    shape = [case.pp, case.tp]
    offset = [
        parallel_state.get_pipeline_model_parallel_rank(),
        parallel_state.get_tensor_model_parallel_rank(),
    ]
    replica = replicas.rank()
    if case.ep > 1:
        shape, offset, replica = [*shape, replicas.size()], [*offset, replica], 0
    state["rng_state"] = ShardedObject("rng_state", rng_state(), tuple(shape), tuple(offset), replica_id=replica)
    folder = Path("checkpoint", case.folder)
    folder.mkdir(parents=True, exist_ok=True)
    dist.barrier()
    strategy = FullyParallelSaveStrategyWrapper(TorchDistSaveShardedStrategy("torch_dist", 1), replicas)
    dist_checkpointing.save(state, str(folder), strategy, content_metadata=content)


def save_case(case: Case, unsharded: Path) -> None:
    chunks = build(case, case.model.dtype)
    load_dist(chunks, unsharded)
    state: StateDict = {
        "args": training_args(case),
        "checkpoint_version": 3.0,
        "iteration": ITERATION,
        "num_floating_point_operations_so_far": 0,
    }
    if case.format == "torch_dist":
        save_dist(case, chunks, state)
        return
    for key, chunk in zip(chunk_keys(chunks), chunks, strict=True):
        own = chunk.state_dict_for_save_checkpoint()
        if case.te_names or case.format == "modelscope":
            own = OrderedDict(
                (name, te_extra_state(old) if own[old] is None and "layers" in old else own[old])
                for old, name in stored_names(case, chunk).items()
            )
        state[key] = own
    state["rng_state"] = rng_state()
    if case.format == "modelscope":
        state = {"module": state["model"]} if case.tp == 1 else dict(state["model"])
    if parallel_state.get_expert_data_parallel_rank() == 0:
        rank_file(case).parent.mkdir(parents=True, exist_ok=True)
        torch.save(state, rank_file(case))
