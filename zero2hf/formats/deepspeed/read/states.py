"""What the pickles of a model file and of an optimizer file say."""

from __future__ import annotations

import copy
import math
import os
import re
import struct
from collections.abc import Hashable, Sequence
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.containers.pickles.records import (
    Instance,
    as_attributes,
    as_int,
    as_list,
    as_mapping,
    as_named,
    is_mapping,
    scalar,
)
from zero2hf.containers.torch_file import TorchFile
from zero2hf.containers.torch_records import as_shape, is_tensor, tensor_attributes
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, exists, opened, read_at
from zero2hf.tensors import BFLOAT16, FLOAT16, DType, LazyTensor, Shape, Storage, Stored

MOMENTS_KEYS = ("base_optimizer_state", "optimizer_state_dict")  # up to stage 2, and at stage 3
_NUMBER_FORMATS = {"float32": "<f", "float64": "<d", "int32": "<i", "int64": "<q"}
_HYPERPARAMETERS = ("initial_lr", "betas", "eps", "weight_decay")
SWAP_FOLDER = "offloaded_tensors"
PARAMETER_KEYS = (
    "module",
    "param_shapes",
    "frozen_param_shapes",
    "frozen_param_fragments",
    "buffer_names",
    "shared_params",
)
AUTOEP_LAYERS, UNIVERSAL_INFO = "ds_autoep_layers", "universal_checkpoint_info"
LAYOUT_KEYS = ("dp_world_size", "ds_config", "ds_version", AUTOEP_LAYERS, UNIVERSAL_INFO)  # of a model file


def _shapes(value: Any) -> dict[str, Shape]:
    return {name: as_shape(shape) for name, shape in as_named(value).items()}


def _optional_int(value: Any) -> int | None:
    return None if value is None else as_int(value)


def _entries(value: Any) -> dict[Any, Any]:
    return as_mapping(value) if is_mapping(value) else {}


def plain(value: Any, depth: int = 4) -> Any:
    """What a pickled config holds in numbers and strings, in a form that can be compared."""
    if depth and is_mapping(value):
        return sorted((str(scalar(key)), repr(plain(item, depth - 1))) for key, item in as_mapping(value).items())
    if depth and isinstance(value, (list, tuple)):
        return [plain(item, depth - 1) for item in value[:100]]
    return scalar(value)


def version_of(release: str | None) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d{1,9}", release or "")[:3]))


class ModelState:
    """A model file: the state dict, the names and shapes of the parameters, and the run's progress."""

    def __init__(self, file: TorchFile) -> None:
        self._read_own(file)
        with blaming(file.path):
            module, groups, frozen_shapes, fragments, buffers, shared = map(self.root.get, PARAMETER_KEYS)
            self.is_pipeline = module is None
            self.module = as_named(module)
            self.groups = None if groups is None else list(map(_shapes, as_list(groups)))
            self.frozen_shapes = _shapes(frozen_shapes)
            self.fragments = as_named(fragments)
            self.buffers = {name for name in as_list(buffers) if isinstance(name, str)}
            self.shared = self._shared(shared)

    def _read_own(self, file: TorchFile) -> None:
        """Read all but the parameters, which many files may share."""
        self.file = file
        with blaming(file.path):
            self.root = root = as_mapping(file.root)
            if "module" not in root:
                raise ValueError("it is not one of DeepSpeed's model files")
            self.release = str(scalar(root.get("ds_version")) or "") or None
            self.step = _optional_int(root.get("global_steps"))
            self.replicas = _optional_int(root.get("dp_world_size")) or 1
            self.mp_size = _optional_int(root.get("mp_world_size")) or 1
            self.config = _entries(root.get("ds_config"))

    @staticmethod
    def parameters_id(file: TorchFile) -> Hashable:
        """A value that is equal for files whose pickles share all that they say of the parameters."""
        with blaming(file.path):
            return tuple(map(id, map(as_mapping(file.root).get, PARAMETER_KEYS)))

    def in_file(self, file: TorchFile) -> ModelState:
        """The state of another file with the same `parameters_id`."""
        state = copy.copy(self)
        state._read_own(file)
        return state

    @staticmethod
    def _shared(value: Any) -> dict[str, str]:
        pairs = as_named(value).items() if is_mapping(value) else map(as_list, as_list(value))
        return {alias: first for alias, first in pairs if isinstance(alias, str) and isinstance(first, str)}

    def setting(self, *path: str) -> str | int | float | None:
        value: Any = self.config
        for key in path:
            value = _entries(value).get(key)
        return scalar(value)

    @property
    def has_optimizer_files(self) -> bool:
        """Whether any were saved. At stage 0 in bf16, 0.17.6 to 0.18 list the groups but save no masters."""
        has_zero = self.setting("zero_optimization", "stage")
        has_bf16_optimizer = (
            self.is_pipeline
            or self.setting("data_types", "grad_accum_dtype") == "fp32"
            or version_of(self.release) < (0, 17, 6)
        )
        return self.groups is not None and bool(has_zero or has_bf16_optimizer or not self.config)

    @property
    def updates(self) -> int | None:
        """The steps that were not skipped for an overflow."""
        skipped = self.root.get("skipped_steps")
        return self.step - skipped if self.step is not None and isinstance(skipped, int) else None

    @property
    def learning_rates(self) -> list[Any]:
        """What the scheduler last set for each group, if DeepSpeed has one."""
        rates = _entries(self.root.get("lr_scheduler")).get("_last_lr")
        return list(map(scalar, rates)) if isinstance(rates, list) else []

    @property
    def may_be_inherited(self) -> bool:
        """Whether its config and release may be those of the checkpoint that the run was resumed from.

        `load_checkpoint` returns them as client state, and a loop that saves that state again overwrites the true
        values. `global_samples` goes the same way, and then no longer fits the step.
        """
        micro = self.setting("train_micro_batch_size_per_gpu")
        factors = (micro, self.setting("gradient_accumulation_steps") or 1, self.replicas)
        batch = self.setting("train_batch_size") or math.prod(n if isinstance(n, int) else 0 for n in factors)
        samples = scalar(self.root.get("global_samples"))
        return not isinstance(batch, int) or samples != batch * (self.step or 0)

    @property
    def settings(self) -> str:
        """DeepSpeed's config and Lightning's hyperparameters, as far as they are plain values."""
        known = [self.config, self.root.get("hyper_parameters")]
        return repr(plain(known))

    @property
    def precision(self) -> DType | None:
        for key, dtype in (("bf16", BFLOAT16), ("bfloat16", BFLOAT16), ("fp16", FLOAT16)):
            if self.setting(key, "enabled") is True:
                return dtype
        return None


class OptimizerState:
    """An optimizer file: one rank's flat masters, and what tells its step and run from others."""

    def __init__(self, file: TorchFile) -> None:
        self.file = file
        with blaming(file.path):
            root = as_mapping(file.root)
            self.state = state = as_mapping(root.get("optimizer_state_dict"))
            self.release = str(scalar(root.get("ds_version")) or "") or None
            self.config = _entries(root.get("ds_config"))
            if "param_shapes" in root:
                raise CheckpointError(
                    f"{file.path} is from DeepSpeed before 0.6, which is not supported. "
                    "Use the zero_to_fp32.py that was saved with it."
                )
            self.stage = _optional_int(state.get("zero_stage"))  # BF16_Optimizer records none
            key = "fp32_flat_groups" if self.stage == 3 else "single_partition_of_fp32_groups"
            if key not in state or "partition_count" not in state:
                raise ValueError("it holds no ZeRO master weights")
            self._masters = as_list(state[key])
            counts = state["partition_count"]
            counts = as_list(counts) if isinstance(counts, (list, tuple)) else [counts] * len(self._masters)
            self.partition_counts = tuple(map(as_int, counts))
            if not self._masters or len(counts) != len(self._masters):
                raise ValueError("its groups and its partition counts do not agree")
            paddings = as_list(state.get("param_alignment_paddings"))
            self.paddings = [list(map(as_int, as_list(group))) for group in paddings]
            moments, group = self._first_group()
            self.updates = self._number(moments.get("step"))
            self.calls = self._number(group.get("step"))  # Apex counts here, once for each sub-group
            self.learning_rate = self._number(group.get("lr"))
            self.hyperparameters = repr([plain(group.get(key)) for key in _HYPERPARAMETERS]) if group else None
            scaler = state.get("loss_scaler")
            scaling = as_attributes(scaler) if isinstance(scaler, Instance) and scaler.states else {}
            self.loss_scale = scalar(scaling.get("cur_scale"))
            self.scaled_steps = scalar(scaling.get("cur_iter"))

    def master(self, group: int, rank: int, folders: Sequence[Path], length: int) -> LazyTensor:
        """This rank's flat tensor of a group, which should have `length` elements."""
        flat = self.file.tensor(self._masters[group])
        if self.stage == 3 and length and not flat.numel:
            return self._swapped_out(group, rank, folders, flat.dtype, length)
        return flat

    def _swapped_out(self, group: int, rank: int, folders: Sequence[Path], dtype: DType, length: int) -> Stored:
        """A master that was offloaded to NVMe, from its swap file."""
        with blaming(self.file.path):
            name = f"{scalar(tensor_attributes(self._masters[group]).get('ds_id'))}.tensor.swp"
        paths = [folder / SWAP_FOLDER / f"rank{rank:02}" / os.path.basename(name) for folder in folders]
        path = next(filter(exists, paths), None)
        if path is None:
            raise CheckpointError(
                f"{self.file.path} had its masters offloaded to NVMe, and {paths[0]} is missing. Restore the "
                f"{SWAP_FOLDER} folder; releases before 0.13 left these files in nvme_path and are not supported."
            )
        with opened(path) as (file, _):
            if file.size < length * dtype.itemsize:
                raise ValueError("it ends early, so it was probably truncated")
            return Stored(Storage(file, path.name, 0, file.size), dtype, (length,))

    def _first_group(self) -> tuple[dict[Any, Any], dict[Any, Any]]:
        """The inner optimizer's state and settings for its first flat tensor. Stripping empties both."""
        inner = next((self.state[key] for key in MOMENTS_KEYS if key in self.state), None)
        if isinstance(inner, list):  # elastic_checkpoint keeps one state for each group
            states, groups = inner, []
        else:
            states = list(as_mapping(_entries(inner).get("state")).values())
            groups = as_list(_entries(inner).get("param_groups"))
        return _entries(states[0] if states else None), _entries(groups[0] if groups else None)

    def _number(self, value: Any) -> float | None:
        """A number that is pickled as such, or as a tensor of one element."""
        if not is_tensor(value):
            number = scalar(value)
            return None if isinstance(number, str) else number
        tensor = self.file.tensor(value)
        form = _NUMBER_FORMATS.get(tensor.dtype.name)
        if not isinstance(tensor, Stored) or not form or tensor.storage.nbytes != tensor.dtype.itemsize:
            return None
        with opened(self.file.path) as (_, stream):
            data = read_at(stream, tensor.storage.offset, tensor.dtype.itemsize)
        # Damage to the optimizer's own state is no reason to refuse the weights.
        return float(struct.unpack(form, data)[0]) if tensor.storage.crc in (None, zlib_ng.crc32(data)) else None
