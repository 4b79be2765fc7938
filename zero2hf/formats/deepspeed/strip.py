"""Plans a checkpoint without its optimizer moments, as copies of byte ranges: in a new folder, or in place."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import replace
from functools import partial
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.torch_file import TorchFile
from zero2hf.containers.torch_writer import legacy_layout, zip_layout
from zero2hf.core.location import Location
from zero2hf.core.model import Model
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Stripping
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import CheckpointError, UsageError
from zero2hf.filesystems.files import (
    blaming,
    is_dir,
    is_file,
    is_plain_name,
    read_line,
    real_path,
    source_file,
)
from zero2hf.formats.base import Target
from zero2hf.formats.deepspeed import step_files
from zero2hf.formats.deepspeed.read.moments import files_below, is_moment_file, storage_keys, without_moments
from zero2hf.formats.deepspeed.read.rank_files import FileKind
from zero2hf.formats.deepspeed.read.rank_set import RankSet
from zero2hf.formats.deepspeed.source import DeepSpeedSource
from zero2hf.tensors import Stored


def stripped_layout(file: TorchFile) -> FileLayout | None:
    """`None` for an optimizer file that has no moments."""
    if (root := without_moments(file)) is None:
        return None
    kept = {key: (length, Stored.of_bytes(file.storages[key])) for key, length in storage_keys(file, root).items()}
    with blaming(file.path):
        if file.saved_as is None:
            return legacy_layout(root, kept)
        return zip_layout(file.saved_as, root, {key: (key, content) for key, (_, content) in kept.items()})


def swapped_moments(save: RankSet) -> list[Path]:
    return [path for folder in save.listing.folders for path in files_below(folder) if is_moment_file(path)]


class StripTarget(Target[Stripping]):
    """Without an `output`, it strips in place."""

    signs = (step_files.POINTER,)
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
        location = self.source.location
        if step_files.is_the_source(output, location, saves):
            raise UsageError(f"{output} is the checkpoint itself. Use --in-place, or choose another folder.")

        tags = [tag.relative_to(step_files.root_of(location)) for tag in saves]
        others = step_files.step_files(location, [output, *step_files.other_saves(location)])
        ranks: dict[str, FileLayout] = {}
        for tag, save in zip(tags, saves.values(), strict=True):
            for folder in save.listing.folders[1:]:
                others |= {str(tag / path.relative_to(folder)): path for path in files_below(folder)}
            for file in save.files.values():
                ranks[str(tag / file.path.name)] = stripped.get(file) or step_files.checked_copy(file)
        unchanged = {name: path for name, path in others.items() if name not in ranks and path not in swapped}
        copied = step_files.with_pointer(
            location, {name: step_files.whole_copy(path) for name, path in unchanged.items()}
        )

        pointer = step_files.pointer_of(location)
        named = read_line(output / pointer) if is_file(output / pointer) else ""
        if (
            is_plain_name(named)
            and named not in (tag.name for tag in tags)
            and is_dir((output / pointer).parent / named)
        ):
            copied.pop(pointer, None)  # it names another save, which training resumes from
        return step_files.copy_of_step(location, output, ranks, copied, expendable=[pointer])
