"""Lists the steps of a run, and tells which are finished and which is newer."""

from __future__ import annotations

import math
import re
from collections.abc import Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from zero2hf.core import manifest
from zero2hf.core.location import DEFAULT_OUTPUT, Location
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import (
    children_of,
    exists,
    is_dir,
    is_file,
    is_plain_name,
    is_readable,
    lexists,
    modified_ns,
    read_line,
)
from zero2hf.formats import source_class, source_classes
from zero2hf.runs.trainers import HUGGING_FACE, M4, M4_STATE, PLAIN, is_accelerate, trainer_of

_RUN_DEPTH = 2  # ms-swift and accelerate keep their steps one folder further down
_STEP_IN_NAME = (r"step[=_-]?(\d+)", r"^(?:checkpoint|ckpt|iter|epoch)?[_-]?(\d+)(?:\.pth)?$")


def location_at(folder: Path) -> Location | None:
    """The save whose rank files lie in `folder`, if a format knows them."""
    if not (is_dir(folder) and is_readable(folder)):
        return None
    for name, source in source_classes():
        if source.detect(folder):
            return Location(folder, source.trainer_of(folder) or trainer_of(folder), name)
    return None


def tag_parent(folder: Path) -> Path:
    return folder / M4_STATE if is_dir(folder / M4_STATE) else folder


def tags_in(folder: Path) -> list[Location]:
    """The saves directly in `folder`. accelerate's are several models of one step."""
    found = list(filter(None, map(location_at, children_of(tag_parent(folder)))))
    models = [each.tag.name for each in found if is_accelerate(each.tag)]
    return [
        replace(each, siblings=tuple(name for name in models if name != each.tag.name))
        if is_accelerate(each.tag)
        else each
        for each in found
    ]


def pointer_in(folder: Path) -> tuple[Path, str] | None:
    """A file such as `latest`, and the name of the tag that it selects."""
    for _, source in reversed(list(source_classes())):
        for path in (folder / name for name in source.pointers):
            if lexists(path) and not is_dir(path):
                return path, source.pointed_at(path)
    return None


def _number_in(name: str) -> int | None:
    return next((int(match[1]) for pattern in _STEP_IN_NAME if (match := re.search(pattern, name))), None)


def step_number(location: Location) -> int | None:
    number = _number_in(location.step_folder.name)
    return _number_in(location.tag.name) if number is None else number


def numbers_in_name(location: Location) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", location.step_folder.name)))


def _stored_step(location: Location) -> float:
    """A save that cannot be read is most likely still being written, and so the newest."""
    step = step_number(location) if location.format is None else None
    with suppress(CheckpointError):
        step = source_class(location.format).stored_step(location.tag) if location.format else step
    return math.inf if step is None else step


def _names_give_order(steps: Sequence[Location]) -> bool:
    """They do if they differ in one number only. Names come first because a stored count restarts on some resumes."""
    if any(step.trainer.ordered_by_name for step in steps):
        return True
    if len({re.sub(r"\d+", "#", step.step_folder.name) for step in steps}) != 1:
        return False
    by_position = zip(*map(numbers_in_name, steps), strict=True)
    return sum(len(set(numbers)) > 1 for numbers in by_position) <= 1


def _with_final_model(series: list[Location], final: Location) -> list[Location]:
    """It is the newest, even as an earlier best step's weights, unless training went on after it was saved."""

    def saved_at(step: Location) -> int:
        return max(map(modified_ns, children_of(step.tag)), default=0) if step.format else modified_ns(step.step_folder)

    def is_later(step: Location) -> bool:
        return (step_number(step) or 0) > (step_number(final) or 0) and saved_at(step) > saved_at(final)

    place = next((index for index, step in enumerate(series) if is_later(step)), len(series))
    return [*series[:place], final, *series[place:]]


def series_of(steps: Sequence[Location]) -> list[list[Location]]:
    """The steps by the run that saved them, each run's oldest first. An actor's are not its critic's."""
    by_folder: dict[Path, list[Location]] = {}
    for step in sorted(steps, key=lambda step: (numbers_in_name(step), step.tag)):
        if not step.trainer.is_final:
            by_folder.setdefault(step.step_folder.parent, []).append(step)
    for series in by_folder.values():
        if not _names_give_order(series):
            series.sort(key=_stored_step)
    for final in sorted((step for step in steps if step.trainer.is_final), key=lambda step: modified_ns(step.tag)):
        run = next(filter(by_folder.__contains__, final.tag.parents[:2]), final.tag.parent)
        by_folder[run] = _with_final_model(by_folder.get(run, []), final)
    return [by_folder[folder] for folder in sorted(by_folder)]


def is_finished(location: Location) -> bool:
    """By the trainer's own signs. Whether the files are whole is the reader's business."""
    if location.trainer.finished:
        return exists(location.step_folder / location.trainer.finished)
    folder = location.tag.parent
    try:
        pointer, mmengines = pointer_in(folder), folder / "last_checkpoint"
        name = pointer[1] if pointer else read_line(mmengines) if exists(mmengines) else None
    except CheckpointError:  # the pointer is damaged, so the verdict is left to the reader
        return True
    if name is None:
        return not location.trainer.always_points
    last = replace(location, tag=folder / (Path(name).name or "_"))
    if _names_give_order([location, last]):
        return numbers_in_name(location) <= numbers_in_name(last)
    return _stored_step(location) <= _stored_step(last)


def _without_ranks(folder: Path) -> Location | None:
    """The step that `folder` is or points at, if it shows signs of one but no rank file can be reached."""
    if not (is_dir(folder) and is_readable(folder)):
        is_step = (is_dir(folder) or not exists(folder)) and _number_in(folder.name) is not None
        return Location(folder, PLAIN, None) if is_step else None
    with suppress(CheckpointError):
        if (pointer := pointer_in(tag_parent(folder))) and is_plain_name(pointer[1]):
            tag = tag_parent(folder) / pointer[1]
            is_there = location_at(tag) or (is_readable(tag) and tags_in(tag))
            return None if is_there else Location(tag, trainer_of(tag), None)
    if tags_in(folder) or exists(folder / manifest.NAME):
        return None
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        return Location(folder / "global_step", HUGGING_FACE, None)
    return Location(folder / M4_STATE / "pytorch_model", M4, None) if exists(folder / "finished-saving") else None


def _saves_under(folder: Path, depth: int) -> list[Location]:
    found = tags_in(folder)
    taken = {tag_parent(folder), *(each.tag for each in found)}
    for child in children_of(folder) if depth else ():
        if child not in taken and child.name != DEFAULT_OUTPUT and not is_file(child):
            found += _saves_under(child, depth - 1) if is_dir(child) and is_readable(child) else []
            found += filter(None, [_without_ranks(child)])
    return found


def steps_of_run(folder: Path, depth: int = _RUN_DEPTH) -> list[Location]:
    """Every save under `folder`, series by series and oldest first.

    A step that has lost its ranks is listed only where it is newer than all that have theirs: old ones are often
    purged on purpose.
    """
    found = _saves_under(folder, depth)
    if found and (lost := _without_ranks(folder)):
        found.append(lost)
    steps = []
    for series in series_of(list({step.tag: step for step in found}.values())):
        whole = (index for index in reversed(range(len(series))) if series[index].format and is_finished(series[index]))
        newest = next(whole, -1)
        steps += [step for index, step in enumerate(series) if step.format or index > newest]
    return steps


def is_run(folder: Path) -> bool:
    """Whether `folder` stands for several steps, or holds steps further down."""
    if not is_dir(folder) or location_at(folder):
        return False
    steps = steps_of_run(folder)
    if not any(step.format for step in steps):
        return False
    return len(steps) > 1 or steps[0].tag.parent != tag_parent(folder)
