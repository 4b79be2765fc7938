"""Which steps of a run training may still load with their optimizer moments."""

from __future__ import annotations

from contextlib import suppress
from itertools import islice
from pathlib import Path, PurePath

from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core.location import Location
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
from zero2hf.runs.steps import is_finished, numbers_in_name, steps_of_run

NEWEST_KEPT = 2  # the newest may turn out to be damaged
_STATE = "trainer_state.json"


class Retention:
    """Answers for any number of steps with one listing of their run, and one reading of each newer step."""

    def __init__(self, options: GeneralOptions) -> None:
        self._options = Options.parse("verify", {"num_proc": options.num_proc, "quiet": True})
        self._runs: dict[Path, dict[Path, list[Location]]] = {}
        self._resumable: dict[object, bool] = {}

    def forget_listings(self) -> None:
        self._runs.clear()

    def _can_resume(self, location: Location) -> bool:
        """By every byte: a full disk leaves steps that are marked finished and are not whole, and then people strip."""
        with suppress(CheckpointError):
            files = [*files_in(location.tag), *filter(is_file, children_of(location.step_folder))]
            stamps = tuple((file.path, file.size, file.modified_ns, file.inode) for file in map(source_file, files))
            if stamps not in self._resumable:
                self._resumable[stamps] = is_finished(location) and self._is_whole(location)
            return self._resumable[stamps]
        return False

    def _is_whole(self, location: Location) -> bool:
        faults = Faults(collects=True)
        with faults.noting():
            source = open_source(location, self._options, Notes(silent=True), faults)
            if not source.holds_optimizer():
                return False
            check_whole(source, self._options.general, Tally())
            for name in matching(location.step_folder, (_STATE, "scheduler.pt", "rng_state*.pth")):
                (read_json if name == _STATE else read_torch_file)(location.step_folder / name)
        return not faults.found

    def _peers(self, location: Location) -> dict[Path, list[Location]]:
        """The models of each step folder in the run, oldest first."""
        run = location.step_folder.parent
        if run not in self._runs:
            self._runs[run] = {}
            for step in steps_of_run(run, depth=1 if location.trainer.levels_up or location.trainer.is_final else 0):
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
            if not models[0].trainer.is_final and all(map(self._can_resume, models)):
                later |= {real_path(models[0].tag)} - {real_path(location.tag)}
        if len(later) < NEWEST_KEPT:
            return f"it is among the newest {NEWEST_KEPT} steps in {run} that are whole and have their moments"
        if is_file(run / "latest") and read_line(run / "latest") == step.name:
            return f"{run / 'latest'} names it"
        if is_link(run / "best") and real_path(run / "best") == real_path(step):
            return f"{run / 'best'} leads to it"
        states = (folder / _STATE for folder in (run, *reversed(by_folder)))
        for state in islice(filter(is_file, states), NEWEST_KEPT + 1):
            with suppress(CheckpointError):
                if PurePath(str(read_json(state).get("best_model_checkpoint"))).name == step.name:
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
