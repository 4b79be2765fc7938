"""`sweep --keep`: deletes the exports that newer ones have replaced."""

from __future__ import annotations

from collections.abc import Iterator, Mapping
from contextlib import suppress
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

from zero2hf.core.manifest import Manifest
from zero2hf.engine.readback import file_crc
from zero2hf.errors import BusyError, CheckpointError, Error
from zero2hf.filesystems.files import is_file, is_link, lexists, real_path, source_file
from zero2hf.pipeline.run import run
from zero2hf.push import card
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.options import SweepOptions
from zero2hf.sweeps.removal import lies_in, recorded_files, remove_files
from zero2hf.sweeps.selection import Selection
from zero2hf.sweeps.step import Step, SweptStep
from zero2hf.text import FIELD

UNSENT = "unsent"  # in the ledger: an export whose push or command has begun and not succeeded
_GOOD = ("converted", "already converted", "dry run", "diverged")


@lru_cache(4096)
def _crc(path: Path, stamp: object, threads: int) -> int:
    return file_crc(path, threads)


def changed_file(folder: Path, threads: int) -> Path | None:
    """A file of an export that is no longer as it was written, whether by an edit or by damage."""
    for path, crc in recorded_files(folder).items():
        if crc is not None and is_file(path):
            file = source_file(path)
            if _crc(path, (file.size, file.modified_ns, file.inode), threads) != crc:
                return path
    return None


def is_whole(folder: Path, threads: int) -> bool:
    record = Manifest.read(folder)
    if not (record and record.is_complete and all(map(is_file, files := recorded_files(folder)))):
        return False
    lacks_adapter = record.content.get("holds_adapter") and sum(crc is None for crc in files.values()) < 2
    with suppress(CheckpointError):
        return not lacks_adapter and changed_file(folder, threads) is None
    return False


def files_to_remove(folder: Path) -> list[Path]:
    """What zero2hf wrote there. Whatever else the folder holds is the user's."""
    cards = [folder / card.NAME] if card.is_generated_in(folder) else []
    return [*cards, *recorded_files(folder)]


class Pruner:
    def __init__(self, options: SweepOptions, results: Mapping[Step, SweptStep]) -> None:
        self._options, self._results = options, results
        self._threads = options.conversion.general.num_proc
        self._foreign: set[object] = set()  # so that a watch reads them once

    def _places(self, step: Step) -> list[Path]:
        """Its export, and the hard links to that in the step, without which no space comes back."""
        in_step = None if self._options.output else step.location.output_in_step
        return [place for place in (in_step, step.output(self._options)) if place and Manifest.read(place)]

    def _is_planned(self, step: Step) -> bool:
        return step in self._results and self._results[step].status == "dry run"

    def _is_own(self, step: Step) -> bool:
        """Of a step that is there, whether converting it would give the export that it has."""
        if step.location.format is None:
            return True  # `Selection.gone` has seen to it
        if step in self._results:
            return self._results[step].status in _GOOD
        output = step.output(self._options) if self._options.output else None
        key = step, repr(list(map(Manifest.read, self._places(step))))
        with suppress(Error):
            if key not in self._foreign:
                options = self._options.conversion.changed(dry_run=True, force=False, quiet=True)
                if run(lambda _: step.location, "convert", output, options).status == "already converted":
                    return True
        self._foreign.add(key)
        return False

    def _can_stand_in(self, step: Step) -> bool:
        """Whether older exports may go for it."""
        places = self._places(step)
        return self._is_planned(step) or (bool(places) and self._is_own(step) and is_whole(places[-1], self._threads))

    def _surplus(self, selection: Selection) -> list[Step]:
        """The exports that are kept are read first, and one that is not whole makes room for another."""
        gone = set(selection.gone)
        steps = [step for step in selection.everything if step.location.format or step in gone]
        exported = counting = [step for step in steps if self._places(step) or self._is_planned(step)]
        kept = selection.worth_keeping(counting)
        while len(kept) < len(exported) and (
            unfit := {step for step in kept & {*counting} if not self._can_stand_in(step)}
        ):
            counting = [step for step in counting if step not in unfit]
            kept |= selection.worth_keeping(counting)
        kept |= set(selection.best if self._options.best else ())
        outputs = {real_path(step.output(self._options)) for step in kept}
        return [step for step in exported if real_path(step.output(self._options)) not in outputs]

    def _why_spared(self, step: Step, selection: Selection, ledger: Ledger) -> str | None:
        options, hub, location = self._options, self._options.conversion.hub, step.location
        passes_each_on = not options.best and (options.then or FIELD.search(f"{hub.push_to_hub}{hub.revision}"))
        if passes_each_on and ledger.matches(repr((UNSENT, step.name)), UNSENT):
            return "its push or its command has not succeeded"
        for place in self._places(step):
            is_in_step = real_path(place).is_relative_to(real_path(location.step_folder))
            if is_in_step and place != location.output_in_step:
                return "it lies in its step"
            if is_link(place) or not all(lies_in(path, place) for path in recorded_files(place)):
                return f"{place} is a link, or holds one to a folder"
            if how := selection.why_referred_to(place):
                return how
            if changed := changed_file(place, self._threads):
                return f"{changed} has changed since it was written"
        return None

    def _delete(self, step: Step, selection: Selection) -> SweptStep | None:
        ledger, output = Ledger.of(step, self._options), step.output(self._options)
        result = self._results.get(step) or SweptStep("already converted", step.location.tag, step.number, output)
        dry_run = self._options.conversion.general.dry_run
        try:
            with ledger.claims(() if dry_run else (step.name, str(output))):
                if not (self._places(step) or self._is_planned(step)) or not self._is_own(step):
                    return None
                if reason := self._why_spared(step, selection, ledger):
                    return replace(result, spared=f"the export is spared: {reason}")
                for place in () if dry_run else self._places(step):
                    paths = [path for path in files_to_remove(place) if lexists(path)]
                    remove_files(paths, place, step.location.step_folder if place != output else None)
        except BusyError:  # another sweep is using it
            return None
        except Error as error:
            return replace(result, status="failed", error=str(error))
        return replace(result, export_deleted=True)

    def prune(self, selection: Selection) -> Iterator[tuple[Step, SweptStep]]:
        for step in reversed(self._surplus(selection)):
            if result := self._delete(step, selection):
                yield step, result
