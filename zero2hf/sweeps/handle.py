"""Takes one step through its options: claim, convert, verify, the user's command, strip."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from contextlib import ExitStack
from dataclasses import dataclass, replace
from pathlib import Path

from zero2hf.core import manifest
from zero2hf.core.results import Conversion, Stripping
from zero2hf.errors import BusyError, CheckpointError, Error, Faults, OutputError
from zero2hf.filesystems.files import exists, lexists, read_json, real_path
from zero2hf.formats import STRIP_TARGETS
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.compare import Comparison, compare_saves
from zero2hf.pipeline.retention import Retention
from zero2hf.pipeline.run import run
from zero2hf.runs.locate import export_at, lost_ranks
from zero2hf.runs.steps import series_folder
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions, fill
from zero2hf.sweeps.step import Step, StepSnapshot, SweptStep
from zero2hf.text import printable, some

CLAIM_POLL_SECONDS = 0.5
OnExport = Callable[[SweptStep], SweptStep]


class _CommandFailed(Error):
    pass


def _content_of(exports: Sequence[Path]) -> str:
    """A text that changes when the weights of an export do."""
    described = []
    for folder in exports:
        recorded = read_json(folder / manifest.NAME)
        crcs = [recorded["crc32"].get(name) for name in sorted(recorded["weights"])]
        described.append((recorded["source"]["step"], crcs))
    return repr(described)


def _execute(words: Sequence[str]) -> None:
    try:
        status = subprocess.run(words, stdin=subprocess.DEVNULL, stdout=2).returncode  # stdout is for the report
    except OSError as error:
        raise _CommandFailed(f"{words[0]} cannot be run: {error.strerror}. Correct --then and sweep again.") from error
    if status:
        raise _CommandFailed(f"`{shlex.join(words)}` ended with status {status}. The next sweep runs it again.")


def _message_of(error: Exception) -> str:
    if isinstance(error, Error):
        return str(error)
    return printable(
        f"Unexpected {error!r:.500}. This is a bug in zero2hf: please report what `convert --debug` prints."
    )


@dataclass
class StepHandler:
    options: SweepOptions
    is_patient: bool = False  # it will come back, so a step that may be being overwritten has not failed yet

    def __post_init__(self) -> None:
        self.retention = Retention(self.options.conversion.general)

    def _convert(self, step: Step, options: Options) -> Conversion:
        """The pipeline alone judges whether an export is done, since it goes by the bytes."""
        output = step.output(self.options) if self.options.output else None
        try:  # with `force`, it would redo a good export too
            result: Conversion = run(lambda _: step.location, "convert", output, options.changed(force=False))
        except OutputError:
            if not options.general.force:
                raise
            result = run(lambda _: step.location, "convert", output, options)
        return result

    def may_strip(self, step: Step) -> bool:
        return (
            self.options.strip
            and step.location.format in STRIP_TARGETS
            and self.retention.why_needed(step.location) is None
        )

    def _strip(self, step: Step, dry_run: bool) -> bool:
        # The tag is named, or the step's other models would be stripped unverified.
        options = self.options.conversion.changed(tag=step.location.tag.name, dry_run=dry_run)
        result: Stripping = run(lambda _: step.location, "strip", None, options)
        return result.status != "already stripped"

    def _require_same(self, step: Step, export: Path, adapter: Path | None) -> None:
        options = self.options.conversion.changed(adapter_dir=adapter and str(adapter), raw=False)
        comparison = Comparison(Faults(collects=True), Notes(silent=True), options.general)
        location = export_at(export)
        differences = compare_saves((step.location, location), None, options, comparison) if location else []
        problems = [*comparison.faults.found, *(f"{each.name} {each.problem}" for each in differences)]
        if problems or not location:
            raise OutputError(
                f"{export} does not agree with its checkpoint, which was not stripped: {some(problems, 1)}. "
                "Delete the export and sweep again."
            )

    def _run_command(self, step: Step, export: Path, content: str, ledger: Ledger, is_newest: bool) -> None:
        """Run `--then` once for each content of an export, as far as a record made afterwards can ensure that.

        A command that names no step may put every export in one place, so it runs again for the newest step
        whenever it has since run for another.
        """
        options, location = self.options, step.location
        place = export if options.output else location.output_in_step or export
        for_export = repr((os.path.relpath(real_path(place), real_path(step.run)), options.then))
        for_series = repr((os.path.relpath(series_folder(location), step.run), options.then))
        must_be_last = is_newest and not options.then_names("step", "name")
        ran_for_another = ledger.has_record(for_series) and not ledger.matches(for_series, content)
        if ledger.matches(for_export, content) and not (must_be_last and ran_for_another):
            return
        fields = step.fields | {"output": export, "checkpoint": location.step_folder}
        ledger.record(for_series, "")  # a command that fails may have done half its work
        _execute([fill(word, fields) for word in options.then])
        ledger.record(for_export, content)
        ledger.record(for_series, content)

    def _explained(self, error: Exception, result: SweptStep, step: Step, seen: StepSnapshot) -> SweptStep:
        """The result after an error. A step that its trainer took away or is writing has not failed."""
        now = StepSnapshot.of(step)
        is_left = bool(now.saved) or (result.output_dir is not None and exists(result.output_dir))
        if seen.has_shrunk_to(now) and not (isinstance(error, _CommandFailed) and is_left):
            return replace(result, status="deleted")
        is_unread = result.output_dir is None and isinstance(error, CheckpointError)
        if is_unread and (now.saved != seen.saved or now.looks_unfinished(step.location, self.is_patient)):
            return replace(result, status="saving", error=str(error))
        return replace(result, status="failed", error=_message_of(error))

    def handle(
        self,
        step: Step,
        *,
        is_newest: bool = False,
        ledger: Ledger | None = None,
        on_export: OnExport = lambda result: result,
        **changes: object,
    ) -> SweptStep | BusyError:
        """Deal with one step. Every failure is in the result, and `BusyError` means to come back later.

        `on_export` is called before the user's command, and may move the export. `changes` are options of the
        conversion that differ for this step.
        """
        ledger, seen = ledger or Ledger.of(step, self.options), StepSnapshot.of(step)
        options, location = self.options.conversion.changed(**changes), step.location
        result = SweptStep("deleted", location.tag, step.number)
        if location.format is None and lexists(location.step_folder if location.trainer.levels_up else step.run):
            return replace(result, status="failed", error=str(lost_ranks(location)))
        if not seen.saved:
            return result
        try:
            with ExitStack() as claims:
                # The output too: another step may have the same, and must not replace it under the user's command.
                for name in () if options.general.dry_run else (step.name, str(step.output(self.options))):
                    claims.enter_context(ledger.claim(name))
                conversion = self._convert(step, options)
                exports = [folder for folder in (conversion.model_dir, conversion.adapter_dir) if folder]
                result = replace(result, status=conversion.status, output_dir=exports[0])
                strips = self.may_strip(step) and self._strip(step, dry_run=True)
                if options.general.dry_run:
                    return replace(result, stripped=strips)
                if strips:
                    self._require_same(step, exports[0], conversion.adapter_dir)
                content = _content_of(exports)
                result = on_export(result)
                if self.options.then and result.output_dir:
                    self._run_command(step, result.output_dir, content, ledger, is_newest)
                # A step that was saved anew meanwhile is not the one that was verified.
                strips = strips and seen.still_holds(step) and self.may_strip(step)
                return replace(result, stripped=strips and self._strip(step, dry_run=False))
        except BusyError as error:
            return error
        except Exception as error:
            return self._explained(error, result, step, seen)
