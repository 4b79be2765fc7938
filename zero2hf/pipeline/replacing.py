"""The one rule for what an output may replace.

A file that already is what would be written stays. Without `--force`, any other may go only if its target calls it
expendable, or if it is this conversion's own, untouched export of the same run. What the output is read from or is
loaded with never goes.
"""

from __future__ import annotations

from collections.abc import Callable, Collection
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf import limits
from zero2hf.containers import hf_weights
from zero2hf.core import side_files
from zero2hf.core.manifest import Manifest, is_newer_than_manifest
from zero2hf.core.plan import Folder, Plan
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.readback import file_crc, file_matches
from zero2hf.engine.values import FiniteCheck
from zero2hf.errors import CheckpointError, OutputError
from zero2hf.filesystems.base import is_local
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import (
    exists,
    is_file,
    is_link,
    lexists,
    link_chain,
    matching,
    read_small,
    real_path,
    source_file,
    stat_of,
)
from zero2hf.filesystems.local import require_folder
from zero2hf.formats.base import Source
from zero2hf.options import GeneralOptions
from zero2hf.text import some


@dataclass(frozen=True)
class Replacement:
    """One folder's change from what it holds now to what the plan says."""

    folder: Folder
    sound: dict[str, int]  # the files that are right as they are, and their CRCs where a manifest needs them
    to_write: list[str]
    to_remove: list[str]
    renews_manifest: bool

    @property
    def is_needed(self) -> bool:
        return bool(self.to_write or self.to_remove or self.renews_manifest)


def _is_well_formed(path: Path) -> bool:
    try:
        if path.suffix == ".json":
            return side_files.parsed(read_small(path)) is not None
        return bool(hf_weights.read_weights(path) if hf_weights.is_weights_name(path.name) else source_file(path).size)
    except CheckpointError:
        return False


class ReplacementRule:
    """Applies the rule to the folders of one plan. It reads each file once, however often it is asked."""

    def __init__(self, plan: Plan[Any], source: Source[Any], options: GeneralOptions) -> None:
        self._options, self._step = options, real_path(source.location.step_folder)
        self._root = plan.folders[-1].path
        self._finite = FiniteCheck(plan.buffers, source.model_options.allow_nonfinite)
        tensors = (each.tensor for folder in plan.folders for file in folder.files.values() for each in file.placements)
        inputs = {storage.file.path for storage in storages_of(tensors)}
        self._inputs = set(link_chain(*(path for path in inputs if is_local(path) or in_bucket(path))))
        self._needs = set(link_chain(*plan.needs))
        self._known: dict[object, int | None] = {}

    def _once(self, path: Path, question: object, answer: Callable[[], int | None]) -> int | None:
        status = stat_of(path)
        key = question, status and (status.st_dev, status.st_ino, status.st_size, status.st_mtime_ns)
        if key not in self._known:
            self._known[key] = answer()
        return self._known[key]

    def _crc(self, path: Path) -> int | None:
        return self._once(path, "crc", lambda: file_crc(path, self._options.num_proc))

    def _links_into_source(self, folder: Path, name: str) -> bool:
        """Whether a file lives only as long as the checkpoint, although its folder lies elsewhere."""
        path = folder / name
        if not is_link(path):
            return False
        return real_path(path) in self._inputs or any(entry.is_relative_to(self._step) for entry in link_chain(path))

    def _require_own_subfolders(self, folder: Folder) -> None:
        root = real_path(self._root)
        if root.is_relative_to(self._step):  # the user has chosen to write there
            return
        subfolders = {(folder.path / name).parent for name in folder.files}
        for subfolder in (each for each in subfolders if each.is_relative_to(self._root)):
            real = real_path(subfolder)
            if real.is_relative_to(self._step) and real != root / subfolder.relative_to(self._root):
                raise OutputError(f"{subfolder} is a link into the checkpoint. Remove it, or choose another folder.")

    def _was_changed(self, folder: Path, name: str, previous: Manifest | None) -> bool:
        return previous is not None and previous.crc(name) not in (None, self._crc(folder / name))

    def _was_edited(self, folder: Path, name: str, previous: Manifest | None) -> bool:
        """Whether someone has saved another version since the export, as opposed to damage."""
        if not is_newer_than_manifest(folder, name) or not is_file(folder / name):
            return False
        return self._was_changed(folder, name, previous) and _is_well_formed(folder / name)

    def _is_right(self, folder: Folder, name: str, previous: Manifest | None) -> bool:
        """Whether the file that is there can stand for the planned one. Its bytes are always read."""
        path, layout = folder.path / name, folder.files[name]
        if not is_file(path):
            return False
        if (content := layout.content) is not None:
            if source_file(path).size > limits.HEADER_BYTES:
                return False
            present = read_small(path)
            if present == content or self._options.force or not folder.manifest:
                return present == content
            was_edited = self._was_edited(folder.path, name, previous)
            is_damaged = not was_edited and self._was_changed(folder.path, name, previous)
            return not is_damaged and side_files.is_equivalent(name, content, present, was_edited)
        if self._options.force or source_file(path).size != layout.size:
            return False
        new = folder.manifest
        if new and previous and new.has_the_weights_of(previous) and previous.crc(name) is not None:
            return previous.crc(name) == self._crc(path)
        return bool(self._once(path, layout, lambda: file_matches(path, layout, self._options.num_proc, self._finite)))

    def _require_not_needed(self, folder: Folder, going: Collection[str]) -> None:
        for name in going:
            entry = real_path((folder.path / name).parent) / Path(name).name  # a link is replaced, not its target
            if entry in self._inputs:
                raise OutputError(
                    f"{folder.path / name} is an input, and would be replaced. Choose another output folder."
                )
            if entry in self._needs:
                raise OutputError(f"{folder.path / name} belongs to the adapter's base. Choose another output folder.")

    def _require_no_loss(self, folder: Folder, going: Collection[str], previous: Manifest | None) -> None:
        new = folder.manifest
        own = previous if new and previous and new.supersedes(previous, self._options.same_run) else None
        losses = []
        for name in going:
            if own and (name in own.names or not own.is_complete):
                if self._was_edited(folder.path, name, own):
                    raise OutputError(
                        f"{folder.path / name} was changed after it was exported. "
                        "Pass --force to write it anew, or choose another folder."
                    )
            elif exists(folder.path / name) and not folder.is_expendable(name):
                losses.append(name)
        losses.sort(key=lambda name: not hf_weights.is_weights_name(Path(name).name))
        planned = {name.partition("/")[0] for name in folder.files}
        losses += [name for name in matching(folder.path, folder.rivals) if name not in planned]
        if losses:
            raise OutputError(
                f"{folder.path} already holds {some(losses)}, which would be lost. "
                "Pass --force to write there all the same, or choose another folder."
            )

    def apply(self, folder: Folder) -> Replacement:
        """What must change in `folder`. Raises `OutputError` if that is not allowed."""
        require_folder(folder.path)
        self._require_own_subfolders(folder)
        previous = Manifest.read(folder.path) if folder.manifest else None
        right = [name for name in folder.files if self._is_right(folder, name, previous)]
        sound = {name: 0 for name in right if not self._links_into_source(folder.path, name)}
        if folder.manifest:
            sound = {name: self._crc(folder.path / name) or 0 for name in sound}
        unplanned = (name for name in dict.fromkeys(folder.stale()) if name not in folder.files)
        stale = [name for name in unplanned if lexists(folder.path / name)]
        wrong = [name for name in folder.files if name not in sound]

        # Entry files are taken away while anything else changes, so that no loader meets a mixture.
        to_write = [name for name in folder.files if name in wrong or name in folder.entries] if wrong or stale else []
        going = [name for name in (*to_write, *stale) if lexists(folder.path / name)]
        self._require_not_needed(folder, going)
        if not self._options.force and (to_write or stale):
            self._require_no_loss(folder, [name for name in going if name not in right], previous)

        weights = [name for name in sound if folder.manifest and folder.manifest.is_weights(name)]
        is_recorded = previous and previous.is_complete and all(previous.crc(name) == sound[name] for name in weights)
        return Replacement(folder, sound, to_write, stale, bool(folder.manifest and (to_write or not is_recorded)))
