"""The one way from a checkpoint to an output, which `convert`, `reshard` and `strip` all take."""

from __future__ import annotations

import time
from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.core.location import Location
from zero2hf.engine.writer import WriteFiles, write_files
from zero2hf.errors import OutputError, UsageError
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import exists, matching
from zero2hf.formats import target_class, target_classes
from zero2hf.formats.base import Source, Target
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline import head_start
from zero2hf.pipeline.load import model_of, open_source
from zero2hf.pipeline.publish import Publisher
from zero2hf.transforms import cast_model

Find = Callable[[Notes], Location | Source[Any]]  # a source that no format reads is given opened
Guard = Callable[[Location], None]


def _opened(find: Find, options: Options, notes: Notes) -> Source[Any]:
    found = find(notes)
    return found if isinstance(found, Source) else open_source(found, options, notes)


def _require_no_other_kind(target: Target[Any]) -> None:
    if target.is_exclusive and exists(target.folder):
        signs = [sign for other in target_classes() if other.signs != target.signs for sign in other.signs]
        if found := matching(target.folder, signs):
            raise OutputError(f"{target.folder} holds {found[0]}, which this output would hide. Choose another folder.")


def require_strippable(path: Path) -> None:
    """In place, files are replaced one by one after being read back, which takes renames."""
    if in_bucket(path):
        raise UsageError(f"{path} is in a bucket, where it cannot be stripped in place. Strip it to an OUTPUT_DIR.")


def _run(
    find: Find, kind: str | None, output: Path | None, options: Options, write: WriteFiles, guard: Guard | None
) -> Any:
    started, general = time.monotonic(), options.general
    notes = Notes(general.quiet)
    source = _opened(find, options, notes)
    location = source.location
    if kind is None:
        kind = options.layout.format or source.default_layout_format
        options = replace(options, layout=replace(options.layout, format=kind))
    if kind == "strip" and output is None:
        require_strippable(location.tag)
    target = target_class(kind, location)(source, output, options.layout, options.output)
    source.model_options = replace(source.model_options, needs_model=target.needs_model, is_converted=kind == "convert")
    _require_no_other_kind(target)

    with Publisher(source, general, write) as publisher:
        plan = target.rewrite()
        if not general.dry_run and target.compares_copies:
            source.compare_copies()
        if plan is None:
            guess = source.likely_model() if head_start.may_pay(general) else None
            if guess and (likely := target.likely_folder(cast_model(guess), general.force)):
                publisher.start_early(likely)
            plan = target.plan(model_of(source))
        if guard and any(folder.files or folder.stale() for folder in plan.folders):
            guard(location)
        had_work = publisher.publish(plan)

    done = plan.result.status
    return replace(
        plan.result,
        status=f"already {done}" if not had_work else "dry run" if general.dry_run else done,
        seconds=time.monotonic() - started,
        notes=tuple(notes.remarks),
        warnings=tuple(notes.warnings),
    )


def _survey(find: Find, options: Options) -> tuple[list[Path], int]:
    """The folders of ranks that this process sees, and how fit it is to lead: configs lie with the first rank."""
    notes = Notes(silent=True)
    source = _opened(find, options, notes)
    configs = (folder / "config.json" for folder in source.location.folders(source.location.trainer.config))
    return source.shared_folders(), source.holds_first_rank() + 2 * any(map(exists, configs))


def run(find: Find, kind: str | None, output: Path | None, options: Options, guard: Guard | None = None) -> Any:
    """Write the save that `find` gives as the target `kind`, by default in the format that the options ask for.

    `guard` may refuse, once it is clear that there is something to write. Under a launcher, every process
    calls this and gets the result.
    """
    if not options.general.distributed:
        return _run(find, kind, output, options, write_files, guard)
    from zero2hf.engine.distributed.team import Team, run_together

    def lead(team: Team) -> Any:
        also = (*options.source.also, *map(str, team.remote_folders))
        return _run(find, kind, output, options.changed(also=also), team.write_files, guard)

    return run_together(lead, lambda: _survey(find, options), options.general.num_proc)
