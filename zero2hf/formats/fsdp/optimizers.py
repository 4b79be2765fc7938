"""The optimizer state that trainers save beside the weights."""

from __future__ import annotations

import re
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from zero2hf.containers import dcp
from zero2hf.core.location import Location
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import children_of, is_dir
from zero2hf.formats.fsdp.distcp import optimizer_keys_in, read_tables
from zero2hf.formats.fsdp.folders import DISTCP, OPTIMIZER_FILE, OPTIMIZER_FOLDER, RANK_METADATA, Listing
from zero2hf.text import some


@dataclass(frozen=True)
class OptimizerFiles:
    """The files and DCP folders of one step that hold nothing but optimizer state, by their names."""

    files: list[Path]
    folders: list[Listing]

    @staticmethod
    def find(location: Location, also: Sequence[Path]) -> OptimizerFiles:
        tags = [location.tag, *also]
        steps = [tag.parent for tag in tags] if location.trainer.levels_up else []
        paths = [path for folder in dict.fromkeys((*tags, *steps)) for path in children_of(folder)]
        by_name: dict[str, list[Path]] = {}
        for path in paths:
            if OPTIMIZER_FOLDER.fullmatch(path.name) and is_dir(path):
                by_name.setdefault(path.name, []).append(path)
        folders = [listing for listing in map(Listing.of, by_name.values()) if _dcp_files(listing)]
        return OptimizerFiles([path for path in paths if OPTIMIZER_FILE.fullmatch(path.name)], folders)

    @property
    def paths(self) -> list[Path]:
        return [*self.files, *(path for listing in self.folders for path in _dcp_files(listing))]

    def keys(self) -> set[str]:
        return {key for listing in self.folders for key in optimizer_keys_in(read_tables(listing).values())}

    def require_all_ranks(self, ranks: int) -> None:
        """A file for one rank calls for the same file of every other."""
        names = {path.name for path in self.files}
        for path in self.files:
            if match := re.fullmatch(r"(.*rank_?)\d+(\.\w+)", path.name):
                if absent := [name for rank in range(ranks) if (name := f"{match[1]}{rank}{match[2]}") not in names]:
                    raise Listing(path.parent, {}).missing(absent)
                return

    def require_nothing_else(self) -> None:
        """For whoever is to delete them. A folder without metadata is what an interrupted deletion left."""
        for listing in self.folders:
            if dcp.NAME in listing.paths or "__0.metadata" in listing.paths:
                tables = read_tables(listing).values()
                if others := sorted({key for table in tables for key in table.tensors} - optimizer_keys_in(tables)):
                    raise CheckpointError(
                        f"{listing.folder} holds {some(others)} besides an optimizer's state. "
                        "Delete that folder yourself if you need none of it."
                    )


def _dcp_files(listing: Listing) -> list[Path]:
    """The metadata comes first, since without it nothing takes the rest for a save."""
    table = [listing.paths[dcp.NAME]] if dcp.NAME in listing.paths else []
    return [*table, *sorted(listing.named(RANK_METADATA)), *listing.named(DISTCP)]
