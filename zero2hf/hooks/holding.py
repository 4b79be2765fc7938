"""Keeps a step's files alive by hard links until it is converted, although its trainer deletes it."""

from __future__ import annotations

import uuid
from contextlib import ExitStack, suppress
from dataclasses import replace
from pathlib import Path
from typing import NamedTuple

from zero2hf.core.location import Location
from zero2hf.errors import Error
from zero2hf.filesystems.files import children_of, exists, files_in, is_file
from zero2hf.filesystems.local import hard_link, make_folder, remove_if_empty
from zero2hf.filesystems.writes import remove_tree
from zero2hf.sweeps.ledger import Ledger

MOST_HELD = 2  # deleted steps, whose space the trainer counts on having back
_WEIGHTS = (".safetensors", ".bin", ".pt", ".pth", ".ckpt")  # beside a step, they are no config of it


class Request(NamedTuple):
    """A step that the training process hands to the worker."""

    number: int
    models: list[Location]  # of one step
    stand_in: Path | None  # for the run, if the step is held there


class Holder(ExitStack):
    """Holds the steps that wait for a worker. A link is free while its step exists, so only deleted ones count."""

    def __init__(self, ledger: Ledger) -> None:
        super().__init__()
        owner = uuid.uuid4().hex
        ledger.clear_abandoned()
        self.enter_context(ledger.claim(owner))
        self._folder = ledger.holding_folder(owner)
        self.callback(remove_if_empty, self._folder.parent)
        self.callback(remove_tree, self._folder)
        self._held: list[tuple[Path, Path]] = []  # each step's folder and its stand-in for the run, oldest first

    def _make_room(self, only_last: bool) -> None:
        self._held = [(step, stand_in) for step, stand_in in self._held if exists(stand_in)]
        deleted = [stand_in for step, stand_in in self._held if not exists(step)]
        # The newest go, since the oldest is being converted.
        for stand_in in [stand_in for _, stand_in in self._held] if only_last else deleted[MOST_HELD:]:
            remove_tree(stand_in)

    def hold(self, location: Location, only_last: bool) -> Path | None:
        """Link a step into a folder that stands in for its run, which is returned. Whoever converts it removes that."""
        step, run = location.step_folder, location.step_folder.parent
        stand_in = self._folder / uuid.uuid4().hex
        self._make_room(only_last)
        with suppress(Error):
            make_folder(stand_in)
            beside = [path for path in children_of(run) if is_file(path) and path.suffix not in _WEIGHTS]
            if all(hard_link(path, stand_in / path.relative_to(run)) for path in (*files_in(step), *beside)):
                self._held.append((step, stand_in))
                return stand_in
        remove_tree(stand_in)
        return None


def held_location(location: Location, stand_in: Path) -> Location:
    """Where a held step is read. Nothing may be exported into it, as m4's adapter would be."""
    tag = stand_in / location.tag.relative_to(location.step_folder.parent)
    return replace(location, tag=tag, trainer=replace(location.trainer, adapter_output=None))
