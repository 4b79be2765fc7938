"""Carries out a plan: stage, check, and rename in an order that keeps every folder truthful."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.containers import hf_weights
from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core import manifest
from zero2hf.core.plan import Folder, Plan
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.pool import run_all
from zero2hf.engine.progress import Advance, progress
from zero2hf.engine.readback import file_matches
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import WriteFiles, write_files, write_small_files
from zero2hf.errors import CheckpointError, Error, OutputError
from zero2hf.filesystems.files import children_of, is_file, lexists, real_path, require_unchanged
from zero2hf.filesystems.local import (
    can_keep_age,
    clear_leftovers,
    copy_permissions,
    hard_link,
    keeping_its_age,
    move_folder,
    move_into_place,
    nearest_existing,
    remove,
    remove_if_empty,
    require_space,
    staging_in,
    sync_folder,
    uninterrupted,
)
from zero2hf.filesystems.renames import Renames, all_or_none
from zero2hf.formats.base import Source
from zero2hf.options import GeneralOptions
from zero2hf.pipeline import head_start
from zero2hf.pipeline.head_start import HeadStart
from zero2hf.pipeline.replacing import Replacement, ReplacementRule
from zero2hf.tensors import Storage

_UNFINISHED_MANIFEST = f"{manifest.NAME}.unfinished"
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


def _commit(staged: Staged) -> None:
    """Loaders go by a few entry files. The old ones go first and the new ones come last, so that a crash in between
    leaves a folder that does not load, never a mixture that does. An error brings the old ones back."""
    changes = sum(len(replacement.to_write) + len(replacement.to_remove) for replacement, _ in staged)
    with all_or_none() as renames:
        for replacement, staging in staged:
            if replacement.renews_manifest:
                renames.overwrite(staging / _UNFINISHED_MANIFEST, replacement.folder.path / manifest.NAME)
        for replacement, staging in reversed(staged) if changes > 1 else ():  # one rename is atomic by itself
            _clear(replacement, staging, renames)
        for replacement, staging in staged:
            _fill(replacement, staging, renames)


def _stage_manifest(folder: Folder, crcs: Mapping[str, int], staging: Path, unfinished: bool = True) -> None:
    assert folder.manifest
    files = {staging / manifest.NAME: folder.manifest.to_bytes(crcs)}
    files |= {staging / _UNFINISHED_MANIFEST: folder.manifest.to_bytes(None)} if unfinished else {}
    write_small_files(files)


class Publisher(ExitStack):
    """Publishes one plan. Leaving it unlocks the output folders and removes whatever was not committed."""

    def __init__(self, source: Source[Any], options: GeneralOptions, write: WriteFiles) -> None:
        super().__init__()
        self._source, self._options, self._write = source, options, write
        self._step = step = source.location.step_folder
        self._stagings: dict[Path, Path] = {}
        self._head_start: HeadStart | None = None
        self._needs_crcs = False
        self._written: dict[FileLayout, tuple[Path, int]] = {}  # where each file's bytes already are, and their CRC
        # Before any of them is read: one that is missing later may have been missed.
        location = source.location
        near = location.folders((".", *location.trainer.config, *location.trainer.tokenizer, *location.trainer.adapter))
        own = (path for folder in near if folder.is_relative_to(step) for path in children_of(folder))
        self._side_files = [path for path in own if is_file(path)]

    def _staging(self, folder: Path) -> Path:
        if folder in self._stagings:
            return self._stagings[folder]
        with ExitStack() as at_once:  # the trainer may look while this is still writing
            if folder.is_relative_to(self._step):
                if self._step in (folder, nearest_existing(folder)) and not (
                    can_keep_age(self._step) or self._options.force
                ):
                    raise OutputError(
                        f"{self._step} is not yours, and writing into it would make its trainer take it for the "
                        "newest step and delete another. Choose an output folder outside it, or pass --force."
                    )
                self.enter_context(keeping_its_age(self._step))
                at_once.enter_context(keeping_its_age(self._step))
            self._stagings[folder] = self.enter_context(staging_in(folder))
        return self._stagings[folder]

    def start_early(self, likely: Folder) -> None:
        """Begin on the files that the plan will probably have, while it is still being made."""
        nbytes = sum(layout.size for layout in likely.files.values())
        if nbytes < head_start.WORTH_IT_BYTES:
            return
        with suppress(Error, OSError):  # the real pass will say what stands in the way
            require_space({likely.path: nbytes})
            self._head_start = HeadStart(self._staging(likely.path), likely.files, self._options.num_proc)
            self.callback(self._head_start.close)
            if self._options.shows_progress:
                print("Loading transformers, and starting to write meanwhile", file=sys.stderr, flush=True)

    def _require_space(self, replacements: Sequence[Replacement]) -> None:
        needs, counted = {}, set(self._written)
        for each in replacements:
            layouts = {each.folder.files[name] for name in each.to_write} - counted
            needs[each.folder.path] = sum(layout.size for layout in layouts)
            counted |= layouts
        if early := self._head_start:
            with suppress(OutputError):
                require_space(
                    {
                        path: nbytes - early.nbytes * (self._stagings.get(path) == early.staging)
                        for path, nbytes in needs.items()
                    }
                )
                return
            early.close()  # so that the error gives what the whole output needs, and what is free for it
            self._head_start = None
        require_space(needs)

    def _survey(self, folders: Sequence[Folder], rule: ReplacementRule) -> list[Replacement]:
        replacements = list(map(rule.apply, folders))
        self._written = {
            each.folder.files[name]: (each.folder.path / name, crc)
            for each in replacements
            for name, crc in each.sound.items()
            if each.folder.files[name].content is None
        }
        return [each for each in replacements if each.is_needed]

    def publish(self, plan: Plan[Any]) -> bool:
        """False if the weights were all there, and so there was nothing to do."""
        if plan.in_place is not None:
            return self._replace_in_place(plan, plan.in_place)
        rule = ReplacementRule(plan, self._source, self._options)
        is_linked = bool(plan.links) and lexists(plan.links[-1].path)
        taken = {real_path(folder.path) for folder in plan.folders}
        folders = [*plan.folders, *(each for each in plan.links if is_linked and real_path(each.path) not in taken)]
        replacements = self._survey(folders, rule)
        if not self._options.dry_run:
            for folder in reversed(folders):  # the model's folder first, since the adapter's may lie inside it
                if any(each.folder.path.is_relative_to(folder.path) for each in replacements):
                    self._staging(folder.path)
                elif folder.path not in self._stagings:
                    clear_leftovers(folder.path)
            replacements = replacements and self._survey(folders, rule)  # another process may have been faster
        # Linking out what lay in the step already is no conversion.
        had_work = any(
            each.folder.files[name] not in self._written and (lexists(each.folder.path / name) or not is_linked)
            for each in replacements
            for name in each.to_write
        )
        had_work |= bool(replacements) and (not is_linked or not self._written)
        self._require_space(replacements)
        if self._options.dry_run:
            return had_work
        if replacements:
            staged = [(each, self._staging(each.folder.path)) for each in replacements]
            self._stage(staged, plan)
            self._require_source_unchanged()
            _commit(staged)
            for each in replacements:
                for name in each.to_write:
                    if (layout := each.folder.files[name]) in self._written:
                        self._written[layout] = each.folder.path / name, self._written[layout][1]
        if plan.links and not is_linked and can_keep_age(self._step):
            with suppress(Error):  # the output is whole without them, and the step may be gone by now
                self._link_into_step(plan)
        return had_work

    def _require_source_unchanged(self) -> None:
        """Also the files that gave only names and shapes, or that were looked for in vain."""
        run_all(require_unchanged, self._source.files_read(), self._options.num_proc)
        if gone := next((path for path in self._side_files if path.suffix and not lexists(path)), None):
            raise CheckpointError(f"{gone} was deleted while its step was being read. Use a step that is kept.")

    def _stream(self, files: Mapping[Path, FileLayout], finite: FiniteCheck) -> None:
        total = sum(layout.streamed for layout in files.values())
        with (
            Reader(self._options.num_proc) as reader,
            progress("Writing", total, self._options.shows_progress) as advance,
        ):
            crcs = self._head_start.claim(files, advance) if self._head_start else {}
            self._head_start = None
            rest = {path: layout for path, layout in files.items() if path not in crcs}
            crcs |= self._write(rest, reader, finite, advance, self._needs_crcs)
        self._written |= {layout: (path, crcs.get(path, 0)) for path, layout in files.items()}

    def _stage(self, staged: Staged, plan: Plan[Any]) -> None:
        wanted = {staging / name: each.folder.files[name] for each, staging in staged for name in each.to_write}
        finite = FiniteCheck(plan.buffers, self._source.model_options.allow_nonfinite)
        self._needs_crcs = any(each.folder.manifest for each, _ in staged)
        large = {path: layout for path, layout in wanted.items() if layout.content is None}
        firsts = {layout: path for path, layout in reversed(large.items()) if layout not in self._written}
        if firsts:
            self._stream({path: layout for layout, path in reversed(firsts.items())}, finite)
        copies = {path: layout for path, layout in large.items() if firsts.get(layout) != path}
        if unlinked := {
            path: layout for path, layout in copies.items() if not hard_link(self._written[layout][0], path)
        }:
            self._stream(unlinked, finite)
        finite.report(self._source.notes)
        write_small_files({path: layout.content for path, layout in wanted.items() if layout.content is not None})
        for each, staging in staged:
            if each.renews_manifest:
                _stage_manifest(each.folder, each.sound | self._crcs(each.folder, each.to_write), staging)

    def _crcs(self, folder: Folder, names: Iterable[str]) -> dict[str, int]:
        layouts = {name: folder.files[name] for name in names}
        return {
            name: self._written[layout][1] if layout.content is None else zlib_ng.crc32(layout.content)
            for name, layout in layouts.items()
        }

    def _link_into_step(self, plan: Plan[Any]) -> None:
        """Made outside, it enters by one rename: a trainer's `rmtree` fails if entries come and go under it."""
        root, made = plan.links[-1].path, self._staging(plan.folders[-1].path) / "links"
        for folder in plan.links:
            staging = made / folder.path.relative_to(root)
            for name, layout in folder.files.items():
                if layout.content is not None:
                    write_small_files({staging / name: layout.content})
                elif not hard_link(self._written[layout][0], staging / name):
                    return
            _stage_manifest(folder, self._crcs(folder, folder.files), staging, unfinished=False)
        self._require_source_unchanged()
        if all(map(lexists, self._side_files)):  # or its deletion has begun
            with uninterrupted(), keeping_its_age(self._step):
                move_folder(made, root, self._step)

    def _replace_in_place(self, plan: Plan[Any], kept: Sequence[Storage]) -> bool:
        """One file at a time, so that little free space is needed and a crash leaves only whole files."""
        options = self._options
        files = {folder.path / name: layout for folder in plan.folders for name, layout in folder.files.items()}
        dropped = [folder.path / name for folder in plan.folders for name in folder.stale()]
        if options.dry_run:
            return bool(files or dropped)
        with keeping_its_age(self._step):
            for folder in plan.folders:
                clear_leftovers(folder.path)
            if not (files or dropped):
                return False
            # First, since restoring a damaged file could still make the step resumable.
            checked = [storage for storage in kept if storage.crc is not None]
            with (
                progress("Checking", sum(storage.nbytes for storage in checked), options.shows_progress) as advance,
                Reader(options.num_proc, every_byte=advance) as reader,
            ):
                reader.check(checked)
            with progress(
                "Stripping", sum(each.streamed for each in files.values()), options.shows_progress
            ) as advance:
                for path, layout in files.items():
                    self._replace_one(path, layout, advance)
            for path in dropped:
                remove(path)
        return True

    def _replace_one(self, original: Path, layout: FileLayout, advance: Advance) -> None:
        with staging_in(original.parent) as staging:
            copy, threads = staging / original.name, self._options.num_proc
            require_space({staging: layout.size})
            with Reader(threads) as reader:
                write_files({copy: layout}, reader, FiniteCheck(), advance)
            if not file_matches(copy, layout, threads):
                raise OutputError(f"The new {original} did not read back as written. Check that disk.")
            read_torch_file(copy)
            copy_permissions(original, copy)
            for storage in storages_of(placement.tensor for placement in layout.placements[:1]):
                require_unchanged(storage.file)
            move_into_place(copy, original)
            sync_folder(original.parent)
