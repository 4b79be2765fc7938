"""Which steps of a run training may still load with their optimizer moments."""

from __future__ import annotations

import os
from contextlib import suppress
from functools import lru_cache
from pathlib import Path, PurePath

from zero2hf.core.location import Location
from zero2hf.engine.pool import THREADS
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import is_file, read_json, read_line, real_path
from zero2hf.formats.deepspeed.read.moments import files_below, is_moment_file, without_moments
from zero2hf.formats.deepspeed.read.rank_files import FileKind, RankFiles
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.runs.locate import is_finished, steps_of_run
from zero2hf.runs.order import numbers_in_name
from zero2hf.runs.trainers import location_of

NEWEST_KEPT = 2  # the newest may turn out to be damaged


@lru_cache(maxsize=64)
def _has_all_moments(tag: Path, stamps: tuple[tuple[int, int], ...]) -> bool:
    save = RankSet(RankFiles.find([tag]), THREADS)
    optimizers = [save.files[slot] for slot in save.listing.slots(FileKind.OPTIMIZER)]
    in_files = bool(optimizers) and all(without_moments(file) is not None for file in optimizers)
    return in_files or any(map(is_moment_file, files_below(tag)))


def _can_resume(location: Location) -> bool:
    """A full disk leaves steps that are marked finished and are not whole, and that is when people strip."""
    with suppress(CheckpointError, OSError):
        statuses = [os.stat(paths[0]) for paths in RankFiles.find([location.tag]).paths.values()]
        stamps = tuple((status.st_size, status.st_mtime_ns) for status in statuses)
        return is_finished(location) and _has_all_moments(location.tag, stamps)
    return False


def _why_in_its_run(location: Location) -> str | None:
    step, run = location.step_folder, location.step_folder.parent
    if not numbers_in_name(location) or "best" in step.name:
        return "it is not one of the run's numbered steps"
    found = steps_of_run(run, depth=1 if location.trainer.levels_up else 0)
    peers = [other for other in found if other.step_folder.parent == run]
    later: set[Path] = set()
    for peer in reversed(peers):
        if len(later) == NEWEST_KEPT or peer.step_folder == step:
            break
        if _can_resume(peer):
            later.add(real_path(peer.step_folder))
    if len(later - {real_path(step)}) < NEWEST_KEPT:
        return f"it is among the newest {NEWEST_KEPT} steps in {run} that are whole and have their moments"
    if is_file(run / "latest") and read_line(run / "latest") == step.name:
        return f"{run / 'latest'} names it"
    states = [folder / "trainer_state.json" for folder in (*(peer.step_folder for peer in peers), run)]
    for state in [path for path in states if is_file(path)][-NEWEST_KEPT:]:
        if PurePath(str(read_json(state).get("best_model_checkpoint"))).name == step.name:
            return f"{state} names it as best_model_checkpoint"
    return None


def why_needed(location: Location) -> str | None:
    """Through links, the same files can be a step of other runs too."""
    targets = {real_path(paths[0]) for paths in RankFiles.find([location.tag]).paths.values()}
    tags = {target.parent for target in targets if target.parent.name == location.tag.name} - {location.tag}
    return next(filter(None, map(_why_in_its_run, (location, *map(location_of, sorted(tags))))), None)
