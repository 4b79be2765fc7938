"""The weights of a Hugging Face model or adapter folder, as lazy tensors under their on-disk names."""

from __future__ import annotations

import re
from pathlib import Path

from zero2hf.containers.pickles.records import as_named
from zero2hf.containers.safetensors_file import read_safetensors
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.containers.torch_records import TensorRecord, as_tensor, is_tensor
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, damaged, exists, is_plain_name, lexists, read_json, source_file
from zero2hf.tensors import LazyTensor

# What loaders look for, in their order. Whoever finds one takes the folder to be complete.
MODEL_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
    "diffusion_pytorch_model.safetensors",
    "diffusion_pytorch_model.safetensors.index.json",
    "diffusion_pytorch_model.bin",
    "diffusion_pytorch_model.bin.index.json",
)
ADAPTER_ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")
ADAPTER_FOLDER = "adapter"  # in the folder of a model that was exported with one
EXTRA_FILE = "extra_tensors.safetensors"
LORA_FILE = "pytorch_lora_weights.safetensors"  # diffusers'
_COUNTERS = ("position_ids", "num_batches_tracked")  # buffers, which stage 3 does not partition
MODEL_FILES = re.compile(r"((diffusion_)?pytorch_)?model(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


def find_entry(folder: Path, names: tuple[str, ...]) -> Path | None:
    return next((folder / name for name in names if exists(folder / name)), None)


def read_weights_file(path: Path) -> dict[str, LazyTensor]:
    if path.suffix == ".safetensors":
        return dict(read_safetensors(path))
    file = read_torch_file(path)
    distinct: dict[TensorRecord, LazyTensor] = {}
    with blaming(path):
        values = {name: value for name, value in as_named(file.root).items() if is_tensor(value)}
        return {name: distinct.setdefault(as_tensor(value), file.tensor(value)) for name, value in values.items()}


def read_index(index: Path) -> dict[Path, list[str]]:
    """Each shard, and the names that the index expects in it."""
    shards: dict[Path, list[str]] = {}
    with blaming(index):
        for name, shard in read_json(index)["weight_map"].items():
            if not isinstance(shard, str) or not is_plain_name(shard):
                raise ValueError(f"it sends {name} outside its folder")
            shards.setdefault(index.parent / shard, []).append(name)
    return shards


def read_shard(shard: Path, names: list[str]) -> dict[str, LazyTensor]:
    if names and not lexists(shard):
        raise CheckpointError(f"{shard} is missing, although the index names it. Restore it.")
    tensors = read_weights_file(shard)
    if lacking := next((name for name in names if name not in tensors), None):
        raise damaged(shard, f"it lacks {lacking}, which the index expects in it")
    return tensors


def shards_of(entry: Path) -> dict[Path, list[str]]:
    return read_index(entry) if entry.suffix == ".json" else {entry: []}


def read_weights(entry: Path) -> dict[str, LazyTensor]:
    return {name: tensor for item in shards_of(entry).items() for name, tensor in read_shard(*item).items()}


def is_weights_name(name: str) -> bool:
    return bool(MODEL_FILES.fullmatch(name)) or name in (*ADAPTER_ENTRIES, EXTRA_FILE, LORA_FILE)


def _readable_tensors(path: Path) -> dict[str, LazyTensor] | None:
    try:
        return read_weights(path) if source_file(path).size else {}
    except CheckpointError:
        return None


def has_placeholders(path: Path) -> bool:
    """Whether a weights file or index lacks values, as when a trainer saves at stage 3 without gathering."""
    tensors = _readable_tensors(path)
    if not tensors:
        return tensors is not None
    return any(tensor.shape == (0,) and not name.endswith("_extra_state") for name, tensor in tensors.items())


def is_hollow(path: Path) -> bool:
    """Whether a weights file or index holds no weight at all, so that nothing is lost with it."""
    tensors = _readable_tensors(path)
    if tensors is None:
        return False
    is_counter = {name: not tensor.dtype.castable and name.endswith(_COUNTERS) for name, tensor in tensors.items()}
    return not any(tensor.numel and not is_counter[name] for name, tensor in tensors.items())


def is_derived(name: str) -> bool:
    """Buffers that older releases of transformers saved, and that every model computes for itself."""
    return name.endswith((".rotary_emb.inv_freq", ".attn.bias", ".attn.masked_bias"))
