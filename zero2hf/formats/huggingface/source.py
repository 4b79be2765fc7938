"""A Hugging Face model or adapter on disk, whoever wrote it."""

from __future__ import annotations

from collections.abc import Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import exists, is_dir, is_file, list_folder
from zero2hf.runs.trainers import M4
from zero2hf.tensors import LazyTensor

_WEIGHTS_SUFFIXES = (".safetensors", ".bin", ".pt", ".pth")


@dataclass
class Part:
    """The weights that one `from_pretrained` reads."""

    folder: Path
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    files: list[Path] = field(default_factory=list)
    is_whole: bool = True


@dataclass
class Export:
    """Reading goes on past a bad file, and `faults` says what was wrong."""

    path: Path
    model: Part | None = None
    adapters: list[Part] = field(default_factory=list)
    extras: Part | None = None
    faults: list[CheckpointError] = field(default_factory=list)

    @property
    def parts(self) -> list[Part]:
        return [part for part in (self.model, *self.adapters, self.extras) if part]

    @property
    def config(self) -> Path | None:
        """A file that no loader looks for is not the model of the config beside it."""
        is_model = self.model and (is_dir(self.path) or self.path.name in hf_weights.MODEL_ENTRIES)
        return hf_weights.find_entry(self.model.folder, ("config.json",)) if self.model and is_model else None

    @contextmanager
    def _noting(self, part: Part) -> Iterator[None]:
        try:
            yield
        except CheckpointError as fault:
            self.faults.append(fault)
            part.is_whole = False

    def read_part(self, entry: Path) -> Part:
        part, shards = Part(entry.parent), {}
        with self._noting(part):
            shards = hf_weights.shards_of(entry)
        for shard, names in shards.items():
            with self._noting(part):
                part.tensors |= hf_weights.read_shard(shard, names)
                part.files.append(shard)
        return part


def _adapter_entries(folder: Path) -> list[Path]:
    if not is_dir(folder):
        return []
    subfolders = (folder / name for name in list_folder(folder) if name != "adapter")
    entries = (hf_weights.find_entry(each, hf_weights.ADAPTER_ENTRIES) for each in (folder, *subfolders))
    return [entry for entry in entries if entry]


def read_export(path: Path, adapter_folder: Path | None = None) -> Export | None:
    """`None` if there are no weights at `path`."""
    export = Export(path)
    if is_file(path):
        if path.name in hf_weights.ADAPTER_ENTRIES:
            export.adapters = [export.read_part(path)]
        elif path.suffix in _WEIGHTS_SUFFIXES or path.name in hf_weights.MODEL_ENTRIES:
            export.model = export.read_part(path)
        return export if export.parts else None
    if entry := hf_weights.find_entry(path, hf_weights.MODEL_ENTRIES):
        export.model = export.read_part(entry)
    elif shards := [name for name in list_folder(path) if hf_weights.MODEL_FILES.fullmatch(name)]:
        export.model = Part(path, is_whole=False)
        export.faults.append(
            CheckpointError(f"{path} has {shards[0]} but no index, so it is unfinished. Convert again.")
        )
    places = [adapter_folder or path, path / "adapter"]
    if path.name == M4.model_output and M4.adapter_output:
        places.append(path.with_name(M4.adapter_output))
    export.adapters = [export.read_part(entry) for entry in next(filter(None, map(_adapter_entries, places)), [])]
    beside = export.adapters and not hf_weights.find_entry(path, hf_weights.ADAPTER_ENTRIES)
    if beside and not export.model and exists(path / "config.json"):
        export.model = Part(path, is_whole=False)
        export.faults.append(CheckpointError(f"{path} has a model's config but not its weights. Convert again."))
    if export.parts and exists(path / hf_weights.EXTRA_FILE):
        export.extras = export.read_part(path / hf_weights.EXTRA_FILE)
    return export if export.parts else None
