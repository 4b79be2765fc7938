"""From whatever path the user has at hand to one tag folder."""

from __future__ import annotations

import os
import re
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.errors import BusyError, CheckpointError, UsageError
from zero2hf.filesystems.base import is_local
from zero2hf.filesystems.files import (
    absolute,
    exists,
    is_dir,
    is_link,
    is_plain_name,
    is_readable,
    lexists,
    list_folder,
    read_line,
    source_file,
)
from zero2hf.formats.deepspeed.read import rank_files
from zero2hf.formats.deepspeed.read.rank_files import rank_file_kind
from zero2hf.formats.megatron import folders as megatron
from zero2hf.formats.vllm.source import explain_vllm
from zero2hf.notes import Notes
from zero2hf.runs.order import names_give_order, numbers_in_name, oldest_first, stored_step
from zero2hf.runs.trainers import ACCELERATE, MEGATRON, location_of
from zero2hf.text import some

_POINTERS = ("latest", "latest_universal", megatron.TRACKER)
_RUN_DEPTH = 2  # ms-swift and accelerate keep their steps one folder further down
_STEP_IN_NAME = (r"step[=_-]?(\d+)", r"^(?:checkpoint|ckpt|iter|epoch)?[_-]?(\d+)(?:\.pth)?$")


class NoCheckpoint(CheckpointError):
    """The path holds no training checkpoint at all, as opposed to a broken one."""


def is_tag_folder(folder: Path) -> bool:
    return rank_files.is_tag_folder(folder) or megatron.is_iteration(folder)


def _subfolders(folder: Path) -> list[Path]:
    paths = (folder / name for name in list_folder(folder))
    return [path for path in paths if is_dir(path) and is_readable(path)]


def _tag_parent(folder: Path) -> Path:
    return folder / "accelerator_state" if is_dir(folder / "accelerator_state") else folder


def tags_in(folder: Path) -> list[Path]:
    return [path for path in _subfolders(_tag_parent(folder)) if is_tag_folder(path)]


def _pointer(folder: Path) -> Path | None:
    return next((folder / name for name in _POINTERS if lexists(folder / name)), None)


def _pointed_at(pointer: Path) -> str:
    return megatron.tracked(pointer) if pointer.name == megatron.TRACKER else read_line(pointer)


def _located(tag: Path) -> Location:
    if not ACCELERATE.owns(tag):
        return location_of(tag)
    others = (path.name for path in tags_in(tag.parent) if path != tag and ACCELERATE.owns(path))
    return location_of(tag, tuple(others))


def step_number(location: Location) -> int | None:
    for name in (location.step_folder.name, location.tag.name):
        for pattern in _STEP_IN_NAME:
            if match := re.search(pattern, name):
                return int(match[1])
    return None


def steps_of_run(folder: Path, depth: int = _RUN_DEPTH) -> list[Location]:
    """Every saved state under `folder`, oldest first."""
    found = [_located(tag) for tag in tags_in(folder)]
    if depth:
        for child in _subfolders(folder):
            if not is_tag_folder(child) and child != _tag_parent(folder):
                found += steps_of_run(child, depth - 1)
    return oldest_first(found)


def is_finished(location: Location) -> bool:
    """By the trainer's own signs. Whether the files are whole is the reader's business."""
    if location.trainer.finished:
        return exists(location.step_folder / location.trainer.finished)
    pointer = _pointer(location.tag.parent)
    if pointer is None and exists(location.tag.parent / "last_checkpoint"):  # mmengine's
        pointer = location.tag.parent / "last_checkpoint"
    if pointer is None:  # Megatron always writes one, after its first save
        return location.trainer is not MEGATRON
    if pointer.name == megatron.TRACKER and _pointed_at(pointer) == megatron.RELEASE:
        return location.tag.name == megatron.RELEASE  # training from it has not finished a save yet
    last = location_of(location.tag.parent / (Path(_pointed_at(pointer)).name or "_"))
    if location.trainer is MEGATRON or names_give_order([location, last]):
        return numbers_in_name(location) <= numbers_in_name(last)
    return stored_step(location) <= stored_step(last)


def _choose(folder: Path, steps: list[Location], notes: Notes) -> Location:
    if len(steps) == 1 and steps[0].tag.parent == _tag_parent(folder):
        return steps[0]
    numbered = list(filter(numbers_in_name, steps))
    series = {step.step_folder.parent for step in numbered or steps}
    names = some((step.tag.relative_to(folder) for step in steps), 6)
    if len(series) > 1 or (not numbered and len(steps) > 1):
        raise CheckpointError(f"{folder} holds several checkpoints ({names}). Point at one, or pass --tag.")
    finished = [step for step in oldest_first(steps) if step.step_folder.parent in series and is_finished(step)]
    if not finished:
        raise BusyError(f"No step in {folder} has finished saving ({names}). Try later, or point at one.")
    notes.remark(f"Using {finished[-1].tag.relative_to(folder)}, the newest finished step in {folder}.")
    return finished[-1]


def _follow(pointer: Path) -> Path:
    name = _pointed_at(pointer)
    if is_plain_name(name) and is_tag_folder(pointer.parent / name):
        return pointer.parent / name
    present = some((tag.name for tag in tags_in(pointer.parent)), 6)
    advice = f"Pass --tag with one of: {present}." if present else "Restore that folder, or use another step."
    raise CheckpointError(f"{pointer} names the tag '{name[:200]}', but no such checkpoint is beside it. {advice}")


def _folder_of(path: Path) -> Path:
    source_file(path)  # says why, if it cannot be reached
    for folder in (path, path.parent):  # a rank's folder, or its file
        if megatron.RANK_FOLDER.fullmatch(folder.name) and is_dir(folder):
            return folder.parent
    if is_dir(path):
        return path
    if rank_file_kind(path.name) or path.name in _POINTERS or is_tag_folder(path.parent):
        return path.parent
    # A file of weights in a run folder is a step of its own: its neighbours cannot stand for it.
    if path.suffix not in (".pth", ".ckpt", ".pt", ".bin", ".safetensors") and tags_in(path.parent):
        return path.parent
    raise NoCheckpoint(f"{path} is a single file, not part of a DeepSpeed checkpoint. Point at the step's folder.")


def _nothing_in(folder: Path) -> CheckpointError:
    names = set(list_folder(folder)) | {name for name in (".metadata",) if exists(folder / name)}
    if names & {".metadata", "pytorch_model_fsdp_0", "pytorch_model_fsdp.bin"}:
        return CheckpointError(f"{folder} is an FSDP or torch.distributed checkpoint, which is not supported.")
    if explanation := explain_vllm(folder, names):
        return NoCheckpoint(explanation)
    if any(re.fullmatch(r"(adapter_|pytorch_)?model.*\.(safetensors|bin)", name) for name in names):
        return NoCheckpoint(f"{folder} holds Hugging Face weights and no DeepSpeed checkpoint. Load it as it is.")
    return NoCheckpoint(
        f"{folder} holds no DeepSpeed checkpoint. Point at a folder with *_model_states.pt files, "
        "at the one above it, or at the run."
    )


def is_run(folder: Path) -> bool:
    """Whether `folder` stands for several steps, or holds steps further down."""
    if not is_dir(folder) or is_tag_folder(folder):
        return False
    steps = steps_of_run(folder)
    return bool(steps) and (len(steps) > 1 or steps[0].tag.parent != _tag_parent(folder))


def locate(path: str | os.PathLike[str], tag: str | None, notes: Notes, whole_step: bool = False) -> Location:
    """With `whole_step`, the caller deals with all models of a step that holds several."""
    if tag is not None and not is_plain_name(tag):
        raise UsageError(f"The tag '{tag}' is not the name of a folder. Pass its path as the checkpoint instead.")
    folder = _folder_of(absolute(path))
    if is_tag_folder(folder) and tag in (None, folder.name):
        # Through a link, the trainer's other files lie around the real folder.
        linked = is_link(folder) and _pointer(folder.parent) is None
        return _located(folder.resolve() if linked else folder)
    if tag is not None:
        if is_tag_folder(_tag_parent(folder) / tag):
            return _located(_tag_parent(folder) / tag)
        if not (steps := steps_of_run(folder)):
            raise _nothing_in(folder)
        if not (tagged := [step for step in steps if step.tag.name == tag]):
            present = some(dict.fromkeys(step.tag.name for step in steps), 6)
            raise CheckpointError(f"{folder} has no tag '{tag}'. Pass one that it has: {present}.")
        return _choose(folder, tagged, notes)
    if pointer := _pointer(_tag_parent(folder)):
        location = _located(_follow(pointer))
    elif steps := [_located(found) for found in tags_in(folder)] or steps_of_run(folder):
        location = _choose(folder, steps, notes)
    else:
        raise _nothing_in(folder)
    if location.siblings and not whole_step:
        tags = ", ".join(sorted((location.tag.name, *location.siblings)))
        raise CheckpointError(f"{location.step_folder} holds several models ({tags}). Convert each with --tag.")
    return location


def locate_also(path: str | os.PathLike[str], main: Location) -> Path:
    """The folder under `path` that holds more ranks of `main`."""
    if not is_local(path):
        return Path(path)
    folder = _folder_of(absolute(path))
    if is_tag_folder(folder):
        return folder
    tagged = [step for step in steps_of_run(folder) if step.tag.name == main.tag.name]
    same_step = [step for step in tagged if step.step_folder.name == main.step_folder.name]
    if len(same_step or tagged) != 1:
        raise CheckpointError(f"{folder} does not hold one tag '{main.tag.name}'. Give --also the rank files' folder.")
    return (same_step or tagged)[0].tag
