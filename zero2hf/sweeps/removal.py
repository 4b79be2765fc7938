"""What deleting exports and deleting steps share. Files go one by one, by name: never a whole folder as it is."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import nullcontext, suppress
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.core import manifest
from zero2hf.core.location import Location
from zero2hf.core.manifest import Manifest
from zero2hf.errors import CheckpointError, UsageError
from zero2hf.filesystems.files import absolute, children_of, is_dir, is_link, read_json, real_path
from zero2hf.filesystems.local import can_keep_age, keeping_its_age, remove_if_empty
from zero2hf.filesystems.writes import remove
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.options import ModelOptions


def recorded_files(folder: Path) -> dict[Path, int | None]:
    """An export's files and their CRCs, in the order in which they can go: entries first and manifests last."""
    if not (outer := Manifest.read(folder)):
        return {}
    records, inside = {folder: outer}, folder / hf_weights.ADAPTER_FOLDER
    if outer.content.get("holds_adapter") and (inner := Manifest.read(inside)):
        records = {inside: inner} | records
    files = {place / name: record.crc(name) for place, record in records.items() for name in record.names}
    entries = (*hf_weights.MODEL_ENTRIES, *hf_weights.ADAPTER_ENTRIES)
    ordered = sorted(files.items(), key=lambda item: item[0].name not in entries)
    return dict(ordered) | {place / manifest.NAME: None for place in records}


def lies_in(path: Path, folder: Path) -> bool:
    """Whether a file is there itself, and not by a link to a folder elsewhere."""
    return real_path(path.parent) / path.name == real_path(folder) / path.relative_to(folder)


def remove_files(paths: Iterable[Path], root: Path, step: Path | None = None) -> None:
    """And the folders that this empties, up to `root`. What is left of `step` keeps its age, for its trainer."""
    for path in paths:
        keeps_age = step is not None and is_dir(step) and can_keep_age(step)
        with keeping_its_age(step) if step and keeps_age else nullcontext():
            remove(path)
            for folder in (each for each in path.parents if each.is_relative_to(root)):
                remove_if_empty(folder)


def references(newest: Location, options: ModelOptions, folders: Sequence[Path]) -> dict[Path, str]:
    """The real paths that something else depends on, and how: a base, a config, or a link in one of `folders`."""
    names = [(options.base, "--base"), (options.config, "--config"), (options.adapter_config, "--adapter-config")]
    for folder in newest.folders(newest.trainer.adapter):
        with suppress(CheckpointError):
            names.append((read_json(folder / CONFIG_NAME).get("base_model_name_or_path"), f"{folder / CONFIG_NAME}"))
    found: dict[Path, str] = {}
    for name, user in names:
        with suppress(UsageError):  # a URL of no bucket
            found |= {real_path(absolute(name)): f"{user} names it"} if name and isinstance(name, str) else {}
    links = (path for folder in folders for path in children_of(folder) if is_link(path))
    return found | {real_path(link): f"{link} leads to it" for link in links}


def why_referred_to(folder: Path, found: dict[Path, str]) -> str | None:
    real = real_path(folder)
    return next((how for path, how in found.items() if path.is_relative_to(real)), None)
