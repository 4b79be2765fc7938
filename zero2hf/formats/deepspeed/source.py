"""DeepSpeed's checkpoints as a source."""

from __future__ import annotations

from collections.abc import Iterable, Sequence
from contextlib import suppress
from dataclasses import replace
from functools import cached_property, lru_cache
from itertools import chain
from pathlib import Path

from zero2hf.containers.bundle import Bundle
from zero2hf.containers.read_ahead import READS_IN_FLIGHT
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.containers.zip_reader import Templates
from zero2hf.core.model import Model
from zero2hf.core.results import Inspection
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError, Faults
from zero2hf.filesystems.buckets.paths import parse_url
from zero2hf.filesystems.files import modified_ns, whole_file
from zero2hf.formats.base import Named, Source, TrainingState
from zero2hf.formats.deepspeed.read.moments import bytes_by_use, files_below, is_moment_file, without_moments
from zero2hf.formats.deepspeed.read.rank_files import FileKind, RankFiles, Slot, is_tag_folder, rank_file_kind
from zero2hf.formats.deepspeed.read.rank_set import RankSet, open_rank_set
from zero2hf.formats.deepspeed.read.reader import DeepSpeedCheckpoint, DeepSpeedReader
from zero2hf.formats.deepspeed.read.states import ModelState
from zero2hf.models.build import ModelBuilder
from zero2hf.models.hints import Hints, read_hints
from zero2hf.models.training_names import clean_names
from zero2hf.options import ModelOptions
from zero2hf.tensors import SourceFile, Storage
from zero2hf.text import count


@lru_cache(maxsize=4096)
def _step_in(path: Path, modified_ns: int) -> int | None:
    """The step in a model file. `modified_ns` only keys the cache."""
    return ModelState(read_torch_file(path)).step


def _other_members(files: Sequence[TorchFile], known: Iterable[Storage], faults: Faults) -> list[Storage]:
    """The zip members that hold bytes and are not among `known`, alone or in a bundle."""
    offsets: dict[SourceFile, list[Sequence[int]]] = {}
    for storage in known:
        starts = storage.offsets if isinstance(storage, Bundle) else [storage.offset]
        offsets.setdefault(storage.file, []).append(starts)
    templates: Templates = {}

    def others_of(file: TorchFile) -> list[Storage] | CheckpointError:
        if not file.is_lazy:
            return [*file.storages.values(), *file.records.values()]
        try:
            extents = file.extents(templates)
        except CheckpointError as fault:
            return fault
        seen = set(chain.from_iterable(offsets.get(file.file, ())))
        return [
            Storage(file.file, f"{file.saved_as}/{name}", offset, nbytes, crc)
            for name, (offset, nbytes, crc) in extents.items()
            if nbytes and offset not in seen
        ]

    found = map_in_order(others_of, files, READS_IN_FLIGHT)
    faults.add(fault for fault in found if isinstance(fault, CheckpointError))
    return [member for members in found if isinstance(members, list) for member in members]


class DeepSpeedSource(Source[DeepSpeedCheckpoint]):
    """One tag folder, with those of other nodes."""

    pointers = ("latest", "latest_universal")

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return is_tag_folder(folder)

    @classmethod
    def is_part(cls, path: Path) -> bool:
        return rank_file_kind(path.name) is not None

    @classmethod
    def stored_step(cls, folder: Path) -> int | None:
        listing = RankFiles.find([folder])
        for slot in listing.slots(FileKind.MODEL) or listing.slots(FileKind.RANK_MODEL):
            path = listing.paths[slot][0]
            return _step_in(path, modified_ns(path)) or 0
        return None

    def shared_folders(self) -> list[Path]:
        """Besides its ranks, each node has its random states, and its ranks of the step's other models."""
        tag = self.location.tag
        in_step = [tag.parent, *map(tag.with_name, self.location.siblings)] if self.location.trainer.levels_up else []
        return [*self.tag_folders, *in_step]

    @property
    def _added_folders(self) -> list[Path]:
        added = (parse_url(folder) or Path(folder) for folder in self.options.also)
        return [folder for folder in added if folder.name not in self.location.siblings]

    @cached_property
    def tag_folders(self) -> list[Path]:
        """Its own, and those that `--also` or other nodes add."""
        tag = self.location.tag
        return [tag, *(folder for folder in self._added_folders if folder.name == tag.name or is_tag_folder(folder))]

    def other_step_folders(self) -> list[Path]:
        """The trainer's folder around the tag on other nodes' disks."""
        if not self.location.trainer.levels_up:
            return []
        around = [folder.parent for folder in self.tag_folders[1:] if folder.name == self.location.tag.name]
        return list(dict.fromkeys([*around, *(each for each in self._added_folders if each not in self.tag_folders)]))

    def sibling(self, name: str) -> DeepSpeedSource:
        """Another model of the same step."""
        tag, names = self.location.tag, {*self.location.siblings, self.location.tag.name} - {name}
        location = replace(self.location, tag=tag.with_name(name), siblings=tuple(sorted(names)))
        also = tuple(str(folder.with_name(name)) for folder in self.tag_folders[1:])
        return replace(self, location=location, options=replace(self.options, also=also))

    def holds_first_rank(self) -> bool:
        slots = RankFiles.find(self.tag_folders).paths
        return any(Slot(kind) in slots for kind in (FileKind.OPTIMIZER, FileKind.RANK_MODEL))

    @cached_property
    def _ranks_and_faults(self) -> tuple[RankSet, list[CheckpointError]]:
        found: list[CheckpointError] = []
        listing = RankFiles.find(self.tag_folders)
        if not self.faults.collects:
            return open_rank_set(listing, self.threads, self.options.weights != "module"), found
        ranks = RankSet(listing, self.threads, found)
        found.sort(key=str)
        self.faults.add(found)
        return ranks, found

    @property
    def ranks(self) -> RankSet:
        return self._ranks_and_faults[0]

    @cached_property
    def reader(self) -> DeepSpeedReader:
        ranks, faults = self._ranks_and_faults
        if faults:
            raise faults[0]
        return DeepSpeedReader(self.location, ranks, self.threads, self.notes)

    @cached_property
    def hints(self) -> Hints:
        return read_hints(self.location, self.reader.first.root)

    def read(self) -> DeepSpeedCheckpoint:
        builder = ModelBuilder(self.location, self.hints, self.model_options, self.notes)
        # To check a save's bytes, shards need not be joined, and so no config is needed.
        shape_of = None if self.faults.collects else builder.shape_of
        which = self.options.weights  # naming them says which side to trust
        return self.reader.read(use_masters=which != "module", shape_of=shape_of, cross_check=which is None)

    def _require_masters(self, checkpoint: DeepSpeedCheckpoint) -> None:
        if checkpoint.masters_lost and self.options.weights != "module":
            raise self.ranks.listing.missing("all *_optim_states.pt files, and with them the master weights")

    def check_structure(self) -> None:
        self._require_masters(self.checkpoint)

    def other_storages(self) -> list[Storage]:
        files, known = list(self.ranks.files.values()), []
        with suppress(CheckpointError):  # it has been reported, and the other files still have their CRCs
            files, known = list(self.checkpoint.torch_files), storages_of(self.checkpoint.tensors.values())
        seen = {file.path for file in files} | {storage.file.path for storage in known}
        loose = []
        below = chain.from_iterable(map(files_below, self.ranks.listing.folders))
        for path in (path for path in below if path not in seen):
            with self.faults.noting():
                if path.suffix == ".pt":
                    files.append(read_torch_file(path))
                else:
                    loose.append(whole_file(path))
        return loose + _other_members(files, known, self.faults)

    def holds_optimizer(self) -> bool:
        optimizers = [file for slot, file in self.ranks.files.items() if slot.kind is FileKind.OPTIMIZER]
        if optimizers:  # moments on NVMe are of no use without the counts and settings in every rank's file
            return all(without_moments(file) is not None for file in optimizers)
        return any(map(is_moment_file, files_below(self.location.tag)))

    def training_state(self) -> TrainingState | None:
        from zero2hf.formats.deepspeed.read.optimizer import NotDivisible  # only `verify` needs these
        from zero2hf.formats.deepspeed.training_state import read_training_state

        if self.ranks.has_optimizers and self.reader.first.groups and self.holds_optimizer():
            with suppress(NotDivisible):
                return read_training_state(self.ranks, self.location)
        return None

    def native_pair(self, other: Source[DeepSpeedCheckpoint]) -> tuple[Named, Named]:
        """Excluding frozen weights leaves the second name of a tied one, and below stage 3 with its values."""
        ours, theirs = super().native_pair(other)
        for named, checkpoint in ((ours, other.checkpoint), (theirs, self.checkpoint)):
            for name, weight in clean_names(checkpoint.weights).items():
                if checkpoint.frozen_excluded and weight.tensor is None:
                    named.pop(name, None)
        return ours, theirs

    def to_model(self, options: ModelOptions) -> Model:
        """Where masters are lacking, the 16-bit copy stands in only if rounding them would give just that."""
        checkpoint, tag, which = self.checkpoint, self.location.tag, self.options.weights
        dtype = options.dtype or self.location.trainer.dtype
        needs_masters = which == "masters" or (which is None and dtype not in (None, checkpoint.precision))
        if checkpoint.unnamed_masters and needs_masters:
            raise CheckpointError(
                f"{tag} is stage 0, which saves masters without names, and neither values nor order identify "
                f"{count(checkpoint.unnamed_masters, 'master')}. Pass --weights module for the 16-bit copy."
            )
        if checkpoint.masters_lost and which != "module":
            problem = f"{tag} has no *_optim_states.pt files, which hold the master weights"
            if needs_masters:
                raise CheckpointError(f"{problem}. Restore them, or pass --weights module for the 16-bit copy.")
            self.notes.warn(f"{problem}. The {checkpoint.precision} copy that training used is exported.")
        return super().to_model(options)

    def describe(self, report: Inspection) -> tuple[Inspection, list[str]]:
        report = replace(report, format="DeepSpeed")
        needs: list[str] = []
        with self.faults.noting():
            ranks = self.ranks
            sizes = bytes_by_use(ranks.files.items(), self.location.tag)
            report = replace(report, sizes=sizes, stage=ranks.optimizer_stage)
            if ranks.has_first_model:
                first = ranks.model(0)
                report = replace(report, release=first.release, step=first.step, ranks=ranks.count_ranks(0))
            checkpoint = self.reader.read(by_value=False)
            report = replace(report, format=checkpoint.format, stage=checkpoint.stage, ranks=checkpoint.ranks)
            report, needs = self.describe_weights(report, checkpoint)
            self._require_masters(checkpoint)
        return report, needs
