"""`sweep --delete-checkpoints`: which files of a verified step may go, and their removal."""

from __future__ import annotations

import hashlib
import json
import os
import re
from collections.abc import Collection, Iterator, Sequence
from contextlib import suppress
from pathlib import Path
from typing import Any

from zero2hf.containers import dcp, hf_weights
from zero2hf.core import side_files
from zero2hf.core.location import Location
from zero2hf.errors import BusyError, CheckpointError, Faults
from zero2hf.filesystems.files import (
    children_of,
    files_in,
    is_file,
    read_json,
    read_small,
    real_path,
    relative_to_output,
    stat_of,
)
from zero2hf.filesystems.local import make_folder, remove_if_empty
from zero2hf.filesystems.writes import remove, write_text
from zero2hf.formats.base import Source
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.compare import Comparison
from zero2hf.pipeline.load import open_source
from zero2hf.push import card
from zero2hf.runs.locate import export_at
from zero2hf.sweeps.keep import changed_file, files_to_remove
from zero2hf.sweeps.ledger import Ledger
from zero2hf.sweeps.removal import lies_in, recorded_files, remove_files
from zero2hf.sweeps.step import Step

_JOURNALS = "deleting"
# What trainers save in order to resume, relative to the step or to its tag. None of it is a model.
_TRAINING_STATE = re.compile(
    r"(accelerator_state/)?(latest|zero_to_\w+\.py|(random_states|sampler|dl_state_dict)[_\d]*\.(pkl|bin))"
    r"|trainer_state\.json|training_args\.bin|finished-saving|(scheduler|scaler)[_\d]*\.(pt|bin)"
    r"|rng_state[_\d]*\.pth|optimizer[_\d]*(rank\d+)?\.(pt|bin)|(optim|extra_state)_world_size_\d+_rank_\d+\.pt"
    r"|optim(izer)?[_\d]*/[^/]*(\.distcp|\.metadata)|mp_rank_[_\d]+/(model_optim_rng|distrib_optim)\.pt"
    r"|offloaded_tensors/.*\.swp|fsdp_config\.json"
)
_BESIDE_DCP = (dcp.NAME, "metadata.json", "common.pt", "meta.pt")  # elsewhere such names may be the user's


def _is_copy(location: Location, folder: Path, options: Options) -> bool:
    """Whether the weights that the trainer gathered in `folder` are hollow, or those of the rank files."""
    paths = [path for path in children_of(folder) if hf_weights.is_weights_name(path.name)]
    if all(map(hf_weights.is_hollow, paths)):
        return True
    comparison = Comparison(Faults(collects=True), Notes(silent=True), options.general)
    with comparison.faults.noting():
        if gathered := export_at(folder):
            first, second = comparison.open(location, gathered, options), comparison.open(gathered, location, options)
            return not comparison.differences(first, second, [], False) and not comparison.faults.found
    return False


def _agree(name: str, folder: Path, export: Path) -> bool:
    return not side_files.differences(name, read_small(export / name), read_small(folder / name), strict=False)


def _beside_the_ranks(source: Source[Any], export: Path, options: Options) -> Iterator[Path]:
    """The model's other files, as far as the export has them too."""
    location, trainer, exported = source.location, source.location.trainer, recorded_files(export)
    for folder in location.folders((".", *trainer.config, *trainer.tokenizer, *trainer.adapter)):
        if folder.is_relative_to(location.step_folder) and (
            not source.from_training or _is_copy(location, folder, options)
        ):
            for path in files_in(folder):
                name = str(path.relative_to(folder))
                is_gathered = source.from_training and hf_weights.is_weights_name(name)
                is_kept = (
                    export / name in exported and not hf_weights.is_weights_name(name) and _agree(name, folder, export)
                )
                if is_gathered or is_kept or name == CONFIG_NAME:
                    yield path
            with suppress(CheckpointError):
                if (found := card.Card.in_folder(folder)) and not found.is_written:
                    yield folder / card.NAME


def accounted_for(location: Location, export: Path, options: Options) -> set[Path]:
    """The files of a step that `verify` has vouched for, and those that serve only to resume from it."""
    source = open_source(location, options, Notes(silent=True))
    known = {file.path for file in source.checkpoint.files}
    if not source.from_training and (index := hf_weights.find_entry(location.tag, hf_weights.MODEL_ENTRIES)):
        known.add(index)
    if is_file(location.tag / dcp.NAME):
        known.update(map(location.tag.joinpath, _BESIDE_DCP))
    for path in files_in(location.step_folder):
        names = (str(path.relative_to(root)) for root in (location.step_folder, location.tag) if root in path.parents)
        if (path.parent == location.tag and source.is_part(path)) or any(map(_TRAINING_STATE.fullmatch, names)):
            known.add(path)
    known.update(_beside_the_ranks(source, export, options))
    links = location.output_in_step
    if links and export == location.default_output and not changed_file(links, options.general.num_proc):
        known.update(files_to_remove(links))
    return known


def _stamp(path: Path) -> list[int] | None:
    status = stat_of(path, follow_links=False)
    return status and [status.st_size, status.st_mtime_ns]


def _journal_of(step: Path, ledger: Ledger) -> Path:
    place = relative_to_output(real_path(step), real_path(ledger.folder))
    return ledger.folder / _JOURNALS / f"{hashlib.sha256(os.fsencode(place)).hexdigest()[:32]}.json"


def delete_step(step: Step, known: Collection[Path], ledger: Ledger) -> list[str]:
    """Remove the `known` files, and return the others. A journal lets the next sweep finish if this one is killed."""
    folder, finished = step.location.step_folder, step.location.trainer.finished
    present = list(files_in(folder))
    going = [path for path in present if path in known and lies_in(path, folder)]
    going.sort(key=lambda path: path != folder / (finished or ""))  # the step is not to look finished meanwhile
    journal = _journal_of(folder, ledger)
    make_folder(journal.parent)
    name = str(folder.relative_to(step.run))
    write_text(journal, json.dumps({"step": name, "files": {str(p.relative_to(folder)): _stamp(p) for p in going}}))
    _carry_out(journal, going, folder)
    return [str(path.relative_to(folder)) for path in present if path not in going]


def _carry_out(journal: Path, paths: Sequence[Path], folder: Path) -> None:
    remove_files(paths, folder, folder)
    remove(journal)
    remove_if_empty(journal.parent)


def finish_deletions(run: Path, ledger: Ledger) -> bool:
    """Of the steps whose deletion was cut short, unless they have been saved anew. False if there was none."""
    journals = children_of(ledger.folder / _JOURNALS)
    for journal in journals:
        with suppress(CheckpointError, BusyError, LookupError, AttributeError):  # a torn journal has begun nothing
            content = read_json(journal)
            name = str(content["step"])
            if journal != _journal_of(folder := run / name, ledger) or ".." in Path(name).parts:
                continue  # several runs may share a ledger
            with ledger.claim(name):
                left = [path for path in files_in(folder) if lies_in(path, folder)]
                stamps = {path: content["files"].get(str(path.relative_to(folder))) for path in left}
                going = [path for path, stamp in stamps.items() if stamp]
                _carry_out(journal, going if all(stamps[path] == _stamp(path) for path in going) else [], folder)
    return bool(journals)
