"""Shards and indexes, named as transformers names them."""

from __future__ import annotations

from collections.abc import Hashable
from dataclasses import replace

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.safetensors_file import safetensors_layout
from zero2hf.containers.torch_writer import state_dict_layout
from zero2hf.core.model import Tensors, json_bytes
from zero2hf.options import OutputOptions

_STEMS = {"safetensors": "model", "bin": "pytorch_model"}


def file_layout(tensors: Tensors, file_format: str) -> FileLayout:
    if file_format == "bin":
        return state_dict_layout(tensors.values)
    return safetensors_layout(tensors.values, tensors.metadata)


def _shard(tensors: Tensors, most_bytes: int) -> list[list[str]]:
    """Greedily and in order, as huggingface_hub does. Importing that would double the time of a small job."""
    bundles: dict[Hashable, list[str]] = {}
    for name in tensors.values:
        bundles.setdefault(tensors.bundles.get(name, name), []).append(name)
    shards: list[list[str]] = []
    current: list[str] = []
    filled = 0
    for names in bundles.values():
        nbytes = sum(tensors.values[name].nbytes for name in names)
        if nbytes > most_bytes:
            shards.append(names)
            continue
        if filled + nbytes > most_bytes:
            shards.append(current)
            current, filled = [], 0
        current += names
        filled += nbytes
    return [*shards, current] if current or not shards else shards


def model_files(
    tensors: Tensors, options: OutputOptions, stem: str | None = None, parameters: int | None = None
) -> dict[str, FileLayout]:
    """A model's weights files by name. The last is the one that loaders look for."""
    file_format, shards = options.format, _shard(tensors, options.max_shard_size)
    stem = stem or _STEMS[file_format]
    if len(shards) == 1:
        return {f"{stem}.{file_format}": file_layout(tensors, file_format)}
    files: dict[str, FileLayout] = {}
    weight_map: dict[str, str] = {}
    for number, names in enumerate(shards, 1):
        file_name = f"{stem}-{number:05}-of-{len(shards):05}.{file_format}"
        shard = replace(tensors, values={name: tensors.values[name] for name in names})
        files[file_name] = file_layout(shard, file_format)
        weight_map |= dict.fromkeys(names, file_name)
    metadata = {"total_size": sum(tensor.nbytes for tensor in tensors.values.values())}
    if parameters is not None:
        metadata["total_parameters"] = parameters
    index = FileLayout.of_bytes(json_bytes({"metadata": metadata, "weight_map": weight_map}))
    return files | {f"{stem}.{file_format}.index.json": index}
