"""Compares two checkpoints or exports: in their own format if they share one, and otherwise as models."""

from __future__ import annotations

import copy
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zero2hf.containers.hf_weights import is_derived
from zero2hf.core import side_files
from zero2hf.core.checkpoint import Role
from zero2hf.core.location import Location
from zero2hf.core.manifest import Manifest
from zero2hf.core.model import Adapter, Model, Tensors, json_bytes
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.compare import compare
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.errors import Faults, ModelError
from zero2hf.filesystems.files import is_dir, is_file, matching, read_small
from zero2hf.formats.base import Named, Source, split_by_names
from zero2hf.libraries import skeleton_of
from zero2hf.models import hub
from zero2hf.models.model_folders import read_base
from zero2hf.models.peft.configs import CONFIG_NAME, DEFAULT
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import GeneralOptions, ModelOptions, Options
from zero2hf.pipeline.check import Tally, storages_to_check
from zero2hf.pipeline.deletion import entanglements, left_behind
from zero2hf.pipeline.load import open_source
from zero2hf.runs.locate import export_at
from zero2hf.tensors import LazyTensor, Storage, cast
from zero2hf.text import count


@dataclass(frozen=True)
class Difference:
    name: str
    problem: str
    largest: float | None = None
    """The largest absolute difference; `None` where the two cannot be subtracted."""


def _by_name(model: Model) -> dict[str, Adapter]:
    return {DEFAULT if len(model.adapters) == 1 else adapter.name: adapter for adapter in model.adapters}


def _beside_the_weights(model: Model) -> Named:
    """The tensors of a model's adapters, components and extras, each under a name of its own."""
    parts = {f"{folder}/": tensors for folder, tensors in model.components.items()}
    for name, adapter in _by_name(model).items():
        inside = "" if name == DEFAULT else f"{name}/"
        parts[inside] = adapter.tensors
        parts |= {f"{inside}{file}:": form for file, form in adapter.other_forms.items()}
    named = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.values.items()}
    return named | dict(model.extras.values)


class Comparison:
    """Brings two sources under the same names, going by their files and never by `zero2hf.json`."""

    def __init__(self, faults: Faults, notes: Notes, options: GeneralOptions) -> None:
        self.faults, self.notes, self._options = faults, notes, options
        self.tally = Tally()
        self.models: tuple[Model, Model] | None = None  # a checkpoint on paper, and its export

    def _on_paper(self, source: Source[Any], theirs: Model, folder: Path) -> Model:
        """The checkpoint converted into the kind of thing that `theirs` is, with what only that can supply."""
        given = source.model_options
        merged = not theirs.adapters and bool(TrainingNames(clean_names(source.checkpoint.weights)).parsed)
        if merged:
            self.notes.remark(f"{folder} has no adapter, so it is compared with the checkpoint's adapter merged in.")
        alone = bool(theirs.adapters) and theirs.weights is None
        options = replace(
            given, dtype=None if alone else theirs.dtype, merge_lora=merged, adapter_only=alone, extra=("*",)
        )
        attempts = [options]
        if theirs.config_path and not (merged or given.base):  # what the checkpoint left out, the export may have
            attempts = [replace(options, base=str(folder))]
        if theirs.config_path and not given.config:
            attempts.append(replace(attempts[-1], config=str(theirs.config_path)))
        if theirs.adapters and not given.adapter_config:
            adapter = min(matching(folder, (CONFIG_NAME, f"*/{CONFIG_NAME}")), key=len, default=None)
            attempts += [replace(each, adapter_config=str((folder / adapter).parent)) for each in attempts if adapter]
        quiet = copy.copy(source)
        quiet.notes = Notes(silent=True)
        errors = []
        for attempt in attempts:
            try:
                return quiet.to_model(attempt)
            except ModelError as error:
                errors.append(error)
        raise errors[0]

    def _compare_configs(self, ours: Model, theirs: Model, folder: Path | None) -> None:
        """Equal weights under another RoPE base, LoRA alpha or tokenizer are another model."""
        files = {"config.json": theirs.files["config.json"]} if "config.json" in theirs.files else {}
        strict = folder is not None and Manifest.read(folder) is not None
        for name in ours.files if folder and is_dir(folder) else ():
            assert folder
            if is_file(folder / name):
                files[name] = read_small(folder / name)
            elif name != "generation_config.json" or strict:
                self.faults.add([f"{folder} lacks {name}, which goes with the checkpoint. Convert it again."])
        for name in sorted(files.keys() & ours.files.keys()):
            found = side_files.differences(name, ours.files[name], files[name], strict=False)
            self.faults.add(f"The two differ in {name}: {each}." for each in found)
        adapters = _by_name(ours), _by_name(theirs)
        for name in sorted(adapters[0].keys() & adapters[1].keys()):
            left, right = (json_bytes(side[name].config) for side in adapters)
            found = side_files.differences(CONFIG_NAME, left, right, strict=False)
            self.faults.add(f"The two differ in the adapter '{name}': {each}." for each in found)

    def _as_loaded(self, ours: Model, theirs: Model, options: ModelOptions) -> tuple[Named, Named]:
        """The two models' weights, if need be as they are after loading: files differ in tied copies and in names."""
        left, right = (dict(model.weights.values) if model.weights else {} for model in (ours, theirs))
        if left.keys() == right.keys() or not (left and right):
            return left, right
        skeletons = [model.skeleton or skeleton_of(model.config_path, options) for model in (ours, theirs)]
        first, second = skeletons[0] or skeletons[1], skeletons[1] or skeletons[0]
        if first is None or second is None:
            return left, right
        left, right = first.as_loaded(left), second.as_loaded(right)
        return left, {name: tensor for name, tensor in right.items() if name in left or not is_derived(name)}

    def _without_borrowed(self, left: Named, right: Named, export: Source[Any]) -> None:
        """Take out the frozen weights that the checkpoint left out, and that were read from the export itself."""
        own = {file.path for file in export.checkpoint.files}
        drawn_on = {name: storages_of([tensor]) for name, tensor in left.items() if tensor.numel}
        borrowed = [
            name for name, storages in drawn_on.items() if storages and {each.file.path for each in storages} <= own
        ]
        self._vouch_for(borrowed, right, export)
        for name in borrowed:
            del left[name]
            right.pop(name, None)

    def _vouch_for(self, frozen: list[str], tensors: Named, export: Source[Any]) -> None:
        if not frozen:
            return
        what = f"{count(len(frozen), 'frozen tensor')} that the checkpoint left out"
        if all(storage.crc is not None for storage in storages_of(tensors[name] for name in frozen if name in tensors)):
            self.notes.remark(f"{what.capitalize()} are checked by their recorded CRCs. --base compares them too.")
        else:
            self.faults.add([f"Nothing vouches for {what}: {export.location.tag} records no CRCs. Pass --base."])

    def _state_dicts(self, source: Source[Any], theirs: Model, export: Source[Any]) -> tuple[Named, Named]:
        checkpoint, right = source.checkpoint, dict(theirs.weights.values if theirs.weights else {})
        weights = checkpoint.weights
        left = {
            name: tensor for name, tensor in checkpoint.tensors.items() if name in right or not weights[name].tied_to
        }
        filled = [name for name in right if name not in left and (checkpoint.frozen_excluded or name in weights)]
        if source.model_options.base and filled:
            whole = source.to_model(replace(source.model_options, raw=True)).weights
            return left | {name: whole.values[name] for name in filled if whole and name in whole.values}, right
        self._vouch_for(filled, right, export)
        return left, {name: tensor for name, tensor in right.items() if name not in filled}

    def _checkpoint_and_model(self, source: Source[Any], other: Source[Any]) -> tuple[Named, Named]:
        """`other` is an export, or a checkpoint of another format that stands for one."""
        plain = (
            ModelOptions()
            if not other.from_training
            else replace(other.model_options, needs_model=True, vocab_size=None)
        )
        theirs = other.to_model(plain)
        if theirs.weights and not theirs.config_path and not theirs.adapters:
            return self._state_dicts(source, theirs, other)
        folder = other.location.tag if not other.from_training else None
        beside = theirs.config_path.parent if theirs.config_path else other.location.tag
        if folder is None:
            source.model_options = replace(
                source.model_options, config=source.model_options.config or str(theirs.config_path)
            )
        ours = self._on_paper(source, theirs, beside)
        self.models = ours, theirs
        self._compare_configs(ours, theirs, folder)
        left, right = self._as_loaded(ours, theirs, source.model_options)
        if folder:
            self._without_borrowed(left, right, other)
        left |= _beside_the_weights(ours)
        # PEFT also saves frozen embeddings, if it has them.
        beside_theirs = _beside_the_weights(theirs)
        return left, right | {
            name: t for name, t in beside_theirs.items() if name in left or not name.endswith(".base_layer.weight")
        }

    def _pair(self, first: Source[Any], second: Source[Any]) -> tuple[Named, Named]:
        if first.from_training and type(first) is type(second):
            return first.native_pair(second)
        if not (first.from_training or second.from_training):
            ours, theirs = (source.to_model(ModelOptions()) for source in (first, second))
            self._compare_configs(ours, theirs, None)
            left, right = self._as_loaded(ours, theirs, first.model_options)
            return left | _beside_the_weights(ours), right | _beside_the_weights(theirs)
        # The side that names its tensors more nearly as Hugging Face does gives the other its config.
        if not first.from_training or (second.from_training and first.likely_model() and not second.likely_model()):
            return self._checkpoint_and_model(second, first)[::-1]
        return self._checkpoint_and_model(first, second)

    def differences(self, first: Source[Any], second: Source[Any], storages: list[Storage]) -> list[Difference]:
        """The tensors that differ. The same pass checks `storages` against their CRCs."""
        ours, theirs = self._pair(first, second)
        found = [Difference(name, "is only in the first") for name in ours if name not in theirs]
        found += [Difference(name, "is only in the second") for name in theirs if name not in ours]
        pairs = {}
        for name in filter(theirs.__contains__, ours):
            left, right = ours[name], theirs[name]
            if left.shape != right.shape:
                found.append(Difference(name, f"has the shapes {left.shape} and {right.shape}"))
                continue
            # An export was rounded from a checkpoint; otherwise the narrower of the two was, or else the second.
            dtype = min(right.dtype, left.dtype, key=lambda dtype: dtype.itemsize)
            if first.is_derived != second.is_derived:
                dtype = left.dtype if first.is_derived else right.dtype
            pairs[name] = cast(left, dtype), cast(right, dtype)
        if not pairs:
            self.faults.add(["The two have no tensor in common. Check the paths, --prefix and --config."])
        return found + self.compare_values(pairs, storages)

    def base_differences(self, source: Source[Any], export: Source[Any], matters: bool) -> list[Difference]:
        """For an adapter alone: how the frozen weights in the checkpoint differ from the base that it is loaded on."""
        if not matters or self.models is None or self.models[1].weights or not self.models[1].adapters:
            return []
        weights = source.checkpoint.weights
        frozen = {weight.tensor for weight in weights.values() if weight.role is Role.FROZEN and weight.tensor}
        frozen -= {tensor for part in self.models[0].parts for tensor in part.values.values()}
        if not frozen or split_by_names(source.checkpoint)[1].looks_incomplete(source.checkpoint.frozen_excluded):
            return []
        options = source.model_options
        named = options.base or self.models[1].adapters[0].config.get("base_model_name_or_path")
        folder = hub.fetch_folder(options.base, [], weights=True) if options.base else hub.local_folder(str(named))
        if not (base := folder and read_base(folder)):
            self.faults.add(
                [f"The checkpoint holds the frozen base too, and {export.location.tag} only the adapter. Pass --base."]
            )
            return []
        ours = source.to_model(replace(options, base=str(folder), extra=("*",)))
        left, right = self._as_loaded(ours, Model(ours.dtype, Tensors(base.tensors)), options)
        both = [
            name for name in left if name in right and left[name].shape == right[name].shape and left[name] in frozen
        ]
        narrower = {name: min(left[name].dtype, right[name].dtype, key=lambda dtype: dtype.itemsize) for name in both}
        return self.compare_values(
            {name: (cast(left[name], narrower[name]), cast(right[name], narrower[name])) for name in both}, []
        )

    def compare_values(
        self, pairs: dict[str, tuple[LazyTensor, LazyTensor]], storages: list[Storage]
    ) -> list[Difference]:
        nbytes = sum(tensor.nbytes for tensor, _ in pairs.values())
        self.tally.tensors += len(pairs)
        self.tally.nbytes += nbytes
        with (
            Reader(self._options.num_proc) as reader,
            progress("Comparing", nbytes, self._options.shows_progress) as advance,
        ):
            gaps = compare(list(pairs.values()), reader, advance)
            self.faults.add([*reader.faults(), *reader.faults(each for each in storages if each.crc is not None)])
        return [
            Difference(name, f"differs in {gap.elements:,} of {tensor.numel:,} values", gap.largest)
            for (name, (tensor, _)), gap in zip(pairs.items(), gaps, strict=True)
            if gap.elements
        ]


def _open(location: Location, opposite: Location, options: Options, comparison: Comparison) -> Source[Any]:
    source = open_source(location, options, comparison.notes)
    if not source.from_training:
        adapter = replace(source.options, exported_adapter=options.output.adapter_dir)
        return replace(source, options=adapter, faults=comparison.faults)
    # Where the files do not say how tensors were cut, the export's config can.
    if not options.model.base and is_file(opposite.tag / "config.json") and export_at(opposite.tag):
        source.model_options = replace(options.model, base=str(opposite.tag))
        _ = source.checkpoint
        source.model_options = options.model
    return source


def compare_saves(
    places: tuple[Location, Location], paths: tuple[Path, Path] | None, options: Options, comparison: Comparison
) -> list[Difference]:
    """How two saves differ. Given the `paths` that the user named, it is a fault too if the second, or the one that
    is an export, could not stand alone once the other was deleted."""
    faults = comparison.faults
    with faults.noting():
        first = _open(places[0], places[1], options, comparison)
        second = _open(places[1], places[0], options.changed(also=()), comparison)
        is_reversed = second.from_training and not first.from_training
        doomed, kept = (second, first) if is_reversed else (first, second)
        for source in (first, second):
            if source is kept or not source.from_training:
                source.check_structure()
            source.compare_copies()
        storages = [
            storage
            for each in (first, second)
            if each is kept or not each.from_training
            for storage in storages_to_check(each)
        ]
        if paths:
            path = paths[is_reversed]
            faults.add(
                entanglements(doomed.location.tag if doomed.from_training and is_file(path) else path, doomed, kept)
            )
            if doomed.from_training and not kept.from_training:
                faults.add(left_behind(doomed, kept))
        return comparison.differences(first, second, storages) + comparison.base_differences(doomed, kept, bool(paths))
    return []
