"""Recognises a ModelScope checkpoint, whose rank files are named like DeepSpeed's."""

from __future__ import annotations

import re
from contextlib import suppress
from pathlib import Path

from zero2hf.containers.pickles.records import as_mapping
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, exists, is_dir, list_folder

SUBFOLDER = "model"
CONFIGURATION = "configuration.json"
RANK_FILE = re.compile(r"mp_rank_(\d{2,5})_model_states\.pt")
PATTERNS = ("mp_rank_*_model_states.pt", f"{SUBFOLDER}/mp_rank_*_model_states.pt")
WRAPPER = "module"


def rank_file(rank: int) -> str:
    return f"mp_rank_{rank:02}_model_states.pt"


def root_of(ranks: Path) -> Path:
    """The folder that has the configs, given the one that has the rank files."""
    return ranks.parent if ranks.name == SUBFOLDER and not exists(ranks / CONFIGURATION) else ranks


def holds_modelscope(folder: Path) -> bool:
    if not is_dir(folder) or any(exists(near / "latest") for near in (folder, folder.parent)):
        return False
    names = list_folder(folder)
    files = list(filter(RANK_FILE.fullmatch, names))
    if not files or any(name.endswith("_optim_states.pt") for name in names):
        return False
    if exists(root_of(folder) / CONFIGURATION):
        return True
    # ModelScope's converter writes the rank files alone.
    with suppress(CheckpointError), blaming(folder):
        root = as_mapping(read_torch_file(folder / files[0]).root)
        return "language_model.encoder.final_layernorm.weight" in as_mapping(root.get(WRAPPER, root))
    return False
