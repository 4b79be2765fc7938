"""Write a model as the Trainer's step folder of an fp32 run on two ranks."""

from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
from torch import nn
from transformers import PreTrainedModel

from benchmarks.zero_files import STEP, ZeroFiles

RANKS = 2


def write_step(model: PreTrainedModel, step_dir: Path, stage: int) -> None:
    """Stage 3 leaves the model without its weights, as DeepSpeed does."""
    model.config.save_pretrained(step_dir)
    (step_dir / "trainer_state.json").write_text(f'{{"global_step": {STEP}}}')

    trainable, frozen = {}, {}
    for name, parameter in model.named_parameters():
        (trainable if parameter.requires_grad and parameter.numel() else frozen)[name] = parameter.detach()
    shapes = {name: tensor.shape for name, tensor in trainable.items()}
    files = ZeroFiles(step_dir / f"global_step{STEP}", stage, RANKS, shapes, bf16=False)
    files.create()
    for rank in range(RANKS):
        files.save_optimizer(rank, files.partition(trainable.values(), rank))

    if stage == 3:
        for parameter in model.parameters():
            parameter.data = torch.empty(0, dtype=parameter.dtype)
    for rank in range(RANKS if stage == 3 else 1):
        keys: dict[str, Any] = {"buffer_names": list(_persistent_buffers(model))}
        if rank == 0:
            keys["shared_params"] = _shared_parameters(model)
        if frozen:
            keys["frozen_param_shapes"] = {name: tensor.shape for name, tensor in frozen.items()}
            keys["frozen_param_fragments"] = {
                name: files.fragment(tensor, rank) if stage == 3 else tensor for name, tensor in frozen.items()
            }
        files.save_model(rank, model.state_dict(), **keys)


def _walk(module: nn.Module, prefix: str = "") -> Iterator[tuple[str, nn.Module]]:
    """DeepSpeed's walk, which misses a module registered twice under one parent."""
    yield prefix, module
    for name, child in module.named_children():
        yield from _walk(child, f"{prefix}{name}.")


def _persistent_buffers(model: nn.Module) -> Iterator[str]:
    for prefix, module in _walk(model):
        for name, _ in module.named_buffers(recurse=False):
            if name not in module._non_persistent_buffers_set:
                yield prefix + name


def _shared_parameters(model: nn.Module) -> dict[str, str]:
    first_names: dict[int, str] = {}
    shared = {}
    for prefix, module in _walk(model):
        for name, parameter in module.named_parameters(prefix.removesuffix("."), recurse=False):
            if first_names.setdefault(id(parameter), name) != name:
                shared[name] = first_names[id(parameter)]
    return shared
