"""The trainer's files around the ranks. Nearly all are copied; these few depend on the world size."""

from __future__ import annotations

import json
import re
from collections.abc import Mapping, Sequence
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.filesystems.files import read_json
from zero2hf.formats.deepspeed.step_files import RANDOM_STATE, TRAINER_STATE, whole_copy


def _random_states(found: Sequence[tuple[re.Match[str], Path]], world_size: int) -> dict[str, Path]:
    """The file that each new rank gets: its own if it had one, and otherwise those of the others in turn."""
    kinds: dict[tuple[str, str], dict[int, Path]] = {}
    for match, path in found:
        kinds.setdefault((match["stem"], match["suffix"]), {}).setdefault(int(match["rank"] or 0), path)
    files = {}
    for (stem, suffix), saved in kinds.items():
        in_turn = [saved[rank] for rank in sorted(saved)]
        for rank in range(world_size):
            number = "" if (stem, world_size) == ("rng_state", 1) else f"_{rank}"
            files[f"{stem}{number}{suffix}"] = saved.get(rank) or in_turn[rank % len(in_turn)]
    return files


def _trainer_state(path: Path, micro_batch: int | None) -> FileLayout:
    """transformers 4 resumes with the micro-batch in this file, whatever its arguments say."""
    state = read_json(path)
    if not micro_batch or state.get("train_batch_size") in (None, micro_batch):
        return whole_copy(path)
    return FileLayout.of_bytes(f"{json.dumps(state | {'train_batch_size': micro_batch}, indent=2)}\n".encode())


def trainer_files(
    files: Mapping[str, Path], beside: Path, world_size: int, micro_batch: int | None
) -> dict[str, FileLayout]:
    """What becomes of a step's `files`. `beside` is the place of the tags in it."""
    layouts, of_ranks = {}, []
    for name, path in files.items():
        if Path(name).parent == beside and (match := RANDOM_STATE.fullmatch(path.name)):
            of_ranks.append((match, path))
        else:
            layouts[name] = _trainer_state(path, micro_batch) if name == TRAINER_STATE else whole_copy(path)
    return layouts | {
        str(beside / name): whole_copy(path) for name, path in _random_states(of_ranks, world_size).items()
    }
