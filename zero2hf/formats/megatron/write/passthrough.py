"""Passes parts of the source's pickles on to the output unread: `args`, `_extra_state` and the like."""

from __future__ import annotations

import copy
from collections.abc import Iterable, Iterator
from dataclasses import replace
from typing import Any

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.pickles.records import Global, Instance, Persistent, as_mapping, is_mapping, walk
from zero2hf.containers.torch_file import persistent_ids
from zero2hf.containers.torch_records import as_tensor, describe_tensor, is_tensor, storage_reference
from zero2hf.containers.torch_writer import zip_layout
from zero2hf.filesystems.files import blaming
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args, as_namespace, as_saved, fields_of
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint, Passthrough
from zero2hf.tensors import LazyTensor, Stored

# They are cut by the old layout, or are of no use without what is.
_NOT_CARRIED = ("optimizer", "opt_param_scheduler", "rng_state", "rerun_state_machine", "content_metadata")
# What `torch.load(weights_only=True)` takes once megatron-core has registered its own.
_SAFE_MODULES = ("torch", "torch._utils", "torch.storage", "collections", "_codecs", "argparse", "_io", "numpy")
_SAFE_NAMES = ("set", "SimpleNamespace", "PosixPath", "Signals", "AttnBackend", "CudaGraphScope", "ModelType")
_OF_OUTPUT = f"output_layer{names.EXTRA_STATE}"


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

    def carry(self, name: str, passthrough: Passthrough) -> Any:
        if not (passthrough.file and (references := list(persistent_ids(passthrough.value)))):
            return passthrough.value
        moved: dict[int, Any] = {}
        with blaming(passthrough.file.path):
            for reference in references:
                content = Stored.of_bytes(passthrough.file.storages[storage_reference(reference)[0]])
                kind, storage_class, _, _, length, *_ = reference.identifier
                moved[id(reference)] = Persistent((kind, storage_class, self._store(name, content), "cpu", length))
            return copy.deepcopy(passthrough.value, moved)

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


def _expected(stored_names: Iterable[str], layer_spec: str) -> Iterator[str]:
    """The modules whose state a model asks for. Transformer Engine's norms and attention have one too."""
    for name in stored_names:
        module, _, kind = name.rpartition(".")
        leaf = module.rpartition(".")[2]
        is_linear = leaf.startswith("linear_") or leaf == "eh_proj"
        if kind == "weight" and (is_linear or (layer_spec == "te" and leaf.endswith("norm"))):
            yield module + names.EXTRA_STATE
        if kind == "weight" and leaf == "linear_proj" and layer_spec == "te":
            yield f"{module.removesuffix(leaf)}core_attention{names.EXTRA_STATE}"


def _is_empty(value: object) -> bool:
    return value is None or (is_tensor(value) and 0 in as_tensor(value).shape)


class OutputExtraStates:
    """The `_extra_state` entries that the output needs, and what the source has for each.

    Transformer Engine keeps FP8 scales there. It reduces them over TP ranks, so any rank's stand for all.
    """

    def __init__(
        self, checkpoint: MegatronCheckpoint, stored_names: Iterable[str], layer_spec: str, per_rank: bool
    ) -> None:
        self._found = checkpoint.read_extra_states()
        self._used: set[str] = set()
        expected = list(_expected(stored_names, layer_spec))
        own = [key for key in self._found if ".experts." not in key] if layer_spec == checkpoint.layer_spec else []
        # A rank's file is loaded strictly, so it gets just the keys that the same layer spec saved before.
        others = [key for key in expected if ".experts." in key or not (own and per_rank)]
        keys = dict.fromkeys((*own, *others))
        if not per_rank:
            keys.pop(_OF_OUTPUT, None)
        elif not own or checkpoint.format != "torch":
            keys[_OF_OUTPUT] = None
        self.keys = list(keys)

    def of(self, key: str, rank: tuple[int, int] = (0, 0)) -> Passthrough:
        by_rank = self._found.get(key, {})
        self._used.add(key)
        nearest = min(by_rank, key=lambda had: (had[1] != rank[1], had[0] != rank[0], had), default=None)
        return by_rank[nearest] if nearest else Passthrough(None)

    def left_behind(self) -> list[str]:
        unused = ((key, values.values()) for key, values in self._found.items() if key not in self._used)
        return [key for key, values in unused if not all(_is_empty(passthrough.value) for passthrough in values)]
