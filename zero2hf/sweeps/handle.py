"""Takes one step through its options: claim, convert, push, the user's command, and strip or delete."""

from __future__ import annotations

import os
import shlex
import subprocess
from collections.abc import Callable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path

from zero2hf.core import manifest
from zero2hf.core.checkpoint import fingerprint
from zero2hf.core.manifest import Manifest
from zero2hf.core.results import Conversion, Stripping
from zero2hf.errors import BusyError, CheckpointError, Error, Faults, OutputError
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import exists, lexists, read_json, real_path
from zero2hf.filesystems.local import can_keep_age
from zero2hf.formats import STRIP_TARGETS, target_class
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.compare import Comparison, compare_saves
from zero2hf.pipeline.load import model_of, open_source
from zero2hf.pipeline.retention import Retention
from zero2hf.pipeline.run import run
from zero2hf.push.repository import Branch, HubError
from zero2hf.push.upload import Pusher, keep_card
from zero2hf.runs.history import logged_of, require_logs
from zero2hf.runs.locate import export_at, lost_ranks
from zero2hf.runs.steps import series_folder
from zero2hf.sweeps.delete import accounted_for, delete_step
from zero2hf.sweeps.keep import UNSENT, is_whole
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.step import Role, Step, StepSnapshot, SweptStep
from zero2hf.text import fill, printable, some

CLAIM_POLL_SECONDS = 0.5
_ANY_STEP = Role()
OnExport = Callable[[SweptStep], SweptStep]


class _CommandFailed(Error):
    pass


def _folders_of(conversion: Conversion) -> list[Path]:
    return [folder for folder in (conversion.model_dir, conversion.adapter_dir) if folder]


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
        self.retention = Retention(self.options.conversion.general, self.options.delete_checkpoints)
        self.pusher = Pusher(self.options.conversion)
        self._verified: dict[Path, tuple[Step, StepSnapshot, set[Path]]] = {}  # by tag, until its siblings are too

    def start_over(self) -> None:
        """For a new look at the run."""
        self.retention.forget_listings()
        self._verified.clear()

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

    def may_strip(self, step: Step, role: Role) -> bool:
        return (
            self.options.strip
            and not role.spared
            and step.location.format in STRIP_TARGETS
            and self.retention.why_needed(step.location) is None
        )

    def _strip(self, step: Step, dry_run: bool) -> bool:
        # The tag is named, or the step's other models would be stripped unverified.
        options = self.options.conversion.changed(tag=step.location.tag.name, dry_run=dry_run)
        result: Stripping = run(lambda _: step.location, "strip", None, options)
        return result.status != "already stripped"

    def why_spared(self, step: Step, role: Role) -> str | None:
        """Why `--delete-checkpoints` must leave the step."""
        location, folder = step.location, step.location.step_folder
        own = location.trainer.adapter_output and Manifest.read(folder / location.trainer.adapter_output)
        if own or real_path(step.output(self.options)).is_relative_to(real_path(folder)):
            return "its export lies in it"
        if step.run not in folder.parents:
            return "it is the folder that is being swept"
        if not (in_bucket(folder) or can_keep_age(folder)):
            return "it is another user's"
        return role.spared or self.retention.why_needed(location)

    def _require_same(self, step: Step, conversion: Conversion, for_deletion: bool) -> None:
        export, adapter, location = _folders_of(conversion)[0], conversion.adapter_dir, step.location
        options = self.options.conversion.changed(adapter_dir=adapter and str(adapter), raw=False)
        comparison = Comparison(Faults(collects=True), Notes(silent=True), options.general)
        paths = (location.tag if location.siblings else location.step_folder, export) if for_deletion else None
        found = export_at(export)
        differences = compare_saves((location, found), paths, options, comparison) if found else []
        problems = [*comparison.faults.found, *(f"{each.name} {each.problem}" for each in differences)]
        if for_deletion and (problems or not found):
            problem = some(problems or [f"{export} is gone."], 1)
            raise OutputError(f"{location.step_folder} was not deleted, since `verify` does not pass: {problem}")
        if problems or not found:
            raise OutputError(
                f"{export} does not agree with its checkpoint, which was not stripped: {some(problems, 1)}. "
                "Delete the export and sweep again."
            )

    def _delete(
        self, step: Step, role: Role, seen: StepSnapshot, conversion: Conversion, result: SweptStep
    ) -> SweptStep:
        """It verifies last of all, since the user's command may have changed or moved the export."""
        location, options = step.location, self.options.conversion
        if not (reason := self.why_spared(step, role)) and not options.general.dry_run:
            self._require_same(step, conversion, for_deletion=True)
            self._verified[location.tag] = step, seen, accounted_for(location, _folders_of(conversion)[0], options)
            self.retention.forget_listings()  # that took long, and the newer steps may have gone
            reason = self.why_spared(step, role)
        if reason:
            return replace(result, spared=f"the checkpoint is spared: {reason}")
        if options.general.dry_run:
            return replace(result, checkpoint_deleted=True)
        models = [self._verified.get(location.tag.with_name(name)) for name in (location.tag.name, *location.siblings)]
        # A step that was saved anew meanwhile is not the one that was verified.
        if not all(model and model[1].still_holds(model[0]) for model in models):
            return result
        known = {path for model in models if model for path in model[2]}
        left = delete_step(step, known, Ledger.of(step, self.options))
        spared = f"its other files are spared: {some(left)}" if left else None
        return replace(result, checkpoint_deleted=True, spared=spared)

    def _is_to_pass_on(self, role: Role) -> bool:
        options = self.options
        return bool((options.then and role.runs_command) or (options.conversion.hub.push_to_hub and role.pushes))

    def _as_passed_on(self, step: Step) -> tuple[str, str]:
        """The key and the value in the ledger that outlive the export: they go by the step's own CRCs."""
        checkpoint = open_source(step.location, self.options.conversion, Notes(silent=True)).checkpoint
        key = repr((step.name, self.options.then, step.branch(self.options)))
        return key, fingerprint(checkpoint.tensors.values())

    def needs_export(self, step: Step, role: Role) -> bool:
        """For a step whose export is not kept: whether something is still to be done that takes one."""
        try:
            if self._withheld(step, role):
                return False
            if self._is_to_pass_on(role) and not Ledger.of(step, self.options).matches(*self._as_passed_on(step)):
                return True
            if self.options.delete_checkpoints:
                return not self.why_spared(step, role)
            return self.may_strip(step, role) and self._strip(step, dry_run=True)
        except Error:
            return True  # `handle` knows how to report it

    def _run_command(self, step: Step, export: Path, content: str, ledger: Ledger, is_leading: bool) -> None:
        """Run `--then` once for each content of an export, as far as a record made afterwards can ensure that.

        A command that names no step may put every export in one place, so it runs again for the newest step
        whenever it has since run for another.
        """
        options, location = self.options, step.location
        place = export if options.output else location.output_in_step or export
        for_export = repr((os.path.relpath(real_path(place), real_path(step.run)), options.then))
        for_series = repr((os.path.relpath(series_folder(location), step.run), options.then))
        must_be_last = is_leading and not options.then_names("step", "name")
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
        if seen.has_shrunk_to(now) and not (isinstance(error, (_CommandFailed, HubError)) and is_left):
            return replace(result, status="deleted")
        is_unread = result.output_dir is None and isinstance(error, CheckpointError)
        if is_unread and (now.saved != seen.saved or now.looks_unfinished(step.location, self.is_patient)):
            return replace(result, status="saving", error=str(error))
        return replace(result, status="failed", error=_message_of(error))

    def _withheld(self, step: Step, role: Role) -> str | None:
        """Why the step is not passed on, although it was to be."""
        if not self._is_to_pass_on(role) or self.options.conversion.model.allow_nonfinite:
            return None
        require_logs([logged := logged_of(step.location)])
        how = logged.diverged
        return how and f"{how}, so it was not passed on. Pass --allow-nonfinite to do so all the same."

    def _branch_for(self, step: Step, role: Role, notes: Notes) -> Branch | None:
        place = step.branch(self.options)
        return self.pusher.open(*place, notes) if place and role.pushes and not self._withheld(step, role) else None

    def _describe_export(self, step: Step) -> Conversion:
        """What converting gave, for a step of which only the export is left."""
        folder, given = step.output(self.options), self.options.conversion
        if not (location := export_at(folder)) or not is_whole(folder, given.general.num_proc):
            raise OutputError(f"{folder} is all that is left of the best step, and has changed. Restore or move it.")
        code = {name: getattr(given.model, name) for name in ("trust_remote_code", "imports", "no_model_check")}
        options = Options.parse("convert", code).changed(is_converted=True)
        source = open_source(location, options, Notes(silent=True))
        plan = target_class("convert")(source, folder, options.layout, options.output).plan(model_of(source))
        described: Conversion = replace(plan.result, status="already converted")
        return described

    def handle(
        self,
        step: Step,
        role: Role = _ANY_STEP,
        *,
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
        result, notes = SweptStep("deleted", location.tag, step.number), Notes(options.general.quiet)
        if not role.is_gone:
            if location.format is None and lexists(location.step_folder if location.trainer.levels_up else step.run):
                return replace(result, status="failed", error=str(lost_ranks(location)))
            if not seen.saved:
                return result
        dry_run, unsent = options.general.dry_run, repr((UNSENT, step.name))
        try:
            # The output too: another step may have the same, and must not replace it under the user's command.
            with ledger.claims(() if dry_run else (step.name, str(step.output(self.options)))):
                branch = self._branch_for(step, role, notes)
                conversion = self._describe_export(step) if role.is_gone else self._convert(step, options)
                result = replace(result, status=conversion.status, output_dir=_folders_of(conversion)[0])
                keep_card(conversion, [location], options, notes)
                if withheld := self._withheld(step, role):
                    return replace(result if dry_run else on_export(result), status="diverged", error=withheld)
                strips = self.may_strip(step, role) and self._strip(step, dry_run=True)
                passes_on = self._is_to_pass_on(role) and not dry_run
                if strips and not dry_run:
                    self._require_same(step, conversion, for_deletion=False)
                if passes_on:
                    ledger.record(unsent, UNSENT)
                if branch:
                    result = replace(result, push=self.pusher.push(conversion, [location], branch, notes))
                if not dry_run:
                    content = _content_of(_folders_of(conversion))
                    result = on_export(result)
                    if self.options.then and role.runs_command and result.output_dir:
                        self._run_command(step, result.output_dir, content, ledger, role.is_leading)
                if passes_on:
                    ledger.record(unsent, "")
                    if self.options.keep and not role.is_gone and seen.still_holds(step):
                        ledger.record(*self._as_passed_on(step))
                if self.options.delete_checkpoints and not role.is_gone:
                    return self._delete(step, role, seen, conversion, result)
                # A step that was saved anew meanwhile is not the one that was verified.
                strips = strips and seen.still_holds(step) and self.may_strip(step, role)
                return replace(result, stripped=strips and (dry_run or self._strip(step, dry_run=False)))
        except BusyError as error:
            return error
        except Exception as error:
            if role.is_gone:
                return replace(result, status="failed", error=_message_of(error))
            return self._explained(error, result, step, seen)
