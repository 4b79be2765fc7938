"""All the files of one tag, read and checked to be one save."""

from __future__ import annotations

from collections import Counter
from collections.abc import Hashable, Iterator, Sequence
from contextlib import contextmanager

from zero2hf.containers.pickles.cache import PickleCache, PrefixCache
from zero2hf.containers.pickles.records import as_mapping, scalar
from zero2hf.containers.read_ahead import READS_IN_FLIGHT
from zero2hf.containers.torch_file import STORAGE_FOLDER, TorchFile, read_torch_file
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read.consistency import MIXED, SHARED_FACTS, require_agreement, require_same_run
from zero2hf.formats.deepspeed.read.rank_files import FileKind, RankFiles, Slot, slot_of
from zero2hf.formats.deepspeed.read.states import ModelState, OptimizerState
from zero2hf.text import some


def _require_own_name(file: TorchFile) -> None:
    if slot_of(file.saved_as or "") not in (None, slot_of(file.path.stem)):
        raise CheckpointError(
            f"{file.path} was saved as {file.saved_as}.pt, so files were swapped or renamed. "
            "Give each its own name back."
        )


def _step(file: TorchFile) -> Hashable:
    with blaming(file.path):
        return scalar(as_mapping(file.root).get("global_steps"))


def _content(file: TorchFile) -> Hashable:
    return tuple(extent[1:] for name, extent in file.extents().items() if name.startswith(STORAGE_FOLDER))


class RankSet:
    """The parsed files of one tag. Given a list of `faults`, it adds to that and goes on with the sound ones."""

    def __init__(self, listing: RankFiles, threads: int, faults: list[CheckpointError] | None = None) -> None:
        self.listing, self._faults, self._cache = listing, faults, PickleCache()
        # Stage 3's model files differ in their GPU and in the client's state, which comes last.
        self._rank_cache = PrefixCache(first_own="global_steps")
        self.threads = max(threads, READS_IN_FLIGHT)
        self._optimizers: dict[Slot, OptimizerState] = {}
        self._models: dict[int, ModelState] = {}
        copies = dict(zip(listing.paths, map_in_order(self._read_slot, listing.paths, self.threads), strict=True))
        self.files = {slot: files[0] for slot, files in copies.items() if files}
        self._optimizers = {slot: self._optimizers[slot] for slot in self.files if slot in self._optimizers}
        states = list(self._optimizers.values())
        for what, fact in SHARED_FACTS.items():
            with self._checking():
                require_agreement(what, ((state.file.path, fact(state)) for state in states))
        self.model_kind = FileKind.RANK_MODEL if listing.slots(FileKind.RANK_MODEL) else FileKind.MODEL
        with self._checking():
            self._require_one_stage(states)
        with self._checking():
            models = (file for slot in listing.slots(self.model_kind) for file in copies[slot])
            require_agreement("the step", ((file.path, _step(file)) for file in models))
        for mp_rank in sorted({slot.mp_rank for slot in listing.paths if slot.kind is not FileKind.LAYER}):
            with self._checking():
                if states:
                    listing.require(FileKind.OPTIMIZER, mp_rank, self.count_ranks(mp_rank))
            with self._checking():
                self._require_models(mp_rank)

    @contextmanager
    def _checking(self) -> Iterator[None]:
        try:
            yield
        except CheckpointError as fault:
            if self._faults is None:
                raise
            self._faults.append(fault)

    def _read_slot(self, slot: Slot) -> list[TorchFile]:
        """The file of a slot, from each folder that has it."""
        files, repeats = [], slot.kind is FileKind.RANK_MODEL
        for path in self.listing.paths[slot]:
            with self._checking():
                files.append(read_torch_file(path, self._rank_cache if repeats else self._cache, lazily=repeats))
                _require_own_name(files[-1])
        with self._checking():
            if slot.kind is not FileKind.MODEL:  # each node writes its own model file
                contents = ((file.path, _content(file)) for file in files)
                require_agreement("their content", contents if len(files) > 1 else (), show=False)
            if files and slot.kind is FileKind.OPTIMIZER:
                self._optimizers[slot] = OptimizerState(files[0])
        return files

    def _require_models(self, mp_rank: int) -> None:
        self.listing.require(
            self.model_kind, mp_rank, self.count_ranks(mp_rank) if self.model_kind is FileKind.RANK_MODEL else 1
        )

    def _require_one_stage(self, states: Sequence[OptimizerState]) -> None:
        expected = self.model_kind
        if states:
            expected = FileKind.RANK_MODEL if states[0].stage == 3 else FileKind.MODEL
        other = FileKind.MODEL if expected is FileKind.RANK_MODEL else FileKind.RANK_MODEL
        if foreign := [self.files[slot].path for slot in self.listing.slots(other)]:
            raise CheckpointError(f"{some(foreign)} is from another ZeRO stage than the files beside it. {MIXED}")
        self.model_kind = expected

    @property
    def has_optimizers(self) -> bool:
        return bool(self._optimizers)

    @property
    def has_first_model(self) -> bool:
        return Slot(self.model_kind) in self.files

    @property
    def optimizer_stage(self) -> int | None:
        return next((state.stage for state in self._optimizers.values()), None)

    def count_mp_ranks(self) -> int:
        """How many tensor or pipeline ranks there are."""
        claimed = self.model(0).mp_size
        if self.listing.ulysses and claimed > 1:  # so many are gone that the rest only looked like Ulysses
            raise self.listing.missing(f"files of each of its {claimed} model-parallel ranks")
        for slot, file in self.files.items():
            if slot.mp_rank >= claimed:
                raise CheckpointError(f"{file.path} is beyond the {claimed} model-parallel ranks of its save. {MIXED}")
        return claimed

    def model(self, mp_rank: int) -> ModelState:
        if mp_rank not in self._models:
            slot = Slot(self.model_kind, mp_rank)
            if slot not in self.files:
                self._require_models(mp_rank)
            self._models[mp_rank] = ModelState(self.files[slot])
        return self._models[mp_rank]

    def count_ranks(self, mp_rank: int) -> int:
        """How many data-parallel ranks most files say that there are."""
        if self._optimizers:
            claims = Counter(max(state.partition_counts) for state in self._optimizers.values())
            return claims.most_common(1)[0][0]
        if Slot(self.model_kind, mp_rank) in self.files:
            return self.model(mp_rank).replicas
        return 1 + max((slot.rank for slot in self.files), default=0)

    def optimizers(self, mp_rank: int) -> list[OptimizerState]:
        slots = self.listing.require(FileKind.OPTIMIZER, mp_rank, self.count_ranks(mp_rank))
        states = [self._optimizers[slot] for slot in slots]
        require_same_run(self.model(mp_rank), states)
        return states

    def rank_models(self, mp_rank: int) -> list[ModelState]:
        """Stage 3's model files. What ranks have in common is interpreted once."""
        files = [
            self.files[slot] for slot in self.listing.require(FileKind.RANK_MODEL, mp_rank, self.count_ranks(mp_rank))
        ]
        first = self.model(mp_rank)
        distinct = {ModelState.parameters_id(first.file): first}
        keyed = [(ModelState.parameters_id(file), file) for file in files]
        for key, file in keyed:
            if key not in distinct:
                distinct[key] = ModelState(file)
        if len(distinct) > 1:
            digests = {key: hash(repr((state.groups, state.frozen_shapes))) for key, state in distinct.items()}
            said = ((file.path, digests[key]) for key, file in keyed)
            require_agreement("the names and shapes of the parameters", said, show=False)
        return [distinct[key].in_file(file) for key, file in keyed]


def open_rank_set(listing: RankFiles, threads: int, use_masters: bool = True) -> RankSet:
    """The files that a conversion needs. Below stage 3, the 16-bit copy does without sound optimizer files."""
    try:
        return RankSet(listing, threads)
    except CheckpointError as error:
        if listing.slots(FileKind.RANK_MODEL):
            raise
        try:
            rest = RankSet(listing.without(FileKind.OPTIMIZER), threads)
            for mp_rank in range(rest.count_mp_ranks()):
                rest.model(mp_rank)
        except CheckpointError:
            raise error from None
        if use_masters:
            raise CheckpointError(
                f"{error} Or, for the weights alone, convert the 16-bit copy with --weights module."
            ) from error
        return rest
