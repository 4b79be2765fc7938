"""The renames that put staged files into place, in an order that keeps every folder truthful."""

from __future__ import annotations

from collections.abc import Sequence
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core import manifest
from zero2hf.core.plan import Folder
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.progress import Advance, progress
from zero2hf.engine.readback import file_matches
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files
from zero2hf.errors import OutputError
from zero2hf.filesystems.files import exists, lexists, require_unchanged
from zero2hf.filesystems.local import (
    clear_leftovers,
    copy_permissions,
    move_into_place,
    remove,
    remove_if_empty,
    require_space,
    staging_in,
    sync_folder,
)
from zero2hf.filesystems.renames import Renames, all_or_none
from zero2hf.options import GeneralOptions
from zero2hf.pipeline.replacing import Replacement
from zero2hf.tensors import Storage

UNFINISHED_MANIFEST = f"{manifest.NAME}.unfinished"
Staged = Sequence[tuple[Replacement, Path]]  # each with its staging folder


def _clear(replacement: Replacement, staging: Path, renames: Renames) -> None:
    folder = replacement.folder
    entries = [name for name in reversed(replacement.to_write) if name in folder.entries]
    stale = sorted(replacement.to_remove, key=lambda name: Path(name).name not in hf_weights.MODEL_ENTRIES)
    # A small file is overwritten instead: a config may be an input too, which a second run needs.
    large = [name for name in reversed(replacement.to_write) if folder.files[name].content is None]
    going = [folder.path / name for name in dict.fromkeys((*entries, *stale, *large)) if lexists(folder.path / name)]
    for path in going:
        renames.set_aside(path, staging)
    for parent in {path.parent for path in going}:
        sync_folder(parent)
    for name in (name for name in replacement.to_remove if "/" in name):
        remove_if_empty((folder.path / name).parent)


def _fill(replacement: Replacement, staging: Path, renames: Renames) -> None:
    folder = replacement.folder
    body = [name for name in replacement.to_write if name not in folder.entries]
    entries = [name for name in replacement.to_write if name in folder.entries]
    for names in (body, entries, [manifest.NAME] * replacement.renews_manifest):
        for name in names:
            is_large = name in folder.files and folder.files[name].content is None
            (renames.move if is_large else renames.overwrite)(staging / name, folder.path / name)
        for parent in {folder.path / above for name in names for above in Path(name).parents}:
            sync_folder(parent)


def commit(staged: Staged) -> None:
    """Move staged files into their folders, all or none.

    Loaders go by a few entry files. The old ones go first and the new ones come last, so that a crash in between
    leaves a folder that does not load, never a mixture that does.
    """
    changes = sum(len(replacement.to_write) + len(replacement.to_remove) for replacement, _ in staged)
    with all_or_none() as renames:
        for replacement, staging in staged:
            if replacement.renews_manifest:
                renames.overwrite(staging / UNFINISHED_MANIFEST, replacement.folder.path / manifest.NAME)
        for replacement, staging in reversed(staged) if changes > 1 else ():  # one rename is atomic by itself
            _clear(replacement, staging, renames)
        for replacement, staging in staged:
            _fill(replacement, staging, renames)


def _replace_file(original: Path, layout: FileLayout, threads: int, advance: Advance) -> None:
    sources = {storage.file for storage in storages_of(each.tensor for each in layout.placements)}
    with staging_in(original.parent) as staging:
        copy = staging / original.name
        require_space({staging: layout.size})
        with Reader(threads) as reader:
            write_files({copy: layout}, reader, FiniteCheck(), advance)
        if not file_matches(copy, layout, threads):
            raise OutputError(f"The new {original} did not read back as written. Check that disk.")
        if original.suffix == ".pt":
            read_torch_file(copy)
        if like := next(filter(exists, (original, *(file.path for file in sources))), None):
            copy_permissions(like, copy)
        for file in sources:
            require_unchanged(file)
        move_into_place(copy, original)
        sync_folder(original.parent)


def replace_in_place(folders: Sequence[Folder], kept: Sequence[Storage], options: GeneralOptions) -> bool:
    """Replace a checkpoint's own files one at a time, which needs little space and leaves only whole files.

    False if there was nothing to do.
    """
    files = {folder.path / name: layout for folder in folders for name, layout in folder.files.items()}
    dropped = [folder.path / name for folder in folders for name in folder.stale()]
    for place in () if options.dry_run else dict.fromkeys(folder.path for folder in folders):
        clear_leftovers(place)
    if options.dry_run or not (files or dropped):
        return bool(files or dropped)

    # First, since restoring a damaged file could still make the step resumable.
    checked = [storage for storage in kept if storage.crc is not None]
    with (
        progress("Checking", sum(storage.nbytes for storage in checked), options.shows_progress) as advance,
        Reader(options.num_proc, every_byte=advance) as reader,
    ):
        reader.check(checked)
    with progress("Stripping", sum(each.streamed for each in files.values()), options.shows_progress) as advance:
        for path, layout in files.items():
            _replace_file(path, layout, options.num_proc, advance)
    for path in dropped:
        remove(path)
    for subfolder in {path.parent for path in dropped} - {folder.path for folder in folders}:
        remove_if_empty(subfolder)
    return True
