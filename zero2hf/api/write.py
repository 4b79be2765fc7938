"""`zero2hf.convert`, `zero2hf.reshard` and `zero2hf.strip`: the commands that write."""

from __future__ import annotations

from collections.abc import Sequence
from dataclasses import replace
from functools import partial
from pathlib import Path
from typing import Any

from zero2hf.core.location import NO_TRAINER, Location
from zero2hf.core.results import Conversion, Resharding, Stripping
from zero2hf.errors import CheckpointError, OutputError, UsageError
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.formats import LAYOUT_TARGETS
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions, Options, OutputOptions
from zero2hf.pipeline.retention import Retention
from zero2hf.pipeline.run import Find, run
from zero2hf.push.upload import Pusher, keep_card
from zero2hf.runs.history import diverged_error, locate_chosen, logged_of, require_logs
from zero2hf.runs.locate import explain_weights, locate, locate_source
from zero2hf.text import fill


def _require_something_to_do(given: PathLike, export: Location, settings: Options) -> None:
    """For a Hugging Face folder and no output. It is an error, since whoever sees success may delete the source."""
    if settings.model == ModelOptions() and settings.output == OutputOptions() and not settings.hub.push_to_hub:
        raise CheckpointError(
            explain_weights(export.tag)
            or f"{given} holds Hugging Face weights and no training checkpoint. Load it as it is."
        )
    if export.tag != absolute(given):
        raise UsageError(f"{given} is on the Hub, so its output has no default place. Give an OUTPUT_DIR.")


def export(find: Find, output: Path | None, settings: Options, steps: Sequence[Location]) -> Conversion:
    """Convert what `find` gives, which it is to list in `steps`, and then write its card and push it."""
    hub, pusher, notes = settings.hub, Pusher(settings), Notes(settings.general.quiet)
    branch, is_leader = None, False
    if hub.push_to_hub and not settings.general.distributed:
        _ = pusher.account  # before a base is downloaded

    def before_writing(location: Location) -> None:
        """Only the leading process gets here, and only with a plan: bad input leaves no empty repository."""
        nonlocal branch, is_leader
        is_leader, step, name = True, logged_of(location).step, location.step_folder.name
        if hub.push_to_hub:
            fields = {"step": name if step is None else step, "name": name}
            branch = pusher.open(fill(hub.push_to_hub, fields), fill(hub.revision, fields), notes)

    result: Conversion = run(find, "convert", output, settings, before_writing)
    if is_leader:
        keep_card(result, steps, settings, notes)
    push = pusher.push(result, steps, branch, notes) if branch else None
    return replace(
        result, push=push, notes=(*result.notes, *notes.remarks), warnings=(*result.warnings, *notes.warnings)
    )


def convert(checkpoint_dir: PathLike, output_dir: PathLike | None = None, **options: Any) -> Conversion:
    """Write a checkpoint, or a Hugging Face folder or Hub id, as a Hugging Face model, a PEFT adapter, or both.

    `options` are the long options of `zero2hf convert` with underscores, and `progress=True` for a bar.
    Raises a subclass of `zero2hf.Error`, and then leaves no part of a model behind.
    """
    settings = Options.parse("convert", options)
    output = None if output_dir is None else absolute(output_dir)

    steps: list[Location] = []

    def find(notes: Notes) -> Location:
        location = locate_chosen(checkpoint_dir, settings, notes, locate_source)
        if output is None and location.trainer is NO_TRAINER:
            _require_something_to_do(checkpoint_dir, location, settings)
        logged, must_be_sound = logged_of(location), settings.hub.push_to_hub and not settings.model.allow_nonfinite
        require_logs([logged] if must_be_sound else [])
        if how := logged.diverged:
            if must_be_sound:
                raise diverged_error(location, how, "pushed")
            notes.warn(f"{location.step_folder} has diverged: {how}.")
        steps[:] = [location]
        return location

    return export(find, output, settings, steps)


def reshard(source: PathLike, output_dir: PathLike, **options: Any) -> Resharding:
    """Write a Hugging Face model, or anything that `convert` reads, for Megatron, ModelScope or vLLM at any layout.

    With `world_size` or `stage`, write a ZeRO checkpoint from which training resumes at those.
    `options` are the long options of `zero2hf reshard` with underscores, such as `format`, `tp` and `pp`, and
    `progress=True` for a bar.
    """
    settings = Options.parse("reshard", options)
    if settings.layout.format not in (None, *LAYOUT_TARGETS):
        raise UsageError(f"--format cannot be '{settings.layout.format}'. Use one of: {', '.join(LAYOUT_TARGETS)}.")
    finder, kind = locate_source, None
    if settings.layout.resumes_zero:
        if settings.layout.format not in (None, "zero"):
            raise UsageError("--world-size, --stage and --deepspeed-config are for --format zero. Leave them out.")
        finder, kind = partial(locate, whole_step=True), "zero"
    find = partial(locate_chosen, source, settings, locate=finder)
    result: Resharding = run(find, kind, absolute(output_dir), settings)
    return result


def strip(
    checkpoint_dir: PathLike, output_dir: PathLike | None = None, *, in_place: bool = False, **options: Any
) -> Stripping:
    """Write a checkpoint without its optimizer moments to `output_dir`, or drop them `in_place`.

    Takes `tag`, `also`, `num_proc`, `dry_run`, `force`, `quiet` and `progress`.
    """
    settings = Options.parse("strip", options)
    if in_place == (output_dir is not None):
        raise UsageError("Give strip either an OUTPUT_DIR or --in-place.")

    def require_unneeded(location: Location) -> None:
        if reason := Retention(settings.general).why_needed(location):
            raise OutputError(
                f"Training may resume from {location.step_folder}, since {reason}, and needs the moments for that. "
                "Strip it into another folder, or pass --force."
            )

    find = partial(locate, checkpoint_dir, settings.source.tag, whole_step=True)
    output = None if output_dir is None else absolute(output_dir)
    guard = require_unneeded if in_place and not settings.general.force else None
    result: Stripping = run(find, "strip", output, settings, guard)
    return result
