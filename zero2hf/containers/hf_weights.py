"""The weights of a Hugging Face model or adapter folder, as lazy tensors under their on-disk names."""

from __future__ import annotations

import re
from pathlib import Path

from zero2hf.containers.pickles.records import as_named
from zero2hf.containers.safetensors_file import read_safetensors
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.containers.torch_records import TensorRecord, as_tensor, is_tensor
from zero2hf.filesystems.files import blaming, damaged, exists, is_plain_name, read_json
from zero2hf.tensors import LazyTensor

# What loaders look for, in their order. Whoever finds one takes the folder to be complete.
MODEL_ENTRIES = (
    "model.safetensors",
    "model.safetensors.index.json",
    "pytorch_model.bin",
    "pytorch_model.bin.index.json",
)
ADAPTER_ENTRIES = ("adapter_model.safetensors", "adapter_model.bin")
EXTRA_FILE = "extra_tensors.safetensors"
MODEL_FILES = re.compile(r"(model|pytorch_model)(-\d+-of-\d+)?\.(safetensors|bin)(\.index\.json)?")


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
    tensors = read_weights_file(shard)
    if lacking := next((name for name in names if name not in tensors), None):
        raise damaged(shard, f"it lacks {lacking}, which the index expects in it")
    return tensors


def shards_of(entry: Path) -> dict[Path, list[str]]:
    return read_index(entry) if entry.suffix == ".json" else {entry: []}


def read_weights(entry: Path) -> dict[str, LazyTensor]:
    return {name: tensor for item in shards_of(entry).items() for name, tensor in read_shard(*item).items()}
