"""Plans a checkpoint without its optimizer moments, as copies of byte ranges: in a new folder, or in place."""

from __future__ import annotations

import os
from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.containers.torch_file import TorchFile
from zero2hf.containers.torch_writer import legacy_layout, zip_layout
from zero2hf.core.location import DEFAULT_OUTPUT, Location
from zero2hf.core.model import Model
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Stripping
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import CheckpointError, UsageError
from zero2hf.filesystems.files import (
    blaming,
    children_of,
    files_in,
    is_dir,
    is_file,
    is_plain_name,
    read_line,
    real_path,
    source_file,
    whole_file,
)
from zero2hf.formats.base import Target
from zero2hf.formats.deepspeed.read.moments import files_below, is_moment_file, storage_keys, without_moments
from zero2hf.formats.deepspeed.read.rank_files import FileKind, is_tag_folder, rank_file_kind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.source import DeepSpeedSource
from zero2hf.tensors import Storage, Stored

_POINTER = "latest"


def stripped_layout(file: TorchFile) -> FileLayout | None:
    """`None` for an optimizer file that has no moments."""
    if (root := without_moments(file)) is None:
        return None
    kept = {key: (length, Stored.of_bytes(file.storages[key])) for key, length in storage_keys(file, root).items()}
    with blaming(file.path):
        if file.saved_as is None:
            return legacy_layout(root, kept)
        return zip_layout(file.saved_as, root, {key: (key, content) for key, (_, content) in kept.items()})


def _copy_layout(file: TorchFile) -> FileLayout:
    """The file as it is, cut at its storages so that their CRCs are checked on the way."""
    storages, end = [], 0
    for storage in sorted(file.storages.values(), key=lambda storage: storage.offset):
        if storage.nbytes and storage.offset >= end:
            storages += [Storage(file.file, "a header", end, storage.offset - end), storage]
            end = storage.offset + storage.nbytes
    storages.append(Storage(file.file, "its directory", end, file.file.size - end))
    return FileLayout(file.file.size, (), [Placement(s.name, Stored.of_bytes(s), s.offset) for s in storages])


def swapped_moments(save: RankSet) -> list[Path]:
    return [path for folder in save.listing.folders for path in files_below(folder) if is_moment_file(path)]


def _whole_copy(path: Path) -> FileLayout:
    content = whole_file(path)
    return FileLayout(content.nbytes, (), [Placement(path.name, Stored.of_bytes(content), 0)])


def _other_files(location: Location, output: Path) -> list[Path]:
    """Everything of the step. An export inside it is no part of it, and neither is another save."""
    if location.trainer.levels_up:
        own = {location.tag.name, *location.siblings}
        others = [path for path in children_of(location.tag.parent) if path.name not in own and is_tag_folder(path)]
        skip = [real_path(path) for path in (output, location.step_folder / DEFAULT_OUTPUT, *others)]
        return list(files_in(location.step_folder, skip))
    beside = [path for path in children_of(location.tag.parent) if path.suffix not in (".pth", ".ckpt")]  # steps
    return [*filter(is_file, beside), *files_in(location.tag, [real_path(output)])]


class StripTarget(Target[Stripping]):
    """Without an `output`, it strips in place."""

    signs = (_POINTER,)
    is_exclusive = False
    compares_copies = False

    def plan(self, model: Model) -> Plan[Stripping]:
        raise AssertionError("a stripped checkpoint is never made from a model")

    def _open(self, location: Location) -> RankSet:
        """The moments hold the step counts, so this is the last chance to compare the ranks by them."""
        source = self.source if location == self.source.location else replace(self.source, location=location)
        assert isinstance(source, DeepSpeedSource)
        if not source.ranks.has_optimizers:
            kind = "is a universal checkpoint" if source.reader.universal else "has no *_optim_states.pt files"
            raise CheckpointError(f"{location.tag} {kind}, and strip works on ZeRO stages 1 to 3. Convert it instead.")
        source.reader.read(by_value=False)
        return source.ranks

    def rewrite(self) -> Plan[Stripping]:
        location = self.source.location
        siblings = () if self.output is None and self.source.options.tag else location.siblings
        tags = [location.tag, *map(location.tag.with_name, siblings)]
        saves = {tag: self._open(replace(location, tag=tag)) for tag in tags}
        files = [(slot, file) for save in saves.values() for slot, file in save.files.items()]
        optimizers = (file for slot, file in files if slot.kind is FileKind.OPTIMIZER)
        stripped = {file: layout for file in optimizers if (layout := stripped_layout(file))}
        swapped = [path for save in saves.values() for path in swapped_moments(save)]
        result = Stripping(
            checkpoint=location.tag,
            output_dir=self.output,
            bytes_before=sum(source_file(path).size for path in swapped) + sum(file.file.size for _, file in files),
            bytes_after=sum(stripped[file].size if file in stripped else file.file.size for _, file in files),
        )
        if self.output:
            return Plan([self._copy(self.output, saves, stripped, swapped)], result)

        # Every folder of ranks is listed, so that each is cleared of what a killed run left.
        by_folder: dict[Path, dict[str, FileLayout]] = {}
        for _, file in files:
            original = real_path(file.path)
            by_folder.setdefault(original.parent, {}).update(
                {original.name: stripped[file]} if file in stripped else {}
            )
        folders = [Folder(path, layouts) for path, layouts in by_folder.items()]
        folders += [Folder(path.parent, {}, stale=partial(list, [path.name])) for path in swapped]
        kept = storages_of(placement.tensor for layout in stripped.values() for placement in layout.placements)
        kept += [storage for _, file in files if file not in stripped for storage in file.storages.values()]
        return Plan(folders, result, in_place=kept)

    def _copy(
        self, output: Path, saves: Mapping[Path, RankSet], stripped: Mapping[TorchFile, FileLayout], swapped: list[Path]
    ) -> Folder:
        """The copy of the step, in an order in which no loader meets half of it."""
        location = self.source.location
        root = location.step_folder if location.trainer.levels_up else location.tag.parent
        tags = [tag.relative_to(root) for tag in saves]
        inputs = {real_path(file.path).parent for save in saves.values() for file in save.files.values()}
        inputs |= {real_path(folder) for save in saves.values() for folder in save.listing.folders}
        if inputs & {real_path(output / tag) for tag in (*tags, Path())}:
            raise UsageError(f"{output} is the checkpoint itself. Use --in-place, or choose another folder.")

        others = {str(path.relative_to(root)): path for path in _other_files(location, output)}
        masters: dict[str, FileLayout] = {}
        entries: dict[str, FileLayout] = {}
        for tag, save in zip(tags, saves.values(), strict=True):
            for folder in save.listing.folders[1:]:
                others |= {str(tag / path.relative_to(folder)): path for path in files_below(folder)}
            for slot, file in save.files.items():
                # Without the masters, the model files would pass for a save that has only 16-bit weights.
                ranks = masters if slot.kind is FileKind.OPTIMIZER else entries
                ranks[str(tag / file.path.name)] = stripped.get(file) or _copy_layout(file)
        copied = {
            name: _whole_copy(path)
            for name, path in others.items()
            if name not in masters and name not in entries and path not in swapped
        }

        pointer = str(location.tag.parent.relative_to(root) / _POINTER)
        if not location.siblings:
            copied[pointer] = FileLayout.of_bytes(os.fsencode(location.tag.name))
        named = read_line(output / pointer) if is_file(output / pointer) else ""
        if (
            is_plain_name(named)
            and named not in (tag.name for tag in tags)
            and is_dir((output / pointer).parent / named)
        ):
            copied.pop(pointer, None)  # it names another save, which training resumes from
        entries |= {name: copied.pop(name) for name in (pointer, location.trainer.finished) if name and name in copied}

        def stale() -> list[str]:
            ranks = [path for tag in tags for path in children_of(output / tag) if rank_file_kind(path.name)]
            ranks.sort(key=lambda path: rank_file_kind(path.name) is FileKind.OPTIMIZER)
            return [str(path.relative_to(output)) for path in ranks]

        return Folder(
            output, copied | masters | entries, list(entries), stale, is_expendable=lambda name: name == pointer
        )
