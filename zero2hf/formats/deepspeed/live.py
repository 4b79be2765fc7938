"""What one process of a running ZeRO-3 engine holds. All that is asked of DeepSpeed's private state is asked here."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import Any

import torch
import torch.distributed as dist

from zero2hf.errors import ModelError
from zero2hf.models.running import LocalPart, RunningModule
from zero2hf.options import Options
from zero2hf.tensors import LazyTensor, Shape, Stored, join, reshape


def _has_master(parameter: Any) -> bool:
    """The optimizer settles that once, whereas `requires_grad` changes with every switch of adapters."""
    if (optimizer := getattr(parameter, "_z3_optimizer", None)) is None:
        return bool(parameter.requires_grad)
    return optimizer.get_param_id(parameter) in optimizer.grad_position


class RunningZero(RunningModule):
    """The engine or its module. Each parameter lies flat, in equal stripes, whether it is gathered just now or not."""

    @classmethod
    def detect(cls, model: Any) -> bool:
        return isinstance(model, torch.nn.Module) and any(hasattr(each, "ds_id") for each in model.parameters())

    def __init__(self, model: Any, options: Options) -> None:
        self._which, self._dtype = options.source.weights, options.model.dtype
        super().__init__(model.module if hasattr(model, "zero_optimization_stage") else model, options)

    def _needs_master(self, parameter: Any) -> bool:
        """A checkpoint is converted from its masters. The 16-bit copy serves where they would round to just that."""
        if self._which == "module" or parameter.dtype == torch.float32 or not _has_master(parameter):
            return False
        return bool(self._which or self.adapter or (self._dtype and self._dtype.as_torch != parameter.dtype))

    def _master(self, name: str, parameter: Any) -> torch.Tensor:
        """`safe_get_local_fp32_param` would make the host wait for the device, once for each parameter."""
        optimizer: Any = getattr(parameter, "_z3_optimizer", None)
        group, offset, length = optimizer.grad_position[optimizer.get_param_id(parameter)] if optimizer else (0, 0, 0)
        flat = optimizer.fp32_partitioned_groups_flat[group] if optimizer else None
        if flat is None or optimizer.offload_optimizer or flat.device != parameter.ds_tensor.device:
            raise ModelError(
                f"The result depends on the fp32 master of {name}, which is offloaded or not there. "
                'Bring it back first, or pass weights="module" for the 16-bit copy.'
            )
        master: torch.Tensor = flat.detach().narrow(0, offset, length)
        return master

    def local_part(self, name: str, tensor: Any) -> LocalPart:
        if not hasattr(tensor, "ds_id"):
            return LocalPart(tuple(tensor.shape), None, tensor)
        stripe, group = tensor.ds_tensor, tensor.ds_process_group
        length = -(-tensor.ds_numel // dist.get_world_size(group))
        if hasattr(stripe, "ds_quant_scale"):
            raise ModelError(f"{name} is quantised. Turn off zero_quantized_nontrainable_weights.")
        if stripe is None or stripe.numel() < length:
            raise ModelError(f"{name} has no values: it is offloaded. Bring it back first.")
        values = self._master(name, tensor) if self._needs_master(tensor) else stripe
        held = range(tensor.ds_numel)[dist.get_rank(group) * length :][:length]
        return LocalPart(tuple(tensor.ds_shape), held.start if held else tensor.ds_numel, values.detach()[: len(held)])

    def joined(self, name: str, shape: Shape, parts: Mapping[int, Stored]) -> LazyTensor:
        if sum(part.numel for part in parts.values()) != math.prod(shape):
            raise ValueError(f"some stripes of {name} are missing")
        return reshape(join([parts[start] for start in sorted(parts)]), shape)
