"""Lays out a torch file that mixes new tensors with records of a source file, which pass through unrun."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import islice
from typing import Any

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.pickles.pickler import DictStart
from zero2hf.containers.pickles.records import Global, Instance, Persistent
from zero2hf.containers.torch_file import TorchFile, is_class_source
from zero2hf.containers.torch_records import describe_tensor, storage_reference
from zero2hf.containers.torch_writer import pickled_zip_layout
from zero2hf.filesystems.files import blaming
from zero2hf.tensors import LazyTensor, Stored

NEW = "new"  # begins the key of each storage that is not the source file's. torch's own keys are numbers.
_FIRST_OWN = "global_steps"  # the entries before it are the same in most model files, and nearly all of their pickle


def ordered_dict(entries: dict[Any, Any]) -> Instance:
    return Instance(Global("collections", "OrderedDict"), (), entries=entries)


class NewStorages(dict[str, tuple[str, LazyTensor]]):
    """The storages that a file gets besides its source's: by key, a name for errors and the content."""

    def add(self, name: str, tensor: LazyTensor, length: int | None = None) -> Instance:
        """The record of `tensor`, or of its first `length` elements."""
        self[key := f"{NEW}{len(self)}"] = name, tensor
        return describe_tensor(key, tensor.dtype, tensor.shape if length is None else (length,), within=tensor.numel)


class _References(dict[str, None]):
    """Collects the keys of the storages that a pickle uses, and spells each reference as a zip has it."""

    def __call__(self, reference: Persistent) -> Any:
        if is_class_source(reference):
            return reference.identifier[1]
        self[storage_reference(reference)[0]] = None
        return Persistent(reference.identifier[:5])


class RankFileWriter:
    """Pickles once what several files begin with."""

    def __init__(self) -> None:
        self._starts: dict[tuple[int, ...], tuple[dict[Any, Any], DictStart, _References]] = {}

    def _start(self, shared: dict[Any, Any]) -> tuple[DictStart, _References]:
        if (identity := tuple(map(id, shared.values()))) not in self._starts:
            references = _References()
            self._starts[identity] = shared, DictStart(shared, references), references  # `shared` keeps the ids taken
        return self._starts[identity][1:]

    def layout(self, name: str, root: Mapping[Any, Any], origin: TorchFile, new: NewStorages) -> FileLayout:
        cut = list(root).index(_FIRST_OWN) if _FIRST_OWN in root else 0
        with blaming(origin.path):
            start, shared = self._start(dict(islice(root.items(), cut)))
            used = _References(shared)
            rest = start.rest(dict(islice(root.items(), cut, None)), used)
            kept = origin.list_storages() if used.keys() - new.keys() else {}
            storages = {key: new.get(key) or (key, Stored.of_bytes(kept[key])) for key in used}
        return pickled_zip_layout(name.removesuffix(".pt"), [start.data, rest], storages)
