"""Writes laid-out folders: decide what may be replaced, stage, check, commit."""

from __future__ import annotations

import sys
from collections.abc import Mapping
from contextlib import ExitStack, nullcontext, suppress
from pathlib import Path

from zero2hf.containers.hf_weights import MODEL_ENTRIES, find_entry
from zero2hf.containers.layout import FileLayout
from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.manifest import Manifest
from zero2hf.core.model import Model
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.pool import run_all
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import WriteFiles, write_small_files
from zero2hf.errors import Error, OutputError
from zero2hf.filesystems.files import real_path, require_unchanged
from zero2hf.filesystems.local import clear_leftovers, keeping_its_age, require_space, staging_in
from zero2hf.formats.huggingface.target import Folder
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.head_start import HeadStart
from zero2hf.pipeline.replacing import Replacement, commit, plan_replacement


class Exporter(ExitStack):
    """Leaving it unlocks the output folders and removes whatever was not committed."""

    def __init__(self, checkpoint: Checkpoint, options: Options, notes: Notes, write_files: WriteFiles) -> None:
        super().__init__()
        self._checkpoint, self._options, self._notes, self._write_files = checkpoint, options, notes, write_files
        self._stagings: dict[Path, Path] = {}
        self._head_start: HeadStart | None = None
        self._head_start_needs: dict[Path, int] = {}

    def _staging(self, folder: Path) -> Path:
        if folder not in self._stagings:
            step = self._checkpoint.location.step_folder
            keep = keeping_its_age if folder.is_relative_to(step) else nullcontext
            self.enter_context(keep(step))
            with keep(step):  # at once too, since the trainer may look while this is still writing
                self._stagings[folder] = self.enter_context(staging_in(folder))
        return self._stagings[folder]

    def start_early(self, folder: Path, likely: Mapping[str, FileLayout]) -> None:
        if not likely or (find_entry(folder, MODEL_ENTRIES) and not self._options.force):
            return
        with suppress(Error, OSError):  # the real pass will say what stands in the way
            needs = {folder: sum(layout.size for layout in likely.values())}
            require_space(needs)
            self._head_start = HeadStart(self._staging(folder), likely, self._options.num_proc)
            self._head_start_needs = needs
            self.callback(self._head_start.close)
            if self._options.shows_progress:
                print("Loading transformers, and starting to write meanwhile", file=sys.stderr, flush=True)

    def _require_space(self, needs: dict[Path, int]) -> None:
        if self._head_start:
            with suppress(OutputError):
                require_space({path: nbytes - self._head_start_needs.get(path, 0) for path, nbytes in needs.items()})
                return
            self._head_start.close()  # so that the error gives what the whole export needs, and what is free for it
            self._head_start = None
        require_space(needs)

    def export(self, folders: list[Folder], assembly: Model) -> bool:
        """False if there was nothing to do."""
        checkpoint, options = self._checkpoint, self._options
        manifests = [Manifest.describe(each, checkpoint, assembly.dtype, options, assembly.recipe) for each in folders]
        read = {storage.file for storage in storages_of(t for part in assembly.parts for t in part.values.values())}
        inputs = {Path(real_path(file.path.parent), file.path.name) for file in read}
        inputs |= {real_path(file.path) for file in read}
        paths, step = [folder.path for folder in folders], checkpoint.location.step_folder

        def plan() -> list[Replacement]:
            pairs = zip(folders, manifests, strict=True)
            planned = (plan_replacement(folder, new, paths, inputs, step, options.force) for folder, new in pairs)
            return [replacement for replacement in planned if not replacement.is_done]

        replacements = plan()
        if not options.dry_run:
            for path in reversed(paths):  # the model's folder first, since the adapter's may lie inside it
                if replacements:
                    self._staging(path)
                else:
                    clear_leftovers(path)
            replacements = replacements and plan()  # another process may have been faster
        needs = {replacement.folder.path: replacement.folder.nbytes for replacement in replacements}
        self._require_space(needs)
        if replacements and not options.dry_run:
            self._stage(replacements, assembly)
            # Also those that gave only names and shapes.
            run_all(require_unchanged, checkpoint.files, options.num_proc)
            commit(replacements, [self._stagings[replacement.folder.path] for replacement in replacements])
        return bool(replacements)

    def _stage(self, replacements: list[Replacement], assembly: Model) -> None:
        staged = [(replacement, self._stagings[replacement.folder.path]) for replacement in replacements]
        files = {staging / name: layout for each, staging in staged for name, layout in each.folder.weights.items()}
        finite = FiniteCheck(assembly.buffers, self._options.allow_nonfinite)
        total = sum(layout.streamed for layout in files.values())
        with (
            Reader(self._options.num_proc) as reader,
            progress("Writing", total, self._options.shows_progress) as advance,
        ):
            crcs = self._head_start.claim(files, advance) if self._head_start else {}
            rest = {path: layout for path, layout in files.items() if path not in crcs}
            crcs |= self._write_files(rest, reader, finite, advance, True)
        finite.report(self._notes)
        for replacement, staging in staged:
            small = replacement.small_files({name: crcs[staging / name] for name in replacement.folder.weights})
            write_small_files({staging / name: data for name, data in small.items()})
