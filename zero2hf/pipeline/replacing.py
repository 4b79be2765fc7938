"""What an export may replace in its folder, and the order of renames that keeps the folder truthful."""

from __future__ import annotations

import errno
import json
import os
import shutil
from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager, suppress
from dataclasses import dataclass
from pathlib import Path

from zlib_ng import zlib_ng

from zero2hf.containers import hf_weights
from zero2hf.containers.hf_weights import is_hollow
from zero2hf.core import manifest
from zero2hf.core.manifest import Manifest
from zero2hf.errors import CheckpointError, OutputError
from zero2hf.filesystems.files import is_dir, is_file, is_link, lexists, list_folder, read_small, real_path
from zero2hf.filesystems.local import move_into_place, remove, sync_folder, uninterrupted, writing
from zero2hf.formats.huggingface.target import ADAPTER_FOLDER, Folder
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.text import some

_ENTRIES = (*hf_weights.MODEL_ENTRIES, *hf_weights.ADAPTER_ENTRIES)
_UNFINISHED_MANIFEST = f"{manifest.NAME}.unfinished"
_SET_ASIDE = ".replaced-"


def _is_weights(name: str) -> bool:
    leaf = name.rpartition("/")[2]
    return bool(hf_weights.MODEL_FILES.fullmatch(leaf)) or leaf in (
        *hf_weights.ADAPTER_ENTRIES,
        hf_weights.EXTRA_FILE,
    )


def _says_the_same(path: Path, content: bytes) -> bool:
    with suppress(CheckpointError, ValueError, RecursionError):
        present = read_small(path)
        return present == content or (path.suffix == ".json" and json.loads(present) == json.loads(content))
    return False


@dataclass
class Replacement:
    """One folder's change from what it holds now to the export."""

    folder: Folder
    manifest: Manifest
    changed_files: dict[str, bytes]
    old_weights: list[str]
    stale: list[str]  # to go, with nothing in their place
    is_done: bool

    def small_files(self, crcs: dict[str, int]) -> dict[str, bytes]:
        """What is staged besides the weights, whose CRCs are `crcs`."""
        for name in self.folder.files:
            crcs[name] = zlib_ng.crc32(
                self.changed_files[name] if name in self.changed_files else read_small(self.folder.path / name)
            )
        finished, unfinished = self.manifest.to_bytes(crcs), self.manifest.to_bytes(None)
        return self.changed_files | {manifest.NAME: finished, _UNFINISHED_MANIFEST: unfinished}


def _stale_adapter(folder: Folder, others: Collection[Path], previous: Manifest | None) -> list[str]:
    """An adapter that an earlier export put inside the model's folder belongs to that export's model."""
    inner = folder.path / ADAPTER_FOLDER
    theirs = Manifest.read(inner) if previous and inner not in others else None
    return [f"{ADAPTER_FOLDER}/{name}" for name in (*theirs.names, manifest.NAME)] if theirs else []


def plan_replacement(
    folder: Folder, new: Manifest, others: Collection[Path], inputs: Collection[Path], step: Path, force: bool
) -> Replacement:
    """`inputs` are the real paths of the files that the export reads, and `step` is the checkpoint's folder."""
    path, previous = folder.path, Manifest.read(folder.path)
    listed = [*(list_folder(path) if is_dir(path) else ()), *folder.weights]
    listed += [*(previous.names if previous else ()), *_stale_adapter(folder, others, previous)]
    present = [name for name in dict.fromkeys(listed) if lexists(path / name)]
    old_weights = list(filter(_is_weights, present))
    stale = [name for name in old_weights if name not in folder.weights]
    # Beside a model, an adapter's config makes transformers load an adapter on top of it.
    companions = {name.rpartition("adapter_model")[0] + CONFIG_NAME for name in stale if "adapter_model" in name}
    companions |= {CONFIG_NAME, f"{ADAPTER_FOLDER}/{manifest.NAME}"} if folder.holds_model else set()
    stale += [name for name in present if name in companions and name not in folder.files]
    changed = {name: data for name, data in folder.files.items() if not _says_the_same(path / name, data)}
    if not force and previous and not stale and new.is_fulfilled_by(previous, path):
        return Replacement(folder, new, {}, [], [], is_done=True)

    # A link is replaced, not what it leads to; so compare places, not targets.
    if read := [name for name in old_weights if Path(real_path(path), name) in inputs]:
        raise OutputError(f"{path / read[0]} is an input of this conversion. Choose another output folder.")
    ours = previous is not None and new.is_same_conversion(previous)
    if not force and not folder.is_trainers:
        entries = [name for name in old_weights if name.rpartition("/")[2] in _ENTRIES]
        hollow = bool(entries) and all(is_hollow(path / name) for name in entries)
        foreign = [name for name in old_weights if not (ours and previous and name in previous.names)]
        if foreign and not hollow and not (previous and not previous.content.get("complete") and ours):
            raise OutputError(
                f"{path} holds other weights ({some(foreign)}). Pass --force to replace them, or choose another folder."
            )
        touched = [name for name in (*changed, *stale) if not _is_weights(name) and lexists(path / name)]
        if touched and not ours and real_path(path) == real_path(step):
            raise OutputError(
                f"{path / touched[0]} is the checkpoint's own and would change. Choose another folder, or pass --force."
            )
    return Replacement(folder, new, changed, old_weights, stale, is_done=False)


def _is_one_rename(replacements: Sequence[Replacement]) -> bool:
    first, *others = replacements
    return not others and len(first.folder.weights) == 1 and not first.changed_files and not first.stale


class Renames:
    """Changes to output folders that can be taken back."""

    def __init__(self) -> None:
        self.undo: list[tuple[Path, Path]] = []

    def move(self, source: Path, target: Path) -> None:
        final = lexists(target)  # what is replaced this way cannot come back
        move_into_place(source, target)
        if final:
            self.undo.clear()
        else:
            self.undo.append((target, source))

    def set_aside(self, path: Path, staging: Path) -> None:
        """Into the staging folder. That is also quick, where deleting a large file is not."""
        if not lexists(path):
            return
        with writing(path):
            if is_dir(path) and not is_link(path):
                raise IsADirectoryError(errno.EISDIR, os.strerror(errno.EISDIR))
            movable = os.stat(path.parent).st_dev == os.stat(staging).st_dev
        if movable:
            self.move(path, staging / f"{_SET_ASIDE}{len(self.undo)}")
        else:
            remove(path)

    def overwrite(self, source: Path, target: Path) -> None:
        """For a small file that may not be absent at any moment."""
        if not is_file(target):
            self.move(source, target)
            return
        backup = source.with_name(f"{_SET_ASIDE}{len(self.undo)}")
        with writing(target):
            shutil.copyfile(target, backup)
        move_into_place(source, target)
        self.undo.append((backup, target))


@contextmanager
def all_or_none() -> Iterator[Renames]:
    renames = Renames()
    with uninterrupted():
        try:
            yield renames
        except BaseException:
            # In reverse and no further than the first failure, so only through states that were passed before.
            with suppress(OutputError):
                for source, target in reversed(renames.undo):
                    move_into_place(source, target)
            raise


def _clear(replacement: Replacement, staging: Path, renames: Renames) -> None:
    path = replacement.folder.path
    going = sorted(replacement.old_weights, key=lambda name: name.rpartition("/")[2] not in _ENTRIES)
    for name in dict.fromkeys((*going, *replacement.stale)):
        renames.set_aside(path / name, staging)
    for parent in {path, *((path / name).parent for name in going)}:
        sync_folder(parent)
    for name in (name for name in replacement.stale if "/" in name):
        with suppress(OSError):
            os.rmdir((path / name).parent)


def _fill(replacement: Replacement, staging: Path, renames: Renames) -> None:
    folder = replacement.folder
    body = [name for name in (*replacement.changed_files, *folder.weights) if name not in folder.entries]
    for names in (body, folder.entries, [manifest.NAME]):
        for name in names:
            # A config may be an input too, which a second run needs.
            place = renames.move if name in folder.weights else renames.overwrite
            place(staging / name, folder.path / name)
        for parent in {folder.path, *((folder.path / name).parent for name in names)}:
            sync_folder(parent)


def commit(replacements: Sequence[Replacement], stagings: Sequence[Path]) -> None:
    """Loaders go by a few entry files. The old ones go first and the new ones come last, so that a crash
    in between leaves a folder that does not load, never a mixture that does. An error brings the old ones back."""
    pairs = list(zip(replacements, stagings, strict=True))
    with all_or_none() as renames:
        for replacement, staging in pairs:
            renames.overwrite(staging / _UNFINISHED_MANIFEST, replacement.folder.path / manifest.NAME)
        if not _is_one_rename(replacements):
            for replacement, staging in reversed(pairs):
                _clear(replacement, staging, renames)
        for replacement, staging in pairs:
            _fill(replacement, staging, renames)
