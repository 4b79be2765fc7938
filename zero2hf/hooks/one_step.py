"""Takes one step through its orders: claim, convert, verify, the user's command, strip."""

from __future__ import annotations

import os
import shlex
import subprocess
from contextlib import ExitStack
from dataclasses import replace
from pathlib import Path

from zero2hf.api.convert import Conversion, convert
from zero2hf.api.strip import strip
from zero2hf.api.verify import verify
from zero2hf.core import manifest
from zero2hf.errors import BusyError, CheckpointError, Error, OutputError
from zero2hf.filesystems.files import exists, lexists, read_json, real_path
from zero2hf.filesystems.local import keeping_its_age
from zero2hf.hooks.ledger import Ledger
from zero2hf.hooks.placing import convert_into_step
from zero2hf.hooks.results import SweptStep
from zero2hf.hooks.steps import Step, StepSnapshot
from zero2hf.hooks.sweep_options import SweepOptions, fill
from zero2hf.pipeline.retention import why_needed
from zero2hf.text import printable, some

_GENERAL = ("num_proc", "quiet", "progress")
_FOR_VERIFY = (
    *("weights", "config", "base", "hf_dir", "prefix", "adapter", "adapter_config"),
    *("no_model_check", "trust_remote_code", "imports", "allow_nonfinite"),
)


class _CommandFailed(Error):
    pass


def _enters_by_rename(step: Step, output: Path, ledger: Ledger) -> bool:
    folder = step.location.step_folder
    is_new_inside = folder in output.parents and not lexists(output)
    return is_new_inside and os.stat(folder).st_dev == os.stat(ledger.folder).st_dev


def _convert(step: Step, seen: StepSnapshot, orders: SweepOptions, ledger: Ledger) -> Conversion:
    """`convert` alone judges whether an export is done, since it goes by the checkpoint's content."""
    location, output = step.location, step.output(orders.output)
    options = orders.options | {"force": False}  # with it, `convert` would redo a good export too
    if not orders.dry_run and _enters_by_rename(step, output, ledger):
        return convert_into_step(step, seen, output, ledger.workplace(step.name), options)
    target = output if orders.output else None
    try:
        return convert(location.tag, target, **options)
    except OutputError:
        if not orders.options.get("force"):
            raise
    return convert(location.tag, target, **orders.options)


def may_strip(step: Step, orders: SweepOptions) -> bool:
    return orders.strip and why_needed(step.location) is None


def _strip(step: Step, orders: SweepOptions, dry_run: bool) -> bool:
    tag = step.location.tag  # named, or the step's other models would be stripped unverified
    with keeping_its_age(step.location.step_folder):
        result = strip(tag, in_place=True, tag=tag.name, dry_run=dry_run, **orders.only(*_GENERAL))
    return result.status != "already stripped"


def _require_same(step: Step, export: Path, adapter: Path | None, orders: SweepOptions) -> None:
    options = orders.only(*_GENERAL, *_FOR_VERIFY)
    found = verify(step.location.tag, export, adapter_dir=adapter, **options)
    if not found.ok or found.other == found.path:
        problems = [*found.faults, *(f"{each.name} {each.problem}" for each in found.differences)]
        raise OutputError(
            f"{export} does not agree with its checkpoint, which was not stripped: {some(problems, 1)}. "
            "Delete the export and sweep again."
        )


def _run_command(step: Step, exports: list[Path], orders: SweepOptions, ledger: Ledger) -> None:
    """Once for each content of the export, as far as a record made after the fact can ensure that."""
    export = exports[0]
    fields = step.fields | {"output": export, "checkpoint": step.location.step_folder}
    words = [fill(word, fields) for word in orders.then]
    recorded = [read_json(folder / manifest.NAME) for folder in exports]
    deed = repr((os.path.relpath(real_path(export), real_path(step.run)), orders.then))
    state = repr(
        [(each["source"]["step"], [each["crc32"].get(name) for name in sorted(each["weights"])]) for each in recorded]
    )
    if ledger.has_done(deed, state):
        return
    try:
        status = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=2).returncode  # stdout is for the report
    except OSError as error:
        raise _CommandFailed(f"{words[0]} cannot be run: {error.strerror}. Correct --then and sweep again.") from error
    if status:
        raise _CommandFailed(f"`{shlex.join(words)}` ended with status {status}. The next sweep runs it again.")
    ledger.record(deed, state)


def _explained(error: Exception, result: SweptStep, step: Step, seen: StepSnapshot) -> SweptStep:
    """A step that its trainer took away or is writing has not failed."""
    now = StepSnapshot.at(step)
    is_moot = not (
        isinstance(error, _CommandFailed) and (now.saved or (result.output_dir and exists(result.output_dir)))
    )
    if is_moot and seen.has_shrunk_to(now):
        return replace(result, status="deleted")
    is_unread = result.output_dir is None and isinstance(error, CheckpointError)
    if is_unread and (now.saved != seen.saved or now.looks_unfinished(step.location)):
        return replace(result, status="saving", error=str(error))
    unexpected = f"Unexpected {error!r:.500}. This is a bug in zero2hf: please report what `convert --debug` prints."
    return replace(result, status="failed", error=str(error) if isinstance(error, Error) else printable(unexpected))


def handle(step: Step, orders: SweepOptions) -> SweptStep | BusyError:
    """Every failure is in the result, so that the caller can carry on. `BusyError` means to come back later."""
    ledger, seen = Ledger.of(step.run, orders.output), StepSnapshot.at(step)
    result = SweptStep("deleted", step.location.tag, step.number)
    if not seen.saved:
        return result
    try:
        with ExitStack() as claims:
            # The output too: another step may have the same, and must not replace it under the user's command.
            for name in () if orders.dry_run else (step.name, str(step.output(orders.output))):
                claims.enter_context(ledger.claim(name))
            conversion = _convert(step, seen, orders, ledger)
            exports = [folder for folder in (conversion.model_dir, conversion.adapter_dir) if folder]
            result = replace(result, status=conversion.status, output_dir=exports[0])
            strips = may_strip(step, orders) and _strip(step, orders, dry_run=True)
            if orders.dry_run:
                return replace(result, stripped=strips)
            if strips:
                _require_same(step, exports[0], conversion.adapter_dir, orders)
            if orders.then:
                _run_command(step, exports, orders, ledger)
            # A step that was saved anew meanwhile is not the one that was verified.
            return replace(result, stripped=strips and seen.still_holds(step) and _strip(step, orders, dry_run=False))
    except BusyError as error:
        return error
    except Exception as error:
        return _explained(error, result, step, seen)
