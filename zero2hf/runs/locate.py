"""From whatever path the user has at hand to one save."""

from __future__ import annotations

from pathlib import Path, PurePath

from zero2hf.containers import hf_weights
from zero2hf.core import manifest
from zero2hf.core.location import DEFAULT_OUTPUT, NO_TRAINER, Location
from zero2hf.errors import BusyError, CheckpointError, UsageError
from zero2hf.filesystems.base import is_local
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import (
    PathLike,
    absolute,
    children_of,
    exists,
    is_dir,
    is_link,
    is_plain_name,
    matching,
    read_json,
    real_path,
    source_file,
)
from zero2hf.formats import source_classes, target_classes
from zero2hf.libraries.side_files import HUB_PATTERNS, NOTICES
from zero2hf.models import hub
from zero2hf.notes import Notes
from zero2hf.runs.steps import (
    gathered_at,
    has_ranks,
    is_finished,
    is_forbidden,
    location_at,
    numbers_in_name,
    pointer_in,
    save_in_file,
    saved_at,
    series_folder,
    series_of,
    steps_of_run,
    tag_parent,
    tags_in,
    weights_in,
)
from zero2hf.runs.trainers import ends_with_best_step, holds_final_model
from zero2hf.text import some

_WEIGHTS_SUFFIXES = (".pth", ".ckpt", ".pt", ".bin", ".safetensors")


class NoCheckpoint(CheckpointError):
    """The path holds no training checkpoint at all, as opposed to a broken one."""


def explain_weights(folder: Path) -> str | None:
    """What to say of a folder with Hugging Face weights where rank files were expected."""
    files = weights_in(folder)
    if hollow := next(filter(hf_weights.has_placeholders, files), None):
        return (
            f"{hollow} is hollow: these Hugging Face weights are ZeRO-3's empty placeholders, and there are no rank "
            "files beside them. Point at a step that has its global_step folder."
        )
    if files:
        return f"{folder} holds Hugging Face weights and no training checkpoint. Load it as it is."
    if folder.name == DEFAULT_OUTPUT and (records := matching(folder, [f"*/{manifest.NAME}"])):
        exports = [Path(name).parent for name in records]
        return f"{folder} holds exports ({some(exports)}), and is no run. Name those that you mean."
    return None


def nothing_in(folder: Path) -> CheckpointError:
    explanations = (target.explain(folder) for target in target_classes())
    return NoCheckpoint(
        next(filter(None, explanations), None)
        or explain_weights(folder)
        or f"{folder} holds no DeepSpeed checkpoint, nor one of another known format. Point at a folder with "
        "rank files, at the one above it, or at the run."
    )


def lost_ranks(location: Location) -> CheckpointError:
    """Why a step without a format cannot be read."""
    step = location.step_folder
    inside = [] if is_forbidden(step) else children_of(step)
    if forbidden := next(filter(is_forbidden, (step, *inside, location.tag)), None):
        return CheckpointError(f"{forbidden} cannot be read. Check its permissions, or point at an older step.")
    return CheckpointError(
        explain_weights(step)
        or f"{step} has lost its rank files: they were deleted, or lie on a disk that this node lacks. "
        "Restore them, or point at an older step."
    )


def _best_step(newest: Location, steps: list[Location]) -> Location | None:
    """The earlier step that is the run's final model, if the Trainer loaded it at the end and saved it gathered."""
    run, state = newest.step_folder.parent, newest.step_folder / "trainer_state.json"
    gathered = 0 if newest.trainer.is_final else gathered_at(run)
    if not (gathered and exists(state) and ends_with_best_step(run)):
        return None
    document = read_json(state)
    best = PurePath(str(document.get("best_model_checkpoint") or newest.step_folder)).name
    has_ended = gathered >= saved_at(newest) or document.get("global_step") == document.get("max_steps")
    if best == newest.step_folder.name or not has_ended:
        return None
    if found := next((step for step in steps if step.format and step.step_folder == run / best), None):
        return found
    raise NoCheckpoint(
        f"{run} has lost {best}, with which training ended. Load the model in {run}, or point at a step."
    )


def _choose(folder: Path, steps: list[Location], notes: Notes) -> Location:
    """The newest finished one of the steps in `folder`."""
    if not any(map(has_ranks, steps)) and explain_weights(folder):
        raise nothing_in(folder)
    if len(steps) == 1 and steps[0].tag.parent == tag_parent(folder) and has_ranks(steps[0]):
        return steps[0]
    runs = series_of(steps)
    numbered = [series for series in runs if any(map(numbers_in_name, series))]
    names = some((step.tag.relative_to(folder) for step in steps), 6)
    if len(numbered) > 1 or (not numbered and len(steps) > 1):
        raise CheckpointError(f"{folder} holds several checkpoints ({names}). Point at one, or pass --tag.")
    newest = next(filter(is_finished, reversed((numbered or runs)[0])), None)
    if newest is None:
        raise BusyError(f"No step in {folder} has finished saving ({names}). Try later, or point at one.")
    if newest.format is None:
        raise lost_ranks(newest)
    if best := _best_step(newest, steps):
        notes.remark(f"Using {best.tag.relative_to(folder)}, the best step, with which training in {folder} ended.")
        return best
    notes.remark(f"Using {newest.tag.relative_to(folder)}, the newest finished step in {folder}.")
    return newest


def _follow(pointer: Path, name: str) -> Location:
    """The save that a file such as `latest` names."""
    tags = tags_in(pointer.parent)
    if found := next((each for each in tags if each.tag.name == name), None):
        return found
    in_step = tags_in(pointer.parent / name) if is_plain_name(name) else []
    if in_step and in_step[0].trainer.always_points and in_step[0].trainer.levels_up:  # verl's names the step
        return in_step[0]
    if not tags and (explanation := explain_weights(pointer.parent)) and "hollow" in explanation:
        raise CheckpointError(explanation)
    present = some((each.tag.name for each in tags), 6)
    advice = f"Pass --tag with one of: {present}." if present else "Restore that folder, or use another step."
    raise CheckpointError(f"{pointer} names the tag '{name[:200]}', but no such checkpoint is beside it. {advice}")


def _folder_of(path: Path) -> Path:
    """The folder that a file, or a rank's folder, stands for."""
    source_file(path)  # says why, if it cannot be reached
    sources = [source for _, source in source_classes()]
    while any(source.is_part(path) for source in sources):
        path = path.parent
    if is_dir(path):
        return path
    is_beside_ranks = not hf_weights.is_weights_name(path.name) and path.suffix != ".ckpt" and location_at(path.parent)
    if is_beside_ranks or any(path.name in source.pointers for source in sources):
        return path.parent
    if save_in_file(path):
        return path
    # A file of weights in a run folder is a step of its own: its neighbours cannot stand for it.
    if path.suffix not in _WEIGHTS_SUFFIXES and tags_in(path.parent):
        return path.parent
    raise NoCheckpoint(f"{path} is a single file, not part of a checkpoint. Point at the step's folder.")


def _with_siblings(location: Location) -> Location:
    if not location.trainer.has_siblings:
        return location
    return next((each for each in tags_in(location.tag.parent) if each.tag == location.tag), location)


def _tagged(folder: Path, tag: str, notes: Notes) -> Location:
    if found := location_at(tag_parent(folder) / tag):
        return _with_siblings(found)
    if not (steps := [step for step in steps_of_run(folder) if step.format]):
        raise nothing_in(folder)
    if not (tagged := [step for step in steps if step.tag.name == tag]):
        present = some(dict.fromkeys(step.tag.name for step in steps), 6)
        raise CheckpointError(f"{folder} has no tag '{tag}'. Pass one that it has: {present}.")
    return _choose(folder, tagged, notes)


def _newest_in(folder: Path, notes: Notes) -> Location:
    # Beside a Trainer's steps, `latest` tells only of the final model, and training may have been resumed since.
    if matching(folder, ["checkpoint-*/latest"]) or holds_final_model(folder):
        own = [step for step in steps_of_run(folder, depth=1) if series_folder(step) == folder]
        if any(step.format and step.tag.parent != folder for step in own):
            return _choose(folder, own, notes)
    if pointer := pointer_in(tag_parent(folder)):
        return _follow(*pointer)
    if steps := steps_of_run(folder, depth=1 if tags_in(folder) else 2):
        direct = [step for step in steps if step.tag.parent == tag_parent(folder)]
        return _choose(folder, direct if any(step.format for step in direct) else steps, notes)
    raise nothing_in(folder)


def locate(path: PathLike, tag: str | None, notes: Notes, whole_step: bool = False) -> Location:
    """The save that `path` stands for. With `whole_step`, the caller deals with all models of a step."""
    if tag is not None and not is_plain_name(tag):
        raise UsageError(f"The tag '{tag}' is not the name of a folder. Pass its path as the checkpoint instead.")
    folder = _folder_of(absolute(path))
    if whole := save_in_file(folder):
        return whole
    # Through a link, the trainer's other files lie around the real folder.
    is_linked = is_link(folder) and pointer_in(folder.parent) is None
    if tag in (None, folder.name) and (found := location_at(real_path(folder) if is_linked else folder)):
        return _with_siblings(found)
    if tag is not None:
        return _tagged(folder, tag, notes)
    location = _newest_in(folder, notes)
    if location.siblings and not whole_step:
        tags = ", ".join(sorted((location.tag.name, *location.siblings)))
        raise CheckpointError(f"{location.step_folder} holds several models ({tags}). Convert each with --tag.")
    return location


def export_at(path: Path) -> Location | None:
    found = (name for name, source in source_classes(from_training=False) if source.detect(path))
    return next((Location(path, NO_TRAINER, name) for name in found), None)


def locate_any(path: PathLike, tag: str | None, notes: Notes) -> Location:
    """A training checkpoint if there is one, else an export."""
    try:
        return locate(path, tag, notes)
    except NoCheckpoint:
        if export := export_at(absolute(path)):
            return export
        raise


def locate_source(path: PathLike, tag: str | None, notes: Notes) -> Location:
    """What `locate_any` finds, here or else on the Hub."""
    fetched = hub.fetch_source(path, (*HUB_PATTERNS, *NOTICES)) if isinstance(path, str) else None
    return locate_any(fetched or path, tag, notes)


def locate_also(path: str, main: Location) -> Path:
    """The folder under `path` that holds more ranks of `main`."""
    if not (is_local(path) or in_bucket(path)):
        return Path(path)
    folder = _folder_of(absolute(path))
    if location_at(folder):
        return folder
    tagged = [step for step in steps_of_run(folder) if step.format and step.tag.name == main.tag.name]
    same_step = [step for step in tagged if step.step_folder.name == main.step_folder.name]
    if len(same_step or tagged) != 1:
        raise CheckpointError(f"{folder} does not hold one tag '{main.tag.name}'. Give --also the rank files' folder.")
    return (same_step or tagged)[0].tag
