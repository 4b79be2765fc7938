"""Finds and reads the weights files of a model or adapter folder."""

from __future__ import annotations

import os
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, field, replace
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.containers.hf_weights import ADAPTER_ENTRIES, ADAPTER_FOLDER, MODEL_ENTRIES, find_entry
from zero2hf.core import manifest
from zero2hf.core.checkpoint import Checkpoint, Role, Weight, Weights, main_dtype
from zero2hf.core.location import Location
from zero2hf.core.manifest import Manifest
from zero2hf.errors import Faults
from zero2hf.filesystems.files import children_of, exists, files_in, is_dir, is_file, matching, source_file, whole_file
from zero2hf.models.adapter_names import DEFAULT
from zero2hf.tensors import FLOAT32, LazyTensor, Storage, Stored

CONVERT_AGAIN = "Convert the checkpoint again, with --force."
_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")
_M4_ADAPTER = {"unwrapped_model": "unwrapped_adapter"}  # it lies beside the model's folder
_NOT_ADAPTERS = ("latest", "trainer_state.json", manifest.NAME)


@dataclass
class SavedWeights:
    """The weights that one `from_pretrained` reads."""

    folder: Path
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    recorded: list[Storage] = field(default_factory=list)  # each whole file whose CRC `zero2hf.json` has
    is_whole: bool = False


@dataclass(frozen=True, kw_only=True)
class Export(Checkpoint):
    """Its `weights` are those of all parts, the model's under their own names."""

    model: SavedWeights | None
    adapters: Sequence[SavedWeights]
    forms: Sequence[SavedWeights]  # the adapters again, for other loaders
    components: Sequence[SavedWeights]
    extras: SavedWeights | None
    parts: Sequence[SavedWeights]  # all of these

    @property
    def config(self) -> Path | None:
        """The model's config.json. A file that no loader looks for is not the model of the config beside it."""
        path = self.location.tag
        if self.model and (is_dir(path) or path.name in MODEL_ENTRIES):
            return find_entry(self.model.folder, ("config.json",))
        return None

    def adapter_name(self, adapter: SavedWeights) -> str:
        is_top = any(other.folder.parent == adapter.folder for other in self.adapters)
        return DEFAULT if is_top or len(self.adapters) == 1 else adapter.folder.name


def _recorded_crc(path: Path) -> int | None:
    for folder in path.parents[:4]:
        if (found := Manifest.read(folder)) and (crc := found.crc(os.path.relpath(path, folder))) is not None:
            return crc
    return None


def _under_recorded_crc(path: Path, tensors: dict[str, LazyTensor], part: SavedWeights) -> dict[str, LazyTensor]:
    """The tensors as parts of their whole file, so that reading them also checks the CRC that was recorded for it."""
    if (crc := _recorded_crc(path)) is None:
        return tensors
    whole = replace(whole_file(path, crc), name=f"its content, by {manifest.NAME},")
    part.recorded.append(whole)
    moved: dict[LazyTensor, LazyTensor] = {}
    for tensor in tensors.values():
        if isinstance(tensor, Stored):
            offset, misaligned = divmod(tensor.storage.offset, tensor.dtype.itemsize)
            if not misaligned:
                moved[tensor] = Stored(whole, tensor.dtype, tensor.shape, offset + tensor.offset)
    return {name: moved.get(tensor, tensor) for name, tensor in tensors.items()}


def _read_weights(entry: Path, faults: Faults) -> SavedWeights:
    part = SavedWeights(entry.parent)
    with faults.noting():
        shards = hf_weights.shards_of(entry)
        for shard, names in shards.items():
            with faults.noting():
                part.tensors |= _under_recorded_crc(shard, hf_weights.read_shard(shard, names), part)
                part.files.append(shard)
        part.is_whole = len(part.files) == len(shards)
    return part


def _adapter_entries(path: Path, given: Path | None) -> list[Path]:
    if is_file(path):
        return [path] if path.name in ADAPTER_ENTRIES else []
    places = [given or path, path / ADAPTER_FOLDER]
    if path.name in _M4_ADAPTER:
        places.append(path.with_name(_M4_ADAPTER[path.name]))
    for place in places:
        # A run's folder holds steps and exports, and their adapters are not its own.
        subfolders = [
            each for each in children_of(place) if each.name != ADAPTER_FOLDER and not matching(each, _NOT_ADAPTERS)
        ]
        if entries := [entry for each in (place, *subfolders) if (entry := find_entry(each, ADAPTER_ENTRIES))]:
            return entries
    return []


def _model_files(path: Path) -> list[Path]:
    if is_file(path):
        is_model = path.suffix in _WEIGHTS_SUFFIXES or path.name in MODEL_ENTRIES
        return [path] if is_model and path.name not in ADAPTER_ENTRIES else []
    return [child for child in children_of(path) if hf_weights.MODEL_FILES.fullmatch(child.name)]


def _component_entries(path: Path) -> list[Path]:
    """The weights of sentence-transformers' modules, which lie in subfolders at any depth."""
    if not exists(path / "modules.json"):
        return []
    files = (file for file in files_in(path) if file.name in MODEL_ENTRIES and file.parent != path)
    return [file for file in files if file == find_entry(file.parent, MODEL_ENTRIES)]


def holds_export(path: Path) -> bool:
    return bool(_model_files(path) or _adapter_entries(path, None) or _component_entries(path))


def _read_model(path: Path, has_adapter: bool, faults: Faults) -> SavedWeights | None:
    files = _model_files(path)
    if entry := next(iter(files), None) if is_file(path) else find_entry(path, MODEL_ENTRIES):
        return _read_weights(entry, faults)
    if files:
        faults.add([f"{path} has {files[0].name} but no index, so it is unfinished. Convert again."])
    elif has_adapter and not find_entry(path, ADAPTER_ENTRIES) and exists(path / "config.json"):
        faults.add([f"{path} has a model's config but not its weights. Convert again."])
    else:
        return None
    return SavedWeights(path)


def read_export(location: Location, adapter_folder: Path | None, faults: Faults) -> Export:
    path = location.tag

    def read_each(entries: Iterable[Path | None]) -> list[SavedWeights]:
        return [_read_weights(entry, faults) for entry in entries if entry and exists(entry)]

    adapters = read_each(_adapter_entries(path, adapter_folder))
    model = _read_model(path, bool(adapters), faults)
    forms = read_each(adapter.folder / hf_weights.LORA_FILE for adapter in adapters)
    components = read_each(_component_entries(path))
    extras = next(iter(read_each([path / hf_weights.EXTRA_FILE])), None)
    parts = [part for part in (model, *components, *adapters, *forms, extras) if part]

    weights: Weights = {}
    for part in parts:
        for name, tensor in part.tensors.items():
            unique = f"{part.folder.name}/{name}" if name in weights else name
            weights[unique] = Weight(tensor, Role.TRAINED, tensor.dtype)
    main = parts[0].tensors.values()
    return Export(
        location,
        weights,
        main_dtype(main) if main else FLOAT32,
        files=[source_file(file) for part in parts for file in part.files],
        model=model,
        adapters=adapters,
        forms=forms,
        components=components,
        extras=extras,
        parts=parts,
    )
