"""The optimizer's moments: two thirds of a checkpoint, and needed only to resume training."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterable
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.containers.pickles.records import Instance, as_mapping, is_mapping
from zero2hf.containers.torch_file import STORAGE_FOLDER, TorchFile, persistent_ids
from zero2hf.containers.torch_records import storage_reference
from zero2hf.filesystems.files import blaming, is_dir, list_folder, source_file
from zero2hf.formats.deepspeed.read.rank_files import UNIVERSAL_FOLDER, FileKind, Slot
from zero2hf.formats.deepspeed.read.states import MOMENTS_KEYS, SWAP_FOLDER, ModelState

MASTERS, MOMENTS, COPIES = "masters", "moments", "copies"


def _with_entries(mapping: Any, entries: dict[Any, Any]) -> Any:
    return replace(mapping, entries=entries) if isinstance(mapping, Instance) else entries


def without_moments(file: TorchFile) -> Any | None:
    """An optimizer file's pickle with the moments' container emptied, or `None` if it is empty already.

    The key and the container's type stay: DeepSpeed looks them up even when told not to load them.
    """
    with blaming(file.path):
        root = as_mapping(file.root)
        state = as_mapping(root["optimizer_state_dict"])
        containers = {key: state.get(key) for key in MOMENTS_KEYS}
        filled = [key for key, value in containers.items() if (as_mapping(value) if is_mapping(value) else value)]
        emptied: dict[str, Any] = {
            key: [] if isinstance(state[key], list) else _with_entries(state[key], {}) for key in filled
        }
        inner = _with_entries(root["optimizer_state_dict"], state | emptied)
        return _with_entries(file.root, root | {"optimizer_state_dict": inner}) if filled else None


def storage_keys(file: TorchFile, root: Any) -> dict[str, Any]:
    """The storages that `root` refers to, each with its length as the pickle gives it."""
    with blaming(file.path):
        lengths = {storage_reference(each)[0]: each.identifier[4] for each in persistent_ids(root)}
        if absent := lengths.keys() - file.storages.keys():
            raise ValueError(f"it lacks the storage {min(absent)}")
    return {key: lengths[key] for key in file.storages if key in lengths}


def files_below(tag: Path) -> list[Path]:
    """The files in a tag's subfolders: a universal checkpoint's tensors, or what was offloaded to NVMe."""
    tops = filter(is_dir, (tag / UNIVERSAL_FOLDER, tag / SWAP_FOLDER))
    folders = [top / name for top in tops for name in list_folder(top)]
    return [folder / name for folder in folders if is_dir(folder) for name in list_folder(folder)]


def is_moment_file(path: Path) -> bool:
    return path.name.startswith("exp_avg")


def bytes_by_use(files: Iterable[tuple[Slot, TorchFile]], tag: Path) -> dict[str, int]:
    """How many bytes of a tag are masters, moments and 16-bit copies."""
    sizes = Counter(dict.fromkeys((MASTERS, MOMENTS, COPIES), 0))
    copies: dict[Hashable, int] = {}

    def total(file: TorchFile, root: Any) -> int:
        return sum(file.storages[key].nbytes for key in storage_keys(file, root))

    for slot, file in files:
        root = as_mapping(file.root) if is_mapping(file.root) else {}
        state = root.get("optimizer_state_dict" if slot.kind is FileKind.OPTIMIZER else "optimizer")
        if file.is_lazy and state is None:  # one rank speaks for all that describe the same tensors
            if (parameters_id := ModelState.parameters_id(file)) not in copies:
                copies[parameters_id] = sum(
                    p[1] for name, p in file.extents().items() if name.startswith(STORAGE_FOLDER)
                )
            sizes[COPIES] += copies[parameters_id]
            continue
        entries = as_mapping(state) if is_mapping(state) else {}
        in_optimizer = total(file, state)
        moments = total(file, [entries.get(key) for key in (*MOMENTS_KEYS, "state")])
        sizes[MOMENTS] += moments
        sizes[MASTERS] += in_optimizer - moments
        sizes[COPIES] += sum(storage.nbytes for storage in file.storages.values()) - in_optimizer
    for path in files_below(tag):
        sizes[MOMENTS if is_moment_file(path) else MASTERS] += source_file(path).size
    return dict(sizes)
