"""What a Megatron checkpoint may replace in its folder, and the order that keeps the folder truthful."""

from __future__ import annotations

import os
from collections.abc import Iterable, Mapping
from pathlib import Path

from zero2hf.checkpoints import hf_folder
from zero2hf.checkpoints.megatron.folders import RELEASE, TRACKER
from zero2hf.containers.files import list_folder, read_line
from zero2hf.containers.layout import FileLayout
from zero2hf.engine.publishing import require_folder
from zero2hf.engine.readback import holds
from zero2hf.engine.writer import sync_folder, write_small_files
from zero2hf.errors import OutputError
from zero2hf.exports.replacing import all_or_none
from zero2hf.text import some


def is_in_place(files: Mapping[str, FileLayout], output: Path, threads: int) -> bool:
    """Equal models give equal bytes, so the files themselves tell whether the work is done."""
    folder = output / RELEASE
    if not os.path.isfile(output / TRACKER) or read_line(output / TRACKER) != RELEASE or not os.path.isdir(folder):
        return False
    if set(list_folder(folder)) - {name.partition("/")[0] for name in files}:
        return False
    return all(holds(folder / name, layout, threads) for name, layout in files.items())


def require_replaceable(output: Path, inputs: Iterable[Path], force: bool) -> None:
    require_folder(output)
    going = Path(os.path.realpath(output), RELEASE)
    for path in inputs:
        if going in (*Path(os.path.realpath(path)).parents, *Path(os.path.realpath(path.parent), path.name).parents):
            raise OutputError(f"{path} is an input, and would be replaced. Choose another output folder.")
    present = list_folder(output) if os.path.isdir(output) else []
    if other := next((name for name in present if name == "latest" or hf_folder.MODEL_FILES.fullmatch(name)), None):
        raise OutputError(f"{output} holds {other}, which a Megatron checkpoint would hide. Choose another folder.")
    if not force and (taken := [name for name in present if name in (TRACKER, RELEASE) or name.startswith("iter_")]):
        raise OutputError(
            f"{output} holds a Megatron checkpoint ({some(taken)}). "
            f"Pass --force to replace its {RELEASE}/ and its tracker, or choose another folder."
        )


def commit(staging: Path, output: Path) -> None:
    """Megatron goes by the tracker, which therefore goes first and comes back last."""
    write_small_files({staging / TRACKER: RELEASE.encode()})
    for folder, _, _ in os.walk(staging / RELEASE):
        sync_folder(Path(folder))
    with all_or_none() as renames:
        renames.set_aside(output / TRACKER, staging)
        if os.path.lexists(output / RELEASE):
            renames.move(output / RELEASE, staging / "replaced")
        for name in (RELEASE, TRACKER):
            renames.move(staging / name, output / name)
            sync_folder(output)
