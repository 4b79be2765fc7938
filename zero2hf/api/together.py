"""`distributed=True`: what the functions that write share in order to run on many processes."""

from __future__ import annotations

from collections.abc import Callable
from dataclasses import replace
from pathlib import Path
from typing import TypeVar

from zero2hf.engine.writer import WriteFiles, write_files
from zero2hf.filesystems.files import PathLike, exists
from zero2hf.formats.deepspeed.read.rank_files import FileKind, RankFiles, Slot
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.runs.locate import locate, locate_also

Result = TypeVar("Result")


def _survey(path: PathLike, options: Options) -> tuple[list[Path], int]:
    """Trainers write configs from the first rank, so the process that sees that rank had best lead."""
    location = locate(path, options.tag, Notes(silent=True))
    if location.trainer.megatron:  # the leader must see all its files, so there is nothing to mount
        return [], 0
    folders = [location.tag, *(locate_also(folder, location) for folder in options.also)]
    slots = RankFiles.find(folders).paths
    has_first = any(Slot(kind) in slots for kind in (FileKind.OPTIMIZER, FileKind.RANK_MODEL))
    configs = (folder / "config.json" for folder in location.folders(location.trainer.config))
    return folders, has_first + 2 * any(map(exists, configs))


def alone_or_together(work: Callable[[Options, WriteFiles], Result], path: PathLike, options: Options) -> Result:
    """Run `work` once. Under a launcher, every process calls this and gets its result."""
    if not options.distributed:
        return work(options, write_files)
    from zero2hf.engine.distributed.team import Team, run_together

    def lead(team: Team) -> Result:
        return work(replace(options, also=(*options.also, *map(str, team.remote_folders))), team.write_files)

    return run_together(lead, lambda: _survey(path, options), options.num_proc)
