"""Which steps of a run training may still load with their optimizer moments."""

from __future__ import annotations

import os
import re
from pathlib import PurePath

from zero2hf.checkpoints.locate import is_finished, step_number, steps_of_run
from zero2hf.checkpoints.trainers import Location
from zero2hf.containers.files import read_json, read_line

NEWEST_KEPT = 2  # the newest may turn out to be damaged


def _family(location: Location) -> str:
    return re.sub(r"[\d.]+", "#", location.step_folder.name)


def why_needed(location: Location) -> str | None:
    step, run = location.step_folder, location.step_folder.parent
    peers = [
        other
        for other in steps_of_run(run, depth=1 if location.trainer.levels_up else 0)
        if other.step_folder.parent == run and _family(other) == _family(location)
    ]
    number = step_number(location)
    later = {step_number(other) for other in peers if (step_number(other) or 0) > (number or 0) and is_finished(other)}
    if number is None or len(later) < NEWEST_KEPT:
        return f"it is among the newest {NEWEST_KEPT} steps of its run"
    if os.path.isfile(run / "latest") and read_line(run / "latest") == step.name:
        return f"{run / 'latest'} names it"
    states = [folder / "trainer_state.json" for folder in (*(peer.step_folder for peer in peers), run)]
    for state in [path for path in states if os.path.isfile(path)][-NEWEST_KEPT:]:
        if PurePath(str(read_json(state).get("best_model_checkpoint"))).name == step.name:
            return f"{state} names it as best_model_checkpoint"
    return None
