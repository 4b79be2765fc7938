"""Passes parts of the source's pickles on to the output unread: `args`, `_extra_state` and the like."""

from __future__ import annotations

import copy
from dataclasses import replace
from typing import Any

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.pickles.records import Global, Instance, Persistent, as_mapping, is_mapping, walk
from zero2hf.containers.torch_file import persistent_ids
from zero2hf.containers.torch_records import describe_tensor, storage_reference
from zero2hf.containers.torch_writer import zip_layout
from zero2hf.filesystems.files import blaming
from zero2hf.formats.megatron.arguments import Args, as_namespace, as_saved, fields_of
from zero2hf.formats.megatron.state import Passthrough
from zero2hf.tensors import LazyTensor, Stored

# They are cut by the old layout, or are of no use without what is.
_NOT_CARRIED = ("optimizer", "opt_param_scheduler", "rng_state", "rerun_state_machine", "content_metadata")
# What `torch.load(weights_only=True)` takes once megatron-core has registered its own.
_SAFE_MODULES = ("torch", "torch._utils", "torch.storage", "collections", "_codecs", "argparse", "_io", "numpy")
_SAFE_NAMES = ("set", "SimpleNamespace", "PosixPath", "Signals", "AttnBackend", "CudaGraphScope", "ModelType")


class ZipBuilder:
    """Numbers the storages of one file."""

    def __init__(self) -> None:
        self._storages: dict[str, tuple[str, LazyTensor]] = {}

    def _store(self, name: str, content: LazyTensor) -> str:
        key = str(len(self._storages))
        self._storages[key] = name, content
        return key

    def tensor(self, name: str, tensor: LazyTensor, shape: tuple[int, ...] | None = None) -> Instance:
        return describe_tensor(self._store(name, tensor), tensor.dtype, shape or tensor.shape)

    def carry(self, name: str, carried: Passthrough) -> Any:
        if not (carried.file and (references := list(persistent_ids(carried.value)))):
            return carried.value
        moved: dict[int, Any] = {}
        with blaming(carried.file.path):
            for reference in references:
                content = Stored.of_bytes(carried.file.storages[storage_reference(reference)[0]])
                kind, storage_class, _, _, length, *_ = reference.identifier
                moved[id(reference)] = Persistent((kind, storage_class, self._store(name, content), "cpu", length))
            return copy.deepcopy(carried.value, moved)

    def layout(self, root: Any) -> FileLayout:
        return zip_layout("archive", root, self._storages)


def _loads_safely(value: Any) -> bool:
    named = (part for part in walk(value) if isinstance(part, Global))
    return all(part.module in _SAFE_MODULES or part.name in _SAFE_NAMES for part in named)


def _with_fields(saved: Any, fields: dict[str, Any]) -> Any:
    if saved is None:
        return as_namespace(fields)
    return fields if is_mapping(saved) else replace(saved, states=[*saved.states[:-1], fields])


def common_entries(source: Passthrough, changes: Args, only_safe: bool) -> tuple[Passthrough, list[str]]:
    """What the trainer reads besides the weights; and the names of what `only_safe` has left out."""
    entries = {
        key: value
        for key, value in as_mapping(source.value).items()
        if key not in _NOT_CARRIED and str(key).rstrip("0123456789") != "model"
    }
    saved = entries.pop("args", None)
    fields = fields_of(saved) | as_saved(changes)
    unsafe = []
    for part in (fields, entries) if only_safe else ():
        for key in [key for key, value in part.items() if not _loads_safely(value)]:
            del part[key]
            unsafe.append(str(key))
    return Passthrough({"args": _with_fields(saved, fields)} | entries, source.file), unsafe
