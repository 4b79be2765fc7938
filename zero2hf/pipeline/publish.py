"""Carries out a plan: decides what must change, stages and checks it, and commits it."""

from __future__ import annotations

import sys
from collections.abc import Iterable, Mapping, Sequence
from contextlib import ExitStack, suppress
from pathlib import Path
from typing import Any, NamedTuple, TypeVar

from zlib_ng import zlib_ng

from zero2hf.containers.layout import FileLayout
from zero2hf.core import manifest
from zero2hf.core.location import Location
from zero2hf.core.plan import Folder, Plan
from zero2hf.engine.pool import run_all
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.engine.uploading import upload_files
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import WriteFiles, write_small_files
from zero2hf.errors import CheckpointError, Error, OutputError
from zero2hf.filesystems.bucket_staging import BucketStaging
from zero2hf.filesystems.buckets.file_system import forget_listings
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import children_of, is_file, lexists, real_path, require_unchanged
from zero2hf.filesystems.local import (
    can_keep_age,
    hard_link,
    keeping_its_age,
    make_oldest,
    move_folder,
    nearest_existing,
    require_space,
    uninterrupted,
)
from zero2hf.filesystems.staging import Staging
from zero2hf.filesystems.writes import clear_leftovers, staging_for
from zero2hf.formats.base import Source
from zero2hf.options import GeneralOptions
from zero2hf.pipeline import head_start
from zero2hf.pipeline.commit import Staged, commit, replace_in_place
from zero2hf.pipeline.head_start import HeadStart
from zero2hf.pipeline.replacing import Replacement, ReplacementRule

Content = TypeVar("Content")


class _OnDisk(NamedTuple):
    path: Path
    crc: int


def _side_files_of(location: Location) -> list[Path]:
    """The files of a step besides its ranks."""
    trainer = location.trainer
    near = location.folders((".", *trainer.config, *trainer.tokenizer, *trainer.adapter))
    inside = (folder for folder in near if folder.is_relative_to(location.step_folder))
    return [path for folder in inside for path in children_of(folder) if is_file(path)]


class Publisher(ExitStack):
    """Publishes one plan. Leaving it unlocks the output folders and removes whatever was not committed."""

    def __init__(self, source: Source[Any], options: GeneralOptions, write: WriteFiles) -> None:
        super().__init__()
        self._source, self._options, self._write = source, options, write
        self._step = source.location.step_folder
        self._side_files = _side_files_of(source.location)  # now, since one that goes later may be missed in silence
        self._stagings: dict[Path, Staging] = {}
        self._uploaded_by: dict[Path, BucketStaging] = {}  # for each new file of a bucket
        self._head_start: HeadStart | None = None
        self._on_disk: dict[FileLayout, _OnDisk] = {}  # the weights files whose bytes need not be written again

    def _staging(self, folder: Path) -> Staging:
        """Lock `folder`, and give the place in which its files are made."""
        if folder in self._stagings:
            return self._stagings[folder]
        with ExitStack() as at_once:  # the trainer may look while this is still writing
            if folder.is_relative_to(self._step) and not in_bucket(folder):
                touches_step = self._step in (folder, nearest_existing(folder))
                if touches_step and not can_keep_age(self._step) and not self._options.force:
                    raise OutputError(
                        f"{self._step} is not yours, and writing into it would make its trainer take it for the "
                        "newest step and delete another. Choose an output folder outside it, or pass --force."
                    )
                self.enter_context(keeping_its_age(self._step))
                at_once.enter_context(keeping_its_age(self._step))
            self._stagings[folder] = self.enter_context(staging_for(folder))
        return self._stagings[folder]

    def start_early(self, likely: Folder) -> None:
        """Begin on the files that the plan will probably have, while it is still being made."""
        nbytes = sum(layout.size for layout in likely.files.values())
        if nbytes < head_start.WORTH_IT_BYTES or in_bucket(likely.path):
            return
        with suppress(Error, OSError):  # the real pass will say what stands in the way
            require_space({likely.path: nbytes})
            self._head_start = HeadStart(self._staging(likely.path).path, likely.files, self._options.num_proc)
            self.callback(self._head_start.close)
            if self._options.shows_progress:
                print("Loading transformers, and starting to write meanwhile", file=sys.stderr, flush=True)

    def publish(self, plan: Plan[Any]) -> bool:
        """Bring the folders to what `plan` says. False if the output was there already."""
        if plan.in_place is not None:
            with keeping_its_age(self._step):
                return replace_in_place(plan.folders, plan.in_place, self._options)

        # What already lies in the step is kept in order like any other folder.
        is_linked = bool(plan.links) and lexists(plan.links[-1].path)
        taken = {real_path(folder.path) for folder in plan.folders}
        links = [folder for folder in plan.links if is_linked and real_path(folder.path) not in taken]
        folders, rule = [*plan.folders, *links], ReplacementRule(plan, self._source, self._options)
        replacements = self._survey(folders, rule)
        if not self._options.dry_run:
            self._lock(folders, replacements)
            replacements = replacements and self._survey(folders, rule)  # another process may have been faster
        self._require_space(replacements)
        changing = {each.folder.path for each in replacements}
        had_work = bool(changing & {folder.path for folder in links or plan.folders})  # linking out is no conversion
        if self._options.dry_run:
            return had_work

        if replacements:
            staged = [(each, self._staging(each.folder.path)) for each in replacements]
            self._stage(staged, plan)
            self._require_source_unchanged()
            commit(staged)
        if plan.links and not is_linked and can_keep_age(self._step):
            with suppress(Error):  # the output is whole without them, and the step may be gone by now
                self._link_into_step(plan)
        return had_work

    def _survey(self, folders: Sequence[Folder], rule: ReplacementRule) -> list[Replacement]:
        replacements = list(map(rule.apply, folders))
        self._on_disk = {
            each.folder.files[name]: _OnDisk(each.folder.path / name, crc)
            for each in replacements
            for name, crc in each.sound.items()
            if each.folder.files[name].content is None
        }
        return [each for each in replacements if each.is_needed]

    def _lock(self, folders: Sequence[Folder], replacements: Sequence[Replacement]) -> None:
        for folder in reversed(folders):  # the model's folder first, since the adapter's may lie inside it
            if any(each.folder.path.is_relative_to(folder.path) for each in replacements):
                self._staging(folder.path)
            elif folder.path not in self._stagings:
                clear_leftovers(folder.path)

    def _require_space(self, replacements: Sequence[Replacement]) -> None:
        needs, counted = {}, set(self._on_disk)
        for each in replacements:
            layouts = {each.folder.files[name] for name in each.to_write} - counted
            needs[each.folder.path] = sum(layout.size for layout in layouts)
            counted |= layouts
        if early := self._head_start:
            begun = early.staging.parent
            with suppress(OutputError):
                require_space(needs | {begun: needs.get(begun, 0) - early.nbytes})
                return
            early.close()  # so that the error gives what the whole output needs, and what is free for it
            self._head_start = None
        require_space(needs)

    def _require_source_unchanged(self) -> None:
        forget_listings()
        run_all(require_unchanged, self._source.files_read(), self._options.num_proc)
        # Those without a suffix are markers, which other programs put and take.
        if gone := next((path for path in self._side_files if path.suffix and not lexists(path)), None):
            raise CheckpointError(f"{gone} was deleted while its step was being read. Use a step that is kept.")

    def _on_disks(self, files: Mapping[Path, Content]) -> dict[Path, Content]:
        return {path: content for path, content in files.items() if path not in self._uploaded_by}

    def _write_small(self, files: Mapping[Path, bytes]) -> None:
        write_small_files(self._on_disks(files))
        layouts = {path: FileLayout.of_bytes(data) for path, data in files.items()}
        upload_files(layouts, self._uploaded_by, Reader(), FiniteCheck(), lambda nbytes: None)

    def _stream(self, files: Mapping[Path, FileLayout], plan: Plan[Any]) -> None:
        if not files:
            return
        finite = FiniteCheck(plan.buffers, self._source.model_options.allow_nonfinite)
        total = sum(layout.streamed for layout in files.values())
        with (
            Reader(self._options.num_proc) as reader,
            progress("Writing", total, self._options.shows_progress) as advance,
        ):
            crcs = self._head_start.claim(files, advance) if self._head_start else {}
            self._head_start = None
            rest = {path: layout for path, layout in files.items() if path not in crcs}
            checksum = any(folder.manifest for folder in plan.folders)
            crcs |= self._write(self._on_disks(rest), reader, finite, advance, checksum)
            crcs |= upload_files(rest, self._uploaded_by, reader, finite, advance, checksum)
        finite.report(self._source.notes)
        self._on_disk |= {layout: _OnDisk(path, crcs.get(path, 0)) for path, layout in files.items()}

    def _stage(self, staged: Staged, plan: Plan[Any]) -> None:
        small: dict[Path, bytes] = {}
        new: dict[FileLayout, Path] = {}
        repeats: dict[Path, FileLayout] = {}
        for replacement, staging in staged:
            if isinstance(staging, BucketStaging):
                self._uploaded_by |= {staging.path / name: staging for name in (*replacement.to_write, manifest.NAME)}
            for name in replacement.to_write:
                layout = replacement.folder.files[name]
                if layout.content is not None:
                    small[staging.path / name] = layout.content
                elif layout in new or layout in self._on_disk:
                    repeats[staging.path / name] = layout
                else:
                    new[layout] = staging.path / name
        self._stream({path: layout for layout, path in new.items()}, plan)
        self._stream(
            {path: each for path, each in repeats.items() if not hard_link(self._on_disk[each].path, path)}, plan
        )
        self._write_small(small)

        # Last, so that a file which is newer than its manifest has been edited.
        for replacement, staging in staged:
            if replacement.renews_manifest and (record := replacement.folder.manifest):
                finished = record.to_bytes(replacement.sound | self._crcs(replacement.folder, replacement.to_write))
                self._write_small({staging.path / manifest.NAME: finished})

    def _crcs(self, folder: Folder, names: Iterable[str]) -> dict[str, int]:
        layouts = {name: folder.files[name] for name in names}
        return {
            name: self._on_disk[layout].crc if layout.content is None else zlib_ng.crc32(layout.content)
            for name, layout in layouts.items()
        }

    def _link_into_step(self, plan: Plan[Any]) -> None:
        """Made outside, it enters by one rename: a trainer's `rmtree` fails if entries come and go under it."""
        root, made = plan.links[-1].path, self._staging(plan.folders[-1].path).path / "links"
        for folder, published in zip(plan.links, plan.folders, strict=True):
            staging = made / folder.path.relative_to(root)
            for name, layout in folder.files.items():
                if layout.content is not None:
                    write_small_files({staging / name: layout.content})
                elif not hard_link(published.path / name, staging / name):
                    return
            if folder.manifest:
                write_small_files({staging / manifest.NAME: folder.manifest.to_bytes(self._crcs(folder, folder.files))})
        self._require_source_unchanged()
        if all(map(lexists, self._side_files)):  # or its deletion has begun
            with uninterrupted(), keeping_its_age(self._step):
                is_inside = root.is_relative_to(self._step)
                move_folder(made, root, self._step if is_inside else self._step.parent)
                if not is_inside:  # the trainer takes it for a step, and must delete it before any real one
                    make_oldest(root.parent)
