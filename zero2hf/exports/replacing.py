"""What an export may replace in its folder, and the order of renames that keeps the folder truthful."""

from __future__ import annotations

import json
import os
from collections.abc import Collection, Sequence
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

from zero2hf.checkpoints import hf_folder
from zero2hf.containers.files import list_folder, read_small
from zero2hf.engine.publishing import move_into_place, remove, uninterrupted
from zero2hf.engine.writer import sync_folder
from zero2hf.errors import CheckpointError, OutputError
from zero2hf.exports import manifest
from zero2hf.exports.folders import ADAPTER_FOLDER, Folder
from zero2hf.exports.manifest import Manifest
from zero2hf.models.adapter_configs import CONFIG_NAME
from zero2hf.text import some

_ENTRIES = (*hf_folder.MODEL_ENTRIES, *hf_folder.ADAPTER_ENTRIES)
_UNFINISHED_MANIFEST = f"{manifest.NAME}.unfinished"


def _is_weights(name: str) -> bool:
    leaf = name.rpartition("/")[2]
    return bool(hf_folder.MODEL_FILES.fullmatch(leaf)) or leaf in (
        *hf_folder.ADAPTER_ENTRIES,
        hf_folder.EXTRA_FILE,
    )


def is_hollow(path: Path) -> bool:
    """Whether a weights file is what a trainer saves at stage 3 without gathering: mostly placeholders."""
    try:
        if not os.path.getsize(path):
            return True
        tensors = hf_folder.read_weights(path).values()
    except (CheckpointError, OSError):
        return False
    return not tensors or any(tensor.shape == (0,) for tensor in tensors)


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
    listed = [*(list_folder(path) if os.path.isdir(path) else ()), *folder.weights]
    listed += [*(previous.names if previous else ()), *_stale_adapter(folder, others, previous)]
    present = [name for name in dict.fromkeys(listed) if os.path.lexists(path / name)]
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
    if read := [name for name in old_weights if Path(os.path.realpath(path), name) in inputs]:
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
        touched = [name for name in (*changed, *stale) if not _is_weights(name) and os.path.lexists(path / name)]
        if touched and not ours and os.path.realpath(path) == os.path.realpath(step):
            raise OutputError(
                f"{path / touched[0]} is the checkpoint's own and would change. Choose another folder, or pass --force."
            )
    return Replacement(folder, new, changed, old_weights, stale, is_done=False)


def _is_one_rename(replacements: Sequence[Replacement]) -> bool:
    first, *others = replacements
    return not others and len(first.folder.weights) == 1 and not first.changed_files and not first.stale


def commit(replacements: Sequence[Replacement], stagings: Sequence[Path]) -> None:
    """Loaders go by a few entry files. The old ones go first and the new ones come last, so that a crash
    in between leaves a folder that does not load, never a mixture that does."""
    pairs = list(zip(replacements, stagings, strict=True))
    with uninterrupted():
        for replacement, staging in pairs:
            move_into_place(staging / _UNFINISHED_MANIFEST, replacement.folder.path / manifest.NAME)
        if not _is_one_rename(replacements):
            for replacement in reversed(replacements):
                going = sorted(replacement.old_weights, key=lambda name: name.rpartition("/")[2] not in _ENTRIES)
                for name in dict.fromkeys((*going, *replacement.stale)):
                    remove(replacement.folder.path / name)
                for name in (name for name in replacement.stale if "/" in name):
                    with suppress(OSError):
                        os.rmdir((replacement.folder.path / name).parent)
        for replacement, staging in pairs:
            folder = replacement.folder
            body = [name for name in (*replacement.changed_files, *folder.weights) if name not in folder.entries]
            for names in (body, folder.entries, [manifest.NAME]):
                for name in names:
                    move_into_place(staging / name, folder.path / name)
                for parent in {folder.path, *((folder.path / name).parent for name in names)}:
                    sync_folder(parent)
