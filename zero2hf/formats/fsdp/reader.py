"""Reads one FSDP save, whichever kind of files it has."""

from __future__ import annotations

import math
from collections.abc import Iterator, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path

from zero2hf.containers import dcp
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.core.checkpoint import Checkpoint, main_dtype, without_wrappers
from zero2hf.core.location import Location
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.filesystems.files import is_dir, is_file
from zero2hf.formats.fsdp import folders, torchtitan
from zero2hf.formats.fsdp.chunks import Contents, Format
from zero2hf.formats.fsdp.distcp import read_distcp, read_safetensors_shards, read_tables
from zero2hf.formats.fsdp.folders import Listing
from zero2hf.formats.fsdp.optimizers import OptimizerFiles
from zero2hf.formats.fsdp.rank_files import read_accelerate, read_state_dict, read_verl
from zero2hf.formats.fsdp.state_dict import adapter_names, as_weights, holds_base, optimized_names, without_owner
from zero2hf.models.adapter_names import TUNER_PREFIX
from zero2hf.models.build import ModelBuilder
from zero2hf.models.hints import Hints
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.model_folders import ModelFolders
from zero2hf.models.peft.adapter_set import AdapterSet
from zero2hf.models.peft.saved_keys import under_training_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor, Storage

# The first pattern that a file of the save matches says how the save is read.
_READERS = (
    (folders.VERL_RANK, read_verl),
    (folders.ACCELERATE_FILE, read_accelerate),
    (folders.SAFETENSORS_SHARD, read_safetensors_shards),
)


@dataclass(frozen=True, kw_only=True)
class FsdpCheckpoint(Checkpoint):
    contents: Contents = field(repr=False)
    has_model_names: bool  # and not torchtitan's


@dataclass
class FsdpReader:
    location: Location
    also: Sequence[Path]  # the folders on other nodes
    threads: int

    @cached_property
    def listing(self) -> Listing:
        tag = self.location.tag
        for other in self.also:
            if None not in (steps := {folders.named_step(tag), folders.named_step(other)}) and len(steps) > 1:
                raise CheckpointError(f"{tag} and {other} are two different steps. Give --also the same step's folder.")
        return Listing.of([tag, *self.also])

    @cached_property
    def optimizer_files(self) -> OptimizerFiles:
        return OptimizerFiles.find(self.location, self.also)

    def _read_contents(self) -> Contents:
        if is_file(self.location.tag):
            return read_state_dict(self.location.tag)
        listing = self.listing
        found = [(next(iter(named)), read) for pattern, read in _READERS if (named := listing.named(pattern))]
        if dcp_files := [*listing.named(folders.DISTCP), *listing.named(folders.RANK_METADATA)]:
            found.append((dcp_files[0], read_distcp))
        if len(found) > 1:
            raise listing.two_saves(found[0][0], found[1][0], "they are in different formats")
        return (found[0][1] if found else read_distcp)(listing, self.threads)

    def _has_one_table(self) -> bool:
        """Whether one `.metadata` lists all that was saved, so that a lost file cannot pass for absent tensors."""
        is_distcp = is_dir(self.location.tag) and self.listing.named(folders.DISTCP)
        return bool(is_distcp) and not self.listing.named(folders.RANK_METADATA)

    def read(self) -> FsdpCheckpoint:
        contents = self._read_contents()
        tensors = under_training_names(without_owner(contents.tensors, contents.owners))
        if not tensors:
            raise CheckpointError(
                f"{self.location.tag} holds no model's tensors. Point at the folder with the weights."
            )
        adapter = adapter_names(tensors)
        adapter_alone = bool(adapter) and not holds_base(tensors)
        frozen = self._frozen_base(tensors, adapter, contents) if adapter and not adapter_alone else set()
        floats = {name: tensor for name, tensor in tensors.items() if tensor.dtype.castable}
        of_base = [] if adapter_alone else [tensor for name, tensor in floats.items() if name not in adapter]
        step = contents.step
        with suppress(CheckpointError):  # the weights do not depend on it
            step = folders.stored_step(self.location.tag) if step is None and is_dir(self.location.tag) else step
        return FsdpCheckpoint(
            self.location,
            as_weights(tensors, frozen),
            main_dtype(of_base or floats.values() or tensors.values()),
            step,
            contents.files,
            settings=f"step {step}",  # no file tells one run from another, so no save passes for a later one of it
            frozen_excluded=adapter_alone,
            may_lack_frozen=adapter_alone,
            frozen_on_request=self._has_one_table(),
            records_ties=False,
            records_precision=not adapter_alone,
            contents=contents,
            has_model_names=not torchtitan.has_its_names(tensors),
        )

    def _frozen_base(self, tensors: dict[str, LazyTensor], adapter: set[str], contents: Contents) -> set[str]:
        """All that PEFT wrapped, less what the optimizer is known to have trained."""
        keys = set(contents.optimizer_keys)
        with suppress(CheckpointError):  # converting needs no optimizer
            keys |= self.optimizer_files.keys()
        trained = optimized_names(keys)
        wrapped = {name for name in tensors if TUNER_PREFIX in name} or set(tensors)
        return {name for name in wrapped - adapter if without_wrappers(name) not in trained}

    def require_last_shard(self, checkpoint: FsdpCheckpoint, options: ModelOptions) -> None:
        """Safetensors shards do not say how many there are, so only the model's shapes show that the last is gone."""
        if checkpoint.contents.format is not Format.SAFETENSORS:
            return
        tag, builder = self.location.tag, ModelBuilder(self.location, Hints(), options, Notes(silent=True))
        tensors = checkpoint.tensors
        shapes = {name: shape for name in tensors if (shape := builder.shape_of(name))}
        if not shapes:
            raise ModelError(
                f"Only its model's config can show whether {tag} has all its shards, and none that transformers knows "
                "is there. Pass --config, and for a model with its own code --trust-remote-code."
            )
        short = [name for name, shape in shapes.items() if tensors[name].numel < math.prod(shape)]
        # Embeddings and heads may have been resized since a base's config was written.
        is_own = is_file(tag / "config.json") and not options.config
        if name := next((name for name in short if is_own or layer_pattern(name) != name), None):
            after = max(int(match["rank"]) for match in self.listing.named(folders.SAFETENSORS_SHARD).values()) + 1
            raise CheckpointError(
                f"{name} has the shape {tensors[name].shape} in {tag}, but {shapes[name]} by the config, so "
                f"shard-{after:05}-*.safetensors or a later file is missing. Restore it, or add its folder with --also."
            )

    def _torch_files(self, contents: Contents) -> Iterator[TorchFile]:
        """Every `torch.save` of the weights and of the optimizer, whether it is a file or an item in one."""
        optimizer = self.optimizer_files
        yield from map(read_torch_file, optimizer.files)
        if contents.format in (Format.RANK_FILES, Format.FULL):
            yield from (read_torch_file(file.path) for file in contents.files)
        own = [self.listing] if contents.format is Format.DISTCP else []
        for listing in (*own, *optimizer.folders):
            by_file: dict[str, list[tuple[str, dcp.Item]]] = {}
            for key, item in (each for table in read_tables(listing).values() for each in table.items):
                by_file.setdefault(item.file, []).append((key, item))
            cache = PickleCache()
            for name, items in by_file.items():
                yield from dcp.read_items(listing.paths[name], items, cache).values()

    def other_storages(self, checkpoint: FsdpCheckpoint) -> list[Storage]:
        self.optimizer_files.require_all_ranks(checkpoint.contents.ranks)
        known = {(storage.file.path, storage.offset) for storage in storages_of(checkpoint.tensors.values())}
        members = (
            each
            for file in self._torch_files(checkpoint.contents)
            for each in (*file.storages.values(), *file.records.values())
        )
        return [member for member in members if member.nbytes and (member.file.path, member.offset) not in known]

    def for_model(self, checkpoint: FsdpCheckpoint, hints: Hints, options: ModelOptions, notes: Notes) -> Checkpoint:
        """`checkpoint` under the names that a Hugging Face model has in training."""
        if not checkpoint.has_model_names:
            origin = ModelFolders(self.location, options, None, None, notes).require_config()
            tensors = torchtitan.to_transformers(checkpoint.tensors, origin, self.location.tag)
        elif checkpoint.frozen_excluded:  # only the adapter's config tells what else PEFT saved with it
            adapters = AdapterSet(self.location, hints, options, notes)
            tensors = under_training_names(checkpoint.tensors, adapters.main_config, adapters.method_prefixes())
        else:
            return checkpoint
        return replace(checkpoint, weights=as_weights(tensors))
