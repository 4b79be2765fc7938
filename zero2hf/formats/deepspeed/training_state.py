"""All that resuming takes from a ZeRO step besides its weights, in a form that no world size or stage changes."""

from __future__ import annotations

from pathlib import Path
from typing import Any

from zero2hf.containers.pickles.records import as_attributes
from zero2hf.containers.torch_digest import digests
from zero2hf.core.location import Location
from zero2hf.filesystems.files import blaming, read_json
from zero2hf.formats.base import TrainingState
from zero2hf.formats.deepspeed import step_files
from zero2hf.formats.deepspeed.read.config import Config
from zero2hf.formats.deepspeed.read.optimizer import MASTERS, SavedOptimizer, key_name
from zero2hf.formats.deepspeed.read.rank_files import rank_file_kind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.read.states import LAYOUT_KEYS, PARAMETER_KEYS, version_of


def _add_optimizer(state: TrainingState, saved: SavedOptimizer, where: str) -> None:
    first, model = saved.first, saved.model
    values: dict[str, Any] = {
        f"the settings of parameter group {index}": group for index, group in enumerate(saved.settings)
    }
    if first.scaled_steps is not None:
        with blaming(first.file.path):
            values["the loss scaler"] = as_attributes(first.state["loss_scaler"])
    for group in saved.groups:
        values |= {f"'{key_name(key)}' of parameter group {group.index}": v for key, v in group.counters.items()}
        for expert_rank, share in enumerate(group.shares):
            place = where + f" on expert rank {expert_rank}" * (len(group.shares) > 1)
            for key in (key for key in share if key != MASTERS):
                state.tensors.update({f"{key_name(key)} of {name}{place}": t for name, t in share[key].items()})
    progress = {f"'{key}'": value for key, value in model.root.items() if key not in (*PARAMETER_KEYS, *LAYOUT_KEYS)}
    found = digests(values, first.file) | digests(progress, model.file)
    state.settings.update({what + where: value for what, value in found.items()})


def _add_files(state: TrainingState, location: Location) -> None:
    """Where each tag is a step, what lies beside it is the run's."""
    for name, path in step_files.every_file(location).items():
        if not path.is_relative_to(location.step_folder) or path.name == step_files.POINTER:
            continue
        if random := step_files.RANDOM_STATE.fullmatch(path.name):
            if not int(random["rank"] or 0):  # the only rank that every world size has
                state.files[str(Path(name).with_name(f"{random['stem']}_0{random['suffix']}"))] = path
        elif name == step_files.TRAINER_STATE:
            state.settings[name] = repr(sorted((read_json(path) | {"train_batch_size": None}).items()))
        elif not rank_file_kind(path.name):
            state.files[name if location.trainer.levels_up else str(path.relative_to(location.tag))] = path


def read_training_state(save: RankSet, location: Location) -> TrainingState:
    state, mp_size = TrainingState({}, {}, {}), save.count_mp_ranks()
    for mp_rank in range(mp_size):
        first = save.optimizers(mp_rank)[0]
        saved = SavedOptimizer(save, mp_rank, Config(first.config, version_of(first.release)))
        _add_optimizer(state, saved, f" on model-parallel rank {mp_rank}" * (mp_size > 1))
    state.settings["the step's other models"] = repr(sorted(location.siblings))
    _add_files(state, location)
    return state
