"""The names of Megatron's files and folders."""

from __future__ import annotations

import re
from pathlib import Path

from zero2hf.core.parallel import Layout
from zero2hf.filesystems.files import damaged, exists, is_dir, list_folder, read_line

TRACKER = "latest_checkpointed_iteration.txt"
RELEASE = "release"
BACKENDS = "metadata.json"
COMMON = "common.pt"
RANK_FILE = "model_optim_rng.pt"
RANK_FOLDER = re.compile(r"mp_rank_\d{2,5}(_\d{3,5}){0,2}")


def rank_folder(layout: Layout, tp_rank: int, stage: int, ep_rank: int) -> str:
    return f"mp_rank_{tp_rank:02}" + f"_{stage:03}" * (layout.pp > 1) + f"_{ep_rank:03}" * (layout.ep > 1)


def rank_folders(folder: Path) -> list[str]:
    return list(filter(RANK_FOLDER.fullmatch, list_folder(folder)))


def is_iteration(folder: Path) -> bool:
    """Also true of one that has lost files or is being saved, so that the reader can say which."""
    if not is_dir(folder):
        return False
    names = set(list_folder(folder))
    if COMMON in names or any(map(RANK_FOLDER.fullmatch, names)):
        return True
    expected = BACKENDS in names or exists(folder.parent / TRACKER)
    return expected and (exists(folder / ".metadata") or any(name.endswith(".distcp") for name in names))


def tracked(tracker: Path) -> str:
    """The name of the folder that a tracker file selects."""
    text = read_line(tracker)
    if text != RELEASE and not re.fullmatch(r"[0-9]{1,18}", text):
        raise damaged(tracker, f"it holds neither an iteration nor '{RELEASE}'")
    return iteration_folder(None if text == RELEASE else int(text))


def iteration_folder(iteration: int | None) -> str:
    return RELEASE if iteration is None else f"iter_{iteration:07}"
