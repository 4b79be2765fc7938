"""Which steps of a run training may still load with their optimizer moments."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from itertools import islice
from pathlib import Path

from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core import training_log
from zero2hf.core.location import DEFAULT_OUTPUT, Location
from zero2hf.core.training_log import TrainingLog
from zero2hf.errors import CheckpointError, Faults
from zero2hf.filesystems.files import (
    children_of,
    files_in,
    is_file,
    is_link,
    matching,
    read_json,
    read_line,
    real_path,
    source_file,
)
from zero2hf.notes import Notes
from zero2hf.options import GeneralOptions, Options
from zero2hf.pipeline.check import Tally, check_whole
from zero2hf.pipeline.load import open_source
from zero2hf.runs.history import History
from zero2hf.runs.steps import has_ranks, is_finished, numbers_in_name, steps_of_run
from zero2hf.tensors import SourceFile

NEWEST_KEPT = 2  # the newest may turn out to be damaged
_NEARLY_ALL = 0.9  # of a step's bytes; without its optimizer's state it has far less


def _files_of(location: Location) -> list[SourceFile]:
    inside = files_in(location.tag, skip=[real_path(location.tag) / DEFAULT_OUTPUT])
    return list(map(source_file, dict.fromkeys([*inside, *filter(is_file, children_of(location.step_folder))])))


class Retention:
    """Answers for any number of steps with one listing of their run, and one reading of each newer step."""

    def __init__(self, options: GeneralOptions, for_deletion: bool = False) -> None:
        """A step that is to be deleted may lack moments, or keep them where its format does not look."""
        self._for_deletion = for_deletion
        self._options = Options.parse("verify", {"num_proc": options.num_proc, "quiet": True})
        self._runs: dict[Path, dict[Path, list[Location]]] = {}
        self._histories: dict[Path, History] = {}
        self._resumable: dict[object, bool] = {}
        self._moments: dict[object, bool] = {}

    def forget_listings(self) -> None:
        self._runs.clear()
        self._histories.clear()

    def _once(self, answers: dict[object, bool], location: Location, ask: Callable[[Location], bool]) -> bool:
        with suppress(CheckpointError):
            stamps = tuple((file.path, file.size, file.modified_ns, file.inode) for file in _files_of(location))
            if stamps not in answers:
                answers[stamps] = ask(location)
            return answers[stamps]
        return False

    def _holds_moments(self, location: Location) -> bool:
        return open_source(location, self._options, Notes(silent=True), Faults(collects=True)).holds_optimizer()

    def _is_whole(self, location: Location) -> bool:
        """By every byte: a full disk leaves steps that are marked finished and are not whole, and then people strip."""
        faults = Faults(collects=True)
        with faults.noting():
            check_whole(
                open_source(location, self._options, Notes(silent=True), faults), self._options.general, Tally()
            )
            for name in matching(
                location.step_folder, (training_log.NAME, "scheduler.pt", "optimizer.pt", "rng_state*.pth")
            ):
                (read_json if name == training_log.NAME else read_torch_file)(location.step_folder / name)
        return not faults.found

    def _can_replace(self, newer: Location, location: Location) -> bool:
        """Whether training can resume from `newer` as well as from `location`."""
        run = location.step_folder.parent
        history = self._histories.setdefault(run, History(run))
        ours, theirs = history.of(location), history.of(newer)
        if not is_finished(newer) or (theirs.diverged and not ours.diverged):
            return False
        log = TrainingLog.in_folder(newer.step_folder)
        if log.series and ours.step is not None and not log.continues(ours.step, ours.metrics):
            return False  # training has gone back since, and is on its way here again
        if not self._once(self._moments, newer, self._holds_moments):
            if not self._for_deletion or self._once(self._moments, location, self._holds_moments):
                return False
            sizes = [sum(file.size for file in _files_of(each)) for each in (newer, location)]
            if sizes[0] < _NEARLY_ALL * sizes[1]:
                return False
        return self._once(self._resumable, newer, self._is_whole)

    def _peers(self, location: Location) -> dict[Path, list[Location]]:
        """The models of each step folder in the run, oldest first."""
        run = location.step_folder.parent
        if run not in self._runs:
            self._runs[run] = {}
            is_below = bool(location.trainer.levels_up) or location.trainer.is_final or not has_ranks(location)
            for step in steps_of_run(run, depth=int(is_below)):
                if step.step_folder.parent == run and step.format:
                    self._runs[run].setdefault(step.step_folder, []).append(step)
        return self._runs[run]

    def _why_in_its_run(self, location: Location) -> str | None:
        step, run = location.step_folder, location.step_folder.parent
        if not numbers_in_name(location) or "best" in step.name:
            return "it is not one of the run's numbered steps"
        # Training resumes from no final model, and one step may hold several models or go by several names.
        by_folder = self._peers(location)
        later: set[Path] = set()
        for folder, models in reversed(by_folder.items()):
            if len(later) == NEWEST_KEPT or folder == step:
                break
            if not models[0].trainer.is_final and all(self._can_replace(model, location) for model in models):
                later |= {real_path(models[0].tag)} - {real_path(location.tag)}
        if len(later) < NEWEST_KEPT:
            return f"it is among the newest {NEWEST_KEPT} steps in {run} from which training can resume"
        if is_file(run / "latest") and read_line(run / "latest") == step.name:
            return f"{run / 'latest'} names it"
        if is_link(run / "best") and real_path(run / "best") == real_path(step):
            return f"{run / 'best'} leads to it"
        states = (folder / training_log.NAME for folder in (run, *reversed(by_folder)))
        for state in islice(filter(is_file, states), NEWEST_KEPT + 1):
            if TrainingLog.in_folder(state.parent).best_checkpoint == step.name:
                return f"{state} names it as best_model_checkpoint"
        return None

    def why_needed(self, location: Location) -> str | None:
        """Why the step must keep its moments, or `None` if it need not."""
        run = location.step_folder.parent
        expected = real_path(run) / location.tag.relative_to(run)
        for path in files_in(location.tag):
            if not real_path(path).is_relative_to(expected):
                return f"{path} is a link to {real_path(path)}, which may be another run's"
        return self._why_in_its_run(location)
