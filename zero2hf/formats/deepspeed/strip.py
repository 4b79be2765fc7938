"""Lays out a checkpoint without its optimizer moments, as copies of byte ranges."""

from __future__ import annotations

import os
from pathlib import Path

from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.containers.torch_file import TorchFile
from zero2hf.containers.torch_writer import legacy_layout, zip_layout
from zero2hf.core.location import DEFAULT_OUTPUT, Location
from zero2hf.filesystems.files import blaming, files_in, is_file, list_folder, real_path, whole_file
from zero2hf.formats.deepspeed.read.moments import files_below, is_moment_file, storage_keys, without_moments
from zero2hf.formats.deepspeed.read.rank_files import FileKind, is_tag_folder
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.tensors import Storage, Stored


def stripped_layout(file: TorchFile) -> FileLayout | None:
    """`None` for an optimizer file that has no moments."""
    if (root := without_moments(file)) is None:
        return None
    kept = {key: (length, Stored.of_bytes(file.storages[key])) for key, length in storage_keys(file, root).items()}
    with blaming(file.path):
        if file.saved_as is None:
            return legacy_layout(root, kept)
        return zip_layout(file.saved_as, root, {key: (key, content) for key, (_, content) in kept.items()})


def _copy_layout(file: TorchFile) -> FileLayout:
    """The file as it is, cut at its storages so that their CRCs are checked on the way."""
    storages, end = [], 0
    for storage in sorted(file.storages.values(), key=lambda storage: storage.offset):
        if storage.nbytes and storage.offset >= end:
            storages += [Storage(file.file, "a header", end, storage.offset - end), storage]
            end = storage.offset + storage.nbytes
    storages.append(Storage(file.file, "its directory", end, file.file.size - end))
    return FileLayout(file.file.size, (), [Placement(s.name, Stored.of_bytes(s), s.offset) for s in storages])


def swapped_moments(save: RankSet) -> list[Path]:
    return [path for folder in save.listing.folders for path in files_below(folder) if is_moment_file(path)]


def _other_files(location: Location, output: Path) -> dict[Path, Path]:
    """Everything of the step, by its place in the copy. An export inside it is no part of it."""
    if location.trainer.levels_up:
        root = location.step_folder
        skip = [real_path(path) for path in (output, root / DEFAULT_OUTPUT)]
        own = {location.tag.name, *location.siblings}
        skip += [
            real_path(p)
            for n in list_folder(location.tag.parent)
            if n not in own and is_tag_folder(p := location.tag.parent / n)
        ]
        return {path.relative_to(root): path for path in files_in(root, skip)}
    root = location.tag.parent
    beside = [root / name for name in list_folder(root) if not name.endswith((".pth", ".ckpt"))]  # those are steps
    paths = [*filter(is_file, beside), *files_in(location.tag, [real_path(output)])]
    return {path.relative_to(root): path for path in paths}


def copy_layouts(
    location: Location, saves: dict[Location, RankSet], stripped: dict[TorchFile, FileLayout], output: Path
) -> dict[Path, FileLayout]:
    """The files of the stripped copy, relative to `output`, in an order in which no loader meets half of it."""
    root = location.step_folder if location.trainer.levels_up else location.tag.parent
    ranks: dict[Path, FileLayout] = {}
    others = _other_files(location, output)
    for each, save in saves.items():
        tag = each.tag.relative_to(root)
        for folder in save.listing.folders[1:]:
            others |= {tag / path.relative_to(folder): path for path in files_below(folder)}
        for _, file in sorted(save.files.items(), key=lambda item: item[0].kind is not FileKind.OPTIMIZER):
            ranks[tag / file.path.name] = stripped.get(file) or _copy_layout(file)
    dropped = {path for save in saves.values() for path in swapped_moments(save)}
    copied = {}
    for name, path in others.items():
        if name not in ranks and path not in dropped:
            content = whole_file(path)
            copied[name] = FileLayout(content.nbytes, (), [Placement(str(name), Stored.of_bytes(content), 0)])
    pointer = location.tag.parent.relative_to(root) / "latest"
    if not location.siblings:
        copied[pointer] = FileLayout.of_bytes(os.fsencode(location.tag.name))
    markers = {name: copied.pop(name) for name in (pointer, Path(location.trainer.finished or "")) if name in copied}
    return copied | ranks | markers
