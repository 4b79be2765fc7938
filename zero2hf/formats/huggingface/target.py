"""Lays an assembly out as folders: where the model, each adapter and the other files go."""

from __future__ import annotations

import os
from dataclasses import dataclass, field
from pathlib import Path

from zero2hf.containers.hf_weights import EXTRA_FILE
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.safetensors_file import safetensors_layout
from zero2hf.core.location import Location
from zero2hf.core.model import Model, json_bytes
from zero2hf.errors import UsageError
from zero2hf.filesystems.files import absolute, real_path
from zero2hf.filesystems.local import nearest_existing, require_folder
from zero2hf.formats.huggingface.weight_files import LAYOUTS, model_files
from zero2hf.models.peft.configs import CONFIG_NAME, DEFAULT
from zero2hf.options import Options
from zero2hf.text import flag_of

ADAPTER_FOLDER = "adapter"


@dataclass
class Folder:
    """Keys are paths relative to `path`."""

    path: Path
    weights: dict[str, FileLayout] = field(default_factory=dict)
    entries: list[str] = field(default_factory=list)  # those of `weights` that tell a loader all is there
    files: dict[str, bytes] = field(default_factory=dict)
    holds_model: bool = False
    holds_adapter: bool = False  # in its subfolder
    is_trainers: bool = False  # the trainer made it for the result, so what is in it may be replaced

    @property
    def nbytes(self) -> int:
        return sum(layout.size for layout in self.weights.values()) + sum(map(len, self.files.values()))


@dataclass(frozen=True)
class Destinations:
    model: Path | None
    adapter: Path | None


def _own_folders(location: Location) -> list[Path]:
    names = (location.trainer.model_output, location.trainer.adapter_output)
    return [location.step_folder / name for name in names if name]


def _is_among(folder: Path, others: list[Path]) -> bool:
    return real_path(folder) in map(real_path, others)


def require_plain_in_own_folders(location: Location, output: Path | None, options: Options) -> None:
    """m4's scripts take any weights in its folders for the plain model."""
    special = next((flag for flag in ("merge_lora", "raw", "prefix") if getattr(options, flag)), None)
    if special and _is_among(output or location.default_output, _own_folders(location)):
        raise UsageError(
            f"{output or location.default_output} is for the plain model, which {location.trainer.name}'s scripts "
            f"expect there. With {flag_of(special)}, give another OUTPUT_DIR."
        )


def _is_writable(folder: Path) -> bool:
    existing = nearest_existing(folder)
    return os.access(existing, os.W_OK) and bool(os.stat(existing).st_mode & 0o222)  # root may write anywhere


def destinations(assembly: Model, location: Location, output: Path | None, options: Options) -> Destinations:
    model = (output or location.default_output) if assembly.weights else None
    own = location.step_folder / location.trainer.adapter_output if location.trainer.adapter_output else None
    if not assembly.adapters:
        adapter = None
    elif options.adapter_dir:
        adapter = absolute(options.adapter_dir)
    elif model is None:
        adapter = output or own or location.default_output
    else:
        adapter = own if own and _is_writable(own) else model / ADAPTER_FOLDER
    if model and adapter and _is_among(adapter, [model]):
        raise UsageError(f"{model} cannot hold both the model and the adapter. Give --adapter-dir another folder.")
    for folder in filter(None, (model, adapter)):
        require_folder(folder)
    return Destinations(model, adapter)


def lay_out(assembly: Model, where: Destinations, location: Location, options: Options) -> list[Folder]:
    """In the order of publishing: the adapter comes before the model, whose presence says that all is done."""
    folders = []
    if where.adapter:
        folder = Folder(where.adapter)
        for adapter in assembly.adapters:
            inside = "" if adapter.name == DEFAULT or len(assembly.adapters) == 1 else f"{adapter.name}/"
            base = (
                {"base_model_name_or_path": str(where.model), "revision": None} if adapter.needs_exported_base else {}
            )
            folder.files[inside + CONFIG_NAME] = json_bytes(adapter.config | base)
            folder.entries.append(f"{inside}adapter_model.{options.format}")
            folder.weights[folder.entries[-1]] = LAYOUTS[options.format](adapter.tensors.values)
        folders.append(folder)
    if where.model and assembly.weights:
        parameters = assembly.skeleton.model.num_parameters() if assembly.skeleton else None
        weights = model_files(assembly.weights, options.format, options.max_shard_size, parameters)
        folders.append(Folder(where.model, weights, list(weights)[-1:], holds_model=True))
        folders[-1].holds_adapter = where.adapter == where.model / ADAPTER_FOLDER
    folders[-1].files |= assembly.files
    if assembly.extras.values:
        folders[-1].weights[EXTRA_FILE] = safetensors_layout(assembly.extras.values)
    for folder in folders:
        folder.is_trainers = _is_among(folder.path, _own_folders(location))
    return folders
