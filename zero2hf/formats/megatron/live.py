"""What one process of a running megatron-core job holds. All that is asked of megatron-core is asked here."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import torch
import torch.distributed as dist

from zero2hf.core.model import Model, json_bytes
from zero2hf.core.parallel import Layout
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.live.holdings import Holdings
from zero2hf.errors import CheckpointError, ModelError, UsageError
from zero2hf.filesystems.files import MALFORMED
from zero2hf.formats.megatron import names, vocabulary
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint
from zero2hf.formats.megatron.families.to_hf import translate
from zero2hf.formats.megatron.read.run_config import args_of_config
from zero2hf.formats.megatron.read.slices import Placement, Slices
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models.running import LOCATION, Config, RunningModel
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions, Options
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


def _stages(model: Any) -> list[Any]:
    """The modules of its virtual stages, without DistributedDataParallel and Float16Module."""
    modules = list(model) if isinstance(model, Sequence) and model else [model]
    for index, module in enumerate(modules):
        while not hasattr(module, "decoder") and hasattr(module, "module"):
            modules[index] = module = module.module
    return modules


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


class RunningMegatron(RunningModel):
    """A `GPTModel`, or the list of its virtual stages."""

    @classmethod
    def detect(cls, model: Any) -> bool:
        signs = ("decoder", "config", "share_embeddings_and_output_weights")
        return all(hasattr(module, name) for module in _stages(model) for name in signs)

    def __init__(self, model: Any, options: Options) -> None:
        if options.model.adapter or options.model.prefix or options.source.weights:
            raise UsageError("adapter=, prefix= and weights= do not apply to a Megatron model. Leave them out.")
        self._modules = _stages(model)
        groups = [_group(self._modules[0], name) for name in Position._fields]
        at = Position(*map(dist.get_rank, groups))
        tp, pp, ep, self._expert_tp = map(dist.get_world_size, groups)
        self._layout, self._args = Layout(tp, pp, ep), _args_of(self._modules[0])
        chunks = []
        for module in self._modules:
            first_layer = next((layer.layer_number - 1 for layer in module.decoder.layers), 0)
            saved = module.state_dict(keep_vars=True).items()
            tensors = {key: t for key, t in saved if names.EXTRA_STATE not in key and t is not None and t.numel()}
            described = {key: (DType.of(tensor.dtype), tuple(tensor.shape)) for key, tensor in tensors.items()}
            chunks.append(ModelChunk(Placement(at.tp, at.expt_tp, at.ep, first_layer), described))
        self.description = at, chunks

    def _name(self, key: str, chunk: int) -> str:
        return key if len(self._modules) == 1 else f"{key} of virtual stage {chunk}"

    def tensors(self) -> dict[str, torch.Tensor]:
        return {
            self._name(key, index): tensor
            for index, module in enumerate(self._modules)
            for key, tensor in (*module.named_parameters(remove_duplicate=False), *module.named_buffers())
        }

    def _read(self, descriptions: Sequence[Any], holdings: Holdings, args: Args) -> MegatronCheckpoint:
        by_position: dict[Position, list[int]] = {}
        for process, (position, chunks) in enumerate(descriptions):
            first = by_position.setdefault(position, [])[:1]
            if first and descriptions[first[0]][1] != chunks:
                raise ModelError(f"Process {process} has other tensors than its replica {first[0]}. Use one model.")
            by_position[position].append(process)
        try:
            slices = Slices(args, self._layout, self._expert_tp)
            for processes in by_position.values():
                for index, (placement, tensors) in enumerate(descriptions[processes[0]][1]):
                    stored = {key: holdings.add(processes, self._name(key, index), *tensors[key]) for key in tensors}
                    slices.add(stored, placement)
            return slices.checkpoint(LOCATION, format="live", ranks=len(by_position))
        except (*MALFORMED, CheckpointError) as error:
            raise ModelError(
                f"The processes' parts do not make one model: {str(error).partition('. ')[0]}. "
                "Pass every virtual stage of the same model in every process."
            ) from error

    def to_model(
        self,
        descriptions: Sequence[Any],
        holdings: Holdings,
        config: Config | None,
        options: ModelOptions,
        notes: Notes,
    ) -> Model:
        if config is None:
            raise UsageError("A Megatron model needs its Hugging Face config. Pass config=.")
        args = dict(self._args)
        if not options.vocab_size:  # the model does not know its padding: more than Megatron's default may be tokens
            args |= {"make_vocab_size_divisible_by": vocabulary.DIVISOR, "tensor_model_parallel_size": self._layout.tp}
        checkpoint = self._read(descriptions, holdings, args)
        for name, used, other in checkpoint.copies:  # what tensor and expert ranks each have whole, and a tied output
            if (used.shape, used.dtype) != (other.shape, other.dtype):
                raise CheckpointError(f"{name} has different shapes or dtypes in different processes. Use one model.")
            for pair in zip(storages_of([used]), storages_of([other]), strict=True):
                holdings.equate(*pair)
        model = translate(checkpoint, vocabulary.Config(*config), options, notes)
        assert isinstance(model.skeleton, Skeleton)
        return replace(model, files={"config.json": json_bytes(model.skeleton.document)})
