"""Lists the steps of a run, and tells which are finished and which is newer."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import replace
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.core import manifest
from zero2hf.core.location import DEFAULT_OUTPUT, HUGGING_FACE, Location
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
    stat_of,
)
from zero2hf.formats import source_class, source_classes
from zero2hf.runs.trainers import M4, M4_STATE, PLAIN, holds_final_model, lies_in_a_run, trainer_of

_RUN_DEPTH = 2  # ms-swift and accelerate keep their steps one folder further down
_STEP_IN_NAME = re.compile(r"step[=_-]?(\d+)|^(?:checkpoint|ckpt|iter|epoch)?[_-]?(\d+)(?:\.pth)?$")
_MMENGINE_POINTER = "last_checkpoint"
_STEP_FILE = ".ckpt"  # any other file is a save only where the user points at it
_UNNUMBERED_STEP = re.compile(r"\.ckpt$|final")


def save_in_file(path: Path) -> Location | None:
    """The save that is one file, if a format takes `path` for one."""
    found = ((name, source) for name, source in source_classes() if source.detect_file(path))
    return next((Location(path, source.trainer_of(path) or PLAIN, name) for name, source in found), None)


def model_step_at(folder: Path) -> Location | None:
    """The step that holds only a model, as the Trainer's does without sharding or with `save_only_model`."""
    if not is_dir(folder) or not is_readable(folder) or pointer_in(folder) or location_at(folder) or tags_in(folder):
        return None
    found = ((name, source.trainer_of(folder)) for name, source in source_classes(from_training=False))
    return next((Location(folder, trainer, name) for name, trainer in found if trainer), None)


def has_ranks(step: Location) -> bool:
    return step.format is not None and source_class(step.format).from_training


def location_at(folder: Path) -> Location | None:
    """The save whose rank files lie in `folder`, if a format knows them."""
    if not (is_dir(folder) and is_readable(folder)):
        is_step = folder.suffix == _STEP_FILE and not weights_in(folder.parent)  # beside a model, it is a copy of that
        return save_in_file(folder) if is_step else None
    for name, source in source_classes():
        if source.detect(folder):
            return Location(folder, source.trainer_of(folder) or trainer_of(folder), name)
    return None


def tag_parent(folder: Path) -> Path:
    return folder / M4_STATE if is_dir(folder / M4_STATE) else folder


def tags_in(folder: Path) -> list[Location]:
    """The saves directly in `folder`. Those of accelerate and verl are several models of one step."""
    found = list(filter(None, map(location_at, children_of(tag_parent(folder)))))
    models = [each.tag.name for each in found if each.trainer.has_siblings]

    def with_siblings(save: Location) -> Location:
        others = tuple(name for name in models if name != save.tag.name)
        return replace(save, siblings=others) if save.trainer.has_siblings else save

    return list(map(with_siblings, found))


def pointer_in(folder: Path) -> tuple[Path, str] | None:
    """A file such as `latest`, and the name of the tag that it selects."""
    for _, source in reversed(list(source_classes())):
        for path in map(folder.joinpath, source.pointers):
            if lexists(path) and not is_dir(path) and (name := source.pointed_at(path)) is not None:
                return path, name
    return None


def _pointer_at(tag: Path) -> Path | None:
    """The file beside `tag` that selects it, if one does."""
    with suppress(CheckpointError):
        if (pointer := pointer_in(tag.parent)) and pointer[1] == tag.name:
            return pointer[0]
    return None


def saved_at(step: Location) -> int:
    """When a save ended, in nanoseconds, by what is left of its files and its marker."""
    finished = step.trainer.finished
    marker = step.step_folder / finished if finished else _pointer_at(step.tag)
    paths = children_of(step.tag) if step.format else []
    if marker or not paths:
        paths.append(marker or step.step_folder)
    statuses = (stat_of(path) or stat_of(path, follow_links=False) for path in paths)
    return max((status.st_mtime_ns for status in statuses if status), default=0)


def _number_in(name: str) -> int | None:
    match = _STEP_IN_NAME.search(name)
    return int(match[1] or match[2]) if match else None


def step_number(location: Location) -> int | None:
    number = _number_in(location.step_folder.name)
    return _number_in(location.tag.name) if number is None else number


def numbers_in_name(location: Location) -> tuple[int, ...]:
    return tuple(map(int, re.findall(r"\d+", location.step_folder.name)))


def _stored_step(location: Location) -> float:
    """The count of steps in a save. One that cannot be read is most likely still being written, and so the newest."""
    step = None
    with suppress(CheckpointError):
        step = source_class(location.format).stored_step(location.tag) if location.format else step_number(location)
    return math.inf if step is None else step


def _names_give_order(steps: Sequence[Location]) -> bool:
    """They do if they differ in one number only. Names come first because a stored count restarts on some resumes."""
    if any(step.trainer.ordered_by_name for step in steps):
        return True
    if len({re.sub(r"\d+", "#", step.step_folder.name) for step in steps}) != 1:
        return False
    by_position = zip(*map(numbers_in_name, steps), strict=True)
    return sum(len(set(numbers)) > 1 for numbers in by_position) <= 1


def _sort_by_content(series: list[Location]) -> None:
    """Of a step with neither ranks nor a number, only the time of its marker can tell."""

    def position(step: Location) -> float:
        if step.format or step_number(step) is not None or not step.trainer.finished:
            return _stored_step(step)
        return math.inf if saved_at(step) >= max(map(saved_at, series)) else -1

    series[:] = sorted(series, key=position)


def _insert_final_model(series: list[Location], final: Location) -> None:
    """It is the newest, even as an earlier best step's weights, unless training went on or began anew since."""
    ended_again = gathered_at(final.tag.parent)

    def is_later(step: Location) -> bool:
        is_further = (step_number(step) or 0) > (step_number(final) or 0)
        return saved_at(step) > saved_at(final) and (is_further or saved_at(step) <= ended_again)

    series.insert(next((index for index, step in enumerate(series) if is_later(step)), len(series)), final)


def series_folder(step: Location) -> Path:
    """The folder of the series that a step belongs to. A final model may lie one folder below its run."""
    folder = step.step_folder.parent
    return folder.parent if step.trainer.is_final and lies_in_a_run(folder) else folder


def series_of(steps: Sequence[Location]) -> list[list[Location]]:
    """The steps by the run that saved them, each run's oldest first. An actor's are not its critic's."""
    by_name = sorted(steps, key=lambda step: (numbers_in_name(step), step.tag))
    by_folder: dict[Path, list[Location]] = defaultdict(list)
    for step in by_name:
        if not step.trainer.is_final:
            by_folder[series_folder(step)].append(step)
    for series in by_folder.values():
        if not _names_give_order(series):
            _sort_by_content(series)
    for final in sorted((step for step in by_name if step.trainer.is_final), key=saved_at):
        _insert_final_model(by_folder[series_folder(final)], final)
    return [by_folder[folder] for folder in sorted(by_folder)]


def _last_saved(folder: Path) -> str | None:
    """The name of the tag that the trainer last finished in `folder`."""
    if pointer := pointer_in(folder):
        return pointer[1]
    return read_line(folder / _MMENGINE_POINTER) if exists(folder / _MMENGINE_POINTER) else None


def is_finished(location: Location) -> bool:
    """Whether the trainer has marked a save as done. Whether the files are whole is the reader's business."""
    if location.trainer.finished:
        return exists(location.step_folder / location.trainer.finished)
    folder = location.step_folder.parent
    try:
        name = _last_saved(folder)
    except CheckpointError:  # the pointer is damaged, so the verdict is left to the reader
        return True
    if name is None:
        return not location.trainer.always_points
    last = replace(location, tag=folder / (Path(name).name or "_") / location.tag.relative_to(location.step_folder))
    if location.trainer.is_final:  # its number may be that of an earlier best step
        return saved_at(location) <= saved_at(last if is_dir(last.tag) else replace(last, format=None))
    if _names_give_order([location, last]):
        return numbers_in_name(location) <= numbers_in_name(last)
    return location.format is None or _stored_step(location) <= _stored_step(last)


def is_forbidden(path: Path) -> bool:
    return is_dir(path) and not is_readable(path)


def entries_in(tag: Path, depth: int = 4) -> Iterator[Path]:
    """All in a save but its readable folders, so dangling links too."""
    for path in [tag] if is_file(tag) else children_of(tag):
        if depth and is_dir(path) and is_readable(path):
            yield from entries_in(path, depth - 1)
        else:
            yield path


def _readable_tags(folder: Path) -> list[Location]:
    """The saves in `folder`. A purge may leave the ranks' folders, which alone make no save."""
    tags = [] if is_forbidden(tag_parent(folder)) else tags_in(folder)
    return [save if any(entries_in(save.tag)) else replace(save, format=None) for save in tags]


def _lost_tag(folder: Path) -> Location | None:
    """The tag that a pointer in `folder` names, if there is no save at it."""
    with suppress(CheckpointError):
        if (pointer := pointer_in(tag_parent(folder))) and is_plain_name(pointer[1]):
            tag = tag_parent(folder) / pointer[1]
            if not location_at(tag) and not (is_readable(tag) and tags_in(tag)):
                return Location(tag, trainer_of(tag), None)
    return None


def _without_ranks(folder: Path) -> Location | None:
    """The step that `folder` is or points at, if it shows signs of one but no rank file can be reached.

    It has a format only if it holds a model instead.
    """
    is_named_as_step = _number_in(folder.name) is not None or _UNNUMBERED_STEP.search(folder.name)
    out_of_reach = Location(folder, PLAIN, None) if is_named_as_step else None
    if is_forbidden(folder) or not exists(folder):
        return out_of_reach
    if lost := _lost_tag(folder):
        return lost
    if _readable_tags(folder) or exists(folder / manifest.NAME):
        return None
    if re.fullmatch(r"checkpoint-\d+", folder.name):
        return model_step_at(folder) or Location(folder / "global_step", HUGGING_FACE, None)
    if exists(folder / "finished-saving"):
        return Location(folder / M4_STATE / "pytorch_model", M4, None)
    return out_of_reach if any(map(is_forbidden, children_of(folder))) else None


def _is_superseded(save: Location, beside: Sequence[Location]) -> bool:
    """Whether a step that was saved twice, under two tags, has `latest` at the other one."""
    if not save.trainer.levels_up or save.trainer.has_siblings:
        return False
    return any(_pointer_at(other.tag) for other in beside if other != save)


def _saves_under(folder: Path, depth: int) -> list[Location]:
    tags = _readable_tags(folder)
    found = [save for save in tags if not _is_superseded(save, tags)]
    taken = {tag_parent(folder), *(save.tag for save in tags)}
    for child in children_of(folder) if depth else ():
        if child in taken or child.name == DEFAULT_OUTPUT or is_file(child):
            continue
        if is_dir(child) and is_readable(child):
            found += _saves_under(child, depth - 1)
        if lost := _without_ranks(child):
            found.append(lost)
    return found


def weights_in(folder: Path) -> list[Path]:
    """The files of Hugging Face weights in `folder`."""
    paths = children_of(folder) if is_readable(folder) else []
    return [path for path in paths if hf_weights.is_weights_name(path.name)]


def gathered_at(folder: Path) -> int:
    """When `Trainer.save_model` left real weights in `folder`, in nanoseconds; 0 if it left none."""
    files = weights_in(folder) if holds_final_model(folder) and not exists(folder / manifest.NAME) else []
    return 0 if any(map(hf_weights.has_placeholders, files)) else max(map(modified_ns, files), default=0)


def _without_purged(series: list[Location], with_ranks: Sequence[Location]) -> list[Location]:
    """A series less its old steps without ranks, which are often purged on purpose. `with_ranks` is of all series."""

    def is_missed(step: Location) -> bool:
        weights = weights_in(step.step_folder)
        is_copied_model = bool(weights) and not any(map(hf_weights.has_placeholders, weights))
        return is_finished(step) and not is_copied_model and saved_at(step) > max(map(saved_at, with_ranks))

    if with_ranks and not any(map(has_ranks, series)):
        return list(filter(is_missed, series[-1:]))
    whole = (index for index, step in reversed(list(enumerate(series))) if step.format and is_finished(step))
    newest = next(whole, -1)
    return [step for index, step in enumerate(series) if step.format or index > newest or is_forbidden(step.tag)]


def steps_of_run(folder: Path, depth: int = _RUN_DEPTH) -> list[Location]:
    """Every save under `folder`, series by series and oldest first. One whose ranks are out of reach has no format."""
    found = _saves_under(folder, depth)
    if found and (lost := _lost_tag(folder)):
        found.append(lost)
    distinct = list({step.tag: step for step in found}.values())
    with_ranks = list(filter(has_ranks, distinct))
    return [step for series in series_of(distinct) for step in _without_purged(series, with_ranks)]


def is_run(folder: Path) -> bool:
    """Whether `folder` stands for several steps, or holds steps further down."""
    if not is_dir(folder) or location_at(folder):
        return False
    steps = steps_of_run(folder)
    if not any(step.format for step in steps) or (weights_in(folder) and not any(map(has_ranks, steps))):
        return False
    return len(steps) > 1 or steps[0].tag.parent != tag_parent(folder) or not has_ranks(steps[0])
