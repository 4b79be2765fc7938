"""What one process of a running megatron-core job holds. All that is asked of megatron-core is asked here."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero2hf.core.parallel import Layout
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.read.run_config import args_of_config
from zero2hf.formats.megatron.read.slices import Placement
from zero2hf.tensors import DType, Shape

# The field of a model's `pg_collection`, and what `parallel_state` calls the same group.
_GROUPS = {
    "tp": "get_tensor_model_parallel_group",
    "pp": "get_pipeline_model_parallel_group",
    "ep": "get_expert_model_parallel_group",
    "expt_tp": "get_expert_tensor_parallel_group",
}


class Position(NamedTuple):
    """Processes at one position are data- or context-parallel replicas."""

    tp: int
    pp: int
    ep: int
    expt_tp: int


class ModelChunk(NamedTuple):
    """One virtual stage."""

    placement: Placement
    tensors: dict[str, tuple[DType, Shape]]


def _unwrapped(module: Any) -> Any:
    while not hasattr(module, "decoder") and hasattr(module, "module"):  # DistributedDataParallel, Float16Module
        module = module.module
    if not all(hasattr(module, name) for name in ("decoder", "config", "share_embeddings_and_output_weights")):
        raise ModelError(
            f"The model is a {type(module).__name__}, not megatron-core's GPTModel. "
            "Pass that, or the list of its virtual stages; of a multimodal model, its language_model."
        )
    return module


def _group(module: Any, name: str) -> Any:
    if (group := getattr(getattr(module, "pg_collection", None), name, None)) is not None:
        return group
    from megatron.core import parallel_state

    return getattr(parallel_state, _GROUPS[name])()


def _rope_scaling_factor(module: Any) -> float:
    """The model does not keep it, but Llama 3's scaling divides the lowest frequency by it."""
    frequencies = getattr(getattr(module, "rotary_pos_emb", None), "inv_freq", None)
    if frequencies is None or module.position_embedding_type != "rope":
        return 1.0
    plain: float = module.rotary_base ** (1 / len(frequencies) - 1)
    return round(plain / float(frequencies[-1]), 3)


def _args_of(module: Any) -> Args:
    """The model's settings under the names of the trainer's arguments."""
    config = module.config
    activation = getattr(config.activation_func, "__name__", "")
    fields = vars(config) | {"position_embedding_type": module.position_embedding_type}
    factor = _rope_scaling_factor(module)
    return args_of_config(fields, activation) | {
        "trainer": "megatron-core",
        "untie_embeddings_and_output_weights": not module.share_embeddings_and_output_weights,
        "seq_length": module.max_sequence_length,
        "rotary_base": module.rotary_base,
        "rotary_percent": module.rotary_percent,
        "use_rope_scaling": module.rotary_scaling or factor != 1,
        "rope_scaling_factor": factor,
        "rotary_seq_len_interpolation_factor": getattr(
            getattr(module, "rotary_pos_emb", None), "seq_len_interpolation_factor", None
        ),
    }


class RunningModel:
    """This process's part of the model."""

    def __init__(self, model: Any) -> None:
        self._modules = [_unwrapped(each) for each in (model if isinstance(model, Sequence) and model else [model])]
        groups = [_group(self._modules[0], name) for name in Position._fields]
        self.position = at = Position(*map(dist.get_rank, groups))
        tp, pp, ep, self.expert_tp = map(dist.get_world_size, groups)
        self.layout, self.args = Layout(tp, pp, ep), _args_of(self._modules[0])
        self.chunks = []
        for module in self._modules:
            first_layer = next((layer.layer_number - 1 for layer in module.decoder.layers), 0)
            saved = module.state_dict(keep_vars=True).items()
            tensors = {key: t for key, t in saved if names.EXTRA_STATE not in key and t is not None and t.numel()}
            described = {key: (DType.of(tensor.dtype), tuple(tensor.shape)) for key, tensor in tensors.items()}
            self.chunks.append(ModelChunk(Placement(at.tp, at.expt_tp, at.ep, first_layer), described))

    def tensors(self) -> dict[str, torch.Tensor]:
        """Looked up anew each time, since trainers swap what a parameter points to. In the order of `chunks`."""
        found = {}
        for index, (module, chunk) in enumerate(zip(self._modules, self.chunks, strict=True)):
            now = dict(module.named_parameters(remove_duplicate=False)) | dict(module.named_buffers())
            for key, (dtype, shape) in chunk.tensors.items():
                name = key if len(self.chunks) == 1 else f"{key} of virtual stage {index}"
                found[name] = _values(name, now.get(key), dtype, shape)
        return found


def _values(name: str, tensor: torch.Tensor | None, dtype: DType, shape: Shape) -> torch.Tensor:
    if tensor is None or (tensor.dtype, tensor.shape) != (dtype.as_torch, shape):
        raise ModelError(f"{name} is no longer a {dtype} tensor of the shape {list(shape)}. Plan the resharding again.")
    if type(tensor) not in (torch.Tensor, torch.nn.Parameter):
        raise ModelError(f"{name} is a {type(tensor).__name__}, which is not supported. Keep plain, whole parameters.")
    if tensor.is_meta or tensor.untyped_storage().nbytes() < tensor.nbytes:
        raise ModelError(f"{name} has no values: it is offloaded, or on the meta device. Bring it back first.")
    return tensor.detach()
