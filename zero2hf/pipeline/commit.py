"""The renames that put staged files into place, in an order that keeps every folder truthful."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Sequence
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core import manifest
from zero2hf.core.model import json_bytes
from zero2hf.core.plan import Folder
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.progress import Advance, progress
from zero2hf.engine.readback import file_matches
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files
from zero2hf.errors import CheckpointError, OutputError
from zero2hf.filesystems.bucket_staging import BucketStaging
from zero2hf.filesystems.files import MALFORMED, exists, read_json, require_unchanged
from zero2hf.filesystems.local import (
    copy_permissions,
    move_into_place,
    remove_if_empty,
    require_space,
    staging_in,
    sync_folder,
)
from zero2hf.filesystems.staging import Staging, Undo, all_or_none
from zero2hf.filesystems.writes import clear_leftovers, remove
from zero2hf.options import GeneralOptions
from zero2hf.pipeline.replacing import Replacement
from zero2hf.tensors import Storage

Staged = Sequence[tuple[Replacement, Staging]]
_CARD = "README.md"  # no loader reads it


def _record(replacement: Replacement) -> list[str]:
    return [manifest.NAME] * replacement.renews_manifest


def _remove(names: Iterable[str], entries: Collection[str], staging: Staging, undo: Undo) -> None:
    """The entry files go first, one by one."""
    names = list(dict.fromkeys(names))
    first = [name for name in names if name in entries or Path(name).name in hf_weights.MODEL_ENTRIES]
    for batch in (*([name] for name in first), [name for name in names if name not in first]):
        staging.set_aside(batch, undo)


def _clear(replacement: Replacement, staging: Staging, undo: Undo) -> None:
    folder = replacement.folder
    entries = [name for name in reversed(replacement.to_write) if name in folder.entries]
    # A small file is overwritten instead: a config may be an input too, which a second run needs.
    large = [name for name in reversed(replacement.to_write) if folder.files[name].content is None]
    _remove((*entries, *replacement.to_remove, *large), set(entries), staging, undo)
    for name in (name for name in replacement.to_remove if "/" in name):
        remove_if_empty((folder.path / name).parent)


def _fill(replacement: Replacement, staging: Staging, undo: Undo) -> None:
    folder = replacement.folder
    small = {name for name in replacement.to_write if folder.files[name].content is not None}
    entries = [name for name in replacement.to_write if name in folder.entries]
    staging.put([name for name in replacement.to_write if name not in entries], small, undo)
    for name in (*entries, *_record(replacement)):
        staging.put([name], (*small, manifest.NAME), undo)


def _only_weights_change(replacement: Replacement) -> bool:
    """Whether an export's old weights and its new ones load with the same other files, as a run's steps do."""
    folder = replacement.folder
    changing = (name for name in (*replacement.to_write, *replacement.to_remove) if name not in folder.entries)
    is_export = folder.manifest is not None and len(folder.entries) == 1
    return is_export and all(name == _CARD or hf_weights.MODEL_FILES.fullmatch(name) for name in changing)


def _swap_weights(replacement: Replacement, staging: BucketStaging, undo: Undo) -> None:
    """Go from one model to the next by one request, with a whole one there at every moment.

    A bucket's commit takes seconds, and the store may go away in the middle of it. So while shards are
    overwritten, the old index names their copies.
    """
    (entry,) = replacement.folder.entries
    shards = [name for name in replacement.to_write if name not in (entry, _CARD)]
    if copies := staging.keep(shards):
        try:
            index = read_json(replacement.folder.path / entry)
            names = {name: copy.name for name, copy in copies.items()}
            index["weight_map"] = {key: names.get(name, name) for key, name in index["weight_map"].items()}
        except (CheckpointError, *MALFORMED):  # there is no model to keep
            staging.set_aside([entry], undo)
        else:
            staging.overwrite(entry, json_bytes(index), undo)
    for names_in_turn in (shards, [entry], [_CARD]):
        staging.put([name for name in names_in_turn if name in replacement.to_write], (), undo)
    _remove(replacement.to_remove, (), staging, undo)
    staging.put(_record(replacement), (), undo)


def commit(staged: Staged) -> None:
    """Move staged files into their folders, all or none.

    Loaders go by a few entry files. The old ones go first and the new ones come last, so that a crash in between
    leaves a folder that does not load, never a mixture that does.
    """
    changes = sum(len(replacement.to_write) + len(replacement.to_remove) for replacement, _ in staged)
    for replacement, staging in staged:
        if isinstance(staging, BucketStaging):  # now, since it is slow and changes nothing
            staging.keep((*replacement.to_write, *replacement.to_remove, *_record(replacement)))
    with all_or_none() as undo:
        for replacement, staging in staged:
            if replacement.renews_manifest and (record := replacement.folder.manifest):
                staging.overwrite(manifest.NAME, record.to_bytes(None), undo)
        replacement, staging = staged[0]
        if len(staged) == 1 and isinstance(staging, BucketStaging) and _only_weights_change(replacement):
            _swap_weights(replacement, staging, undo)
            return
        for replacement, staging in reversed(staged) if changes > 1 else ():  # one rename is atomic by itself
            _clear(replacement, staging, undo)
        for replacement, staging in staged:
            _fill(replacement, staging, undo)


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
