"""Brings two checkpoints or exports under the same names: natively if they share a format, and otherwise as models.

It goes by their files. Nothing in `zero2hf.json` can excuse a difference.
"""

from __future__ import annotations

import copy
from collections.abc import Iterator
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zlib_ng import zlib_ng

from zero2hf.containers import hf_weights
from zero2hf.core import side_files
from zero2hf.core.checkpoint import Role
from zero2hf.core.manifest import Manifest
from zero2hf.core.model import BASE_COMPONENT, Adapter, Model, Tensors, json_bytes
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import Faults, ModelError
from zero2hf.filesystems.files import is_dir, is_file, matching, read_small
from zero2hf.formats.base import Named, Source, split_by_names
from zero2hf.libraries import skeleton_of
from zero2hf.models import hub
from zero2hf.models.adapter_names import DEFAULT
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import cast
from zero2hf.text import count
from zero2hf.transforms import cast_model


def _adapters_by_name(model: Model) -> dict[str, Adapter]:
    return {DEFAULT if len(model.adapters) == 1 else adapter.name: adapter for adapter in model.adapters}


def _beside_the_weights(model: Model) -> Named:
    """The tensors of a model's adapters, components and extras, each under a name of its own."""
    parts = {f"{folder}/": tensors for folder, tensors in model.components.items()}
    for name, adapter in _adapters_by_name(model).items():
        inside = "" if name == DEFAULT else f"{name}/"
        parts[inside] = adapter.tensors
        parts |= {f"{inside}{file}:": form for file, form in adapter.other_forms.items()}
    named = {prefix + name: tensor for prefix, part in parts.items() for name, tensor in part.values.items()}
    return named | dict(model.extras.values)


def _as_loaded(ours: Model, theirs: Model, options: ModelOptions) -> tuple[Named, Named]:
    """Two models' weights, if need be as they are after loading: files differ in tied copies and in names."""
    left, right = (dict(model.weights.values) if model.weights else {} for model in (ours, theirs))
    if left.keys() == right.keys() or not (left and right):
        return left, right
    first, second = (model.skeleton or skeleton_of(model.config_path, options) for model in (ours, theirs))
    if not (either := first or second):
        return left, right
    left, right = either.as_loaded(left), (second or either).as_loaded(right)
    return left, {name: tensor for name, tensor in right.items() if name in left or not hf_weights.is_derived(name)}


def _adapter_differences(ours: Model, theirs: Model) -> Iterator[str]:
    left, right = _adapters_by_name(ours), _adapters_by_name(theirs)
    for name in sorted(left.keys() & right.keys()):
        configs = json_bytes(left[name].config), json_bytes(right[name].config)
        for each in side_files.differences(CONFIG_NAME, *configs, strict=False):
            yield f"The two differ in the adapter '{name}': {each}."
        for file in left[name].other_forms.keys() & right[name].other_forms.keys():
            if not left[name].other_forms[file].metadata.items() <= right[name].other_forms[file].metadata.items():
                yield f"The two differ in the settings that {file} records for the adapter '{name}'."


def _file_differences(ours: Model, theirs: Model, folder: Path | None) -> Iterator[str]:
    """How the files beside the weights differ: under another RoPE base or tokenizer, equal weights are another model.

    With the `folder` of `theirs`, all of ours must be in it.
    """
    manifest = Manifest.read(folder) if folder else None
    for name, content in ours.files.items():
        found = read_small(folder / name) if folder and is_file(folder / name) else theirs.files.get(name)
        if found is not None:
            was_edited = manifest is not None and manifest.crc(name) not in (None, zlib_ng.crc32(found))
            differences = side_files.differences(name, content, found, strict=was_edited)
            yield from (f"The two differ in {name}: {each}." for each in differences)
        elif folder and (manifest or name != "generation_config.json"):
            yield f"{folder} lacks {name}, which goes with the checkpoint. Convert it again."


def _on_paper(source: Source[Any], theirs: Model, folder: Path | None) -> Model:
    """The checkpoint converted into the kind of thing that `theirs` is, which lies in `folder` if it is an export.

    A config, frozen weights or an adapter's config come from `theirs` only where the checkpoint has none.
    """
    given, is_alone = source.model_options, theirs.is_adapter_alone
    merged = not theirs.adapters and bool(split_by_names(source.checkpoint)[0].parsed)
    if merged:
        source.notes.remark("The export has no adapter, so it is compared with the checkpoint's adapter merged in.")
    dtype = theirs.dtype if theirs.dtype.castable and not is_alone else None
    options = replace(given, dtype=dtype, merge_lora=merged, adapter_only=is_alone, extra=("*",))
    config = theirs.config_path or (folder if theirs.files else None)  # sentence-transformers may have none at the top
    if folder and BASE_COMPONENT in theirs.components:
        options = replace(options, base=given.base or str(folder / BASE_COMPONENT))
    elif config and not (merged or given.base):
        options = replace(options, base=str(folder or config))
    attempts = [options]
    if config and not given.config and BASE_COMPONENT not in theirs.components:
        attempts.append(replace(options, config=str(config)))
    if folder and not given.adapter_config:
        configs = sorted(matching(folder, (CONFIG_NAME, f"*/{CONFIG_NAME}")), key=len)[:1]
        attempts += [replace(each, adapter_config=str((folder / name).parent)) for name in configs for each in attempts]

    quiet, errors, models = copy.copy(source), [], []
    quiet.notes = Notes(silent=True)
    for attempt in attempts:
        try:
            models.append(quiet.to_model(attempt))
        except ModelError as error:
            errors.append(error)
            continue
        if models[-1].extras.values.keys() <= theirs.extras.values.keys():  # else the config fits only a part
            return models[-1]
    if not models:
        raise errors[-1]  # of the attempt that lacked least
    return models[0]


@dataclass
class Pairing:
    """Pairs the tensors of two sources. What differs besides tensors goes to `faults`."""

    faults: Faults
    notes: Notes
    is_for_deletion: bool  # so what the checkpoint holds of an adapter's base counts too
    has_merged: bool = False  # whether `pair` merged an adapter

    def _vouch_for(self, frozen: Named, export: Source[Any]) -> None:
        """Frozen weights that the checkpoint left out can be checked only against their own recorded CRCs."""
        what = f"{count(len(frozen), 'frozen tensor')} that the checkpoint left out"
        if any(storage.crc is None for storage in storages_of(frozen.values())):
            self.faults.add([f"Nothing vouches for {what}: {export.location.tag} records no CRCs. Pass --base."])
        elif frozen:
            self.notes.remark(f"Only CRCs vouch for {what}. With --base they are compared too.")

    def _state_dicts(self, source: Source[Any], export: Source[Any], theirs: Tensors) -> tuple[Named, Named]:
        checkpoint, right = source.checkpoint, dict(theirs.values)
        weights = checkpoint.weights
        left = {name: each for name, each in checkpoint.tensors.items() if name in right or not weights[name].tied_to}
        filled = [name for name in right if name not in left and (checkpoint.frozen_excluded or name in weights)]
        if filled and source.model_options.base:
            whole = source.to_model(replace(source.model_options, raw=True)).parts[0].values
            return left | {name: whole[name] for name in filled if name in whole}, right
        self._vouch_for({name: right.pop(name) for name in filled}, export)
        return left, right

    def _frozen_base(self, source: Source[Any], export: Source[Any], theirs: Model, held: Named) -> tuple[Named, Named]:
        """For an adapter alone: the base in the checkpoint, if it holds one, and the base that the adapter names.

        What is `held` in the adapter's own file, such as a grown embedding, need not be in that base.
        """
        checkpoint, options = source.checkpoint, source.model_options
        if not self.is_for_deletion or split_by_names(checkpoint)[1].looks_incomplete(checkpoint.frozen_excluded):
            return {}, {}
        named = str(theirs.adapters[0].config.get("base_model_name_or_path"))
        folder = hub.fetch_folder(options.base, [], weights=True) if options.base else hub.local_folder(named)
        entry = folder and hf_weights.find_entry(folder, hf_weights.MODEL_ENTRIES)
        if not entry:
            place = export.location.tag
            self.faults.add([f"The checkpoint holds the frozen base too, and {place} only the adapter. Pass --base."])
            return {}, {}
        ours = source.to_model(replace(options, base=str(folder), extra=("*",), needs_model=True))
        left, right = _as_loaded(ours, Model(ours.dtype, Tensors(hf_weights.read_weights(entry))), options)
        frozen = {weight.tensor for weight in checkpoint.weights.values() if weight.role is Role.FROZEN}
        frozen -= set(held.values())
        left = {name: tensor for name, tensor in left.items() if tensor in frozen}
        narrowed = {name: cast(right[name], tensor.dtype) for name, tensor in left.items() if name in right}
        return left, narrowed  # as training loaded it

    def _checkpoint_and_model(self, source: Source[Any], other: Source[Any]) -> tuple[Named, Named]:
        """`other` is an export, or a checkpoint of another format that stands for one."""
        is_export = not other.from_training
        as_model = ModelOptions() if is_export else replace(other.model_options, needs_model=True, vocab_size=None)
        theirs = other.to_model(as_model)
        if theirs.weights and theirs.is_state_dict:
            return self._state_dicts(source, other, theirs.weights)

        place = other.location.tag
        folder = (place if is_dir(place) else place.parent) if is_export else None
        ours = _on_paper(source, theirs, folder)
        self.has_merged = bool(ours.recipe)
        self.faults.add(_file_differences(ours, theirs, folder if folder == place else None))
        self.faults.add(_adapter_differences(ours, theirs))
        if theirs.is_adapter_alone:
            left, right = self._frozen_base(source, other, theirs, _beside_the_weights(ours))
        else:
            left, right = _as_loaded(ours, theirs, source.model_options)
        left |= _beside_the_weights(ours)
        for name, tensor in _beside_the_weights(theirs).items():
            if name in left or not name.endswith(".base_layer.weight"):  # PEFT also saves frozen embeddings
                right[name] = tensor

        own = {file.path for file in other.checkpoint.files} if is_export else set()
        read_from = {name: {storage.file.path for storage in storages_of([tensor])} for name, tensor in left.items()}
        borrowed = {name for name, paths in read_from.items() if paths and paths <= own and name in right}
        self._vouch_for({name: right.pop(name) for name in borrowed}, other)
        return {name: tensor for name, tensor in left.items() if name not in borrowed}, right

    def _exports(self, first: Source[Any], second: Source[Any]) -> tuple[Named, Named]:
        ours, theirs = first.to_model(ModelOptions()), second.to_model(ModelOptions())
        if ours.adapters and theirs.weights and not theirs.adapters:  # the second can only be the first, merged
            ours = first.to_model(replace(first.model_options, merge_lora=True, dtype=theirs.dtype))
            ours, self.has_merged = cast_model(ours), True
        self.faults.add([*_file_differences(ours, theirs, None), *_adapter_differences(ours, theirs)])
        left, right = _as_loaded(ours, theirs, first.model_options)
        return left | _beside_the_weights(ours), right | _beside_the_weights(theirs)

    def pair(self, first: Source[Any], second: Source[Any]) -> tuple[Named, Named]:
        if not (first.from_training or second.from_training):
            return self._exports(first, second)
        if type(first) is type(second):
            return first.native_pair(second)
        # The side that is nearer to a Hugging Face model gives the other its config.
        if not first.from_training or (second.from_training and first.has_model_names):
            return self._checkpoint_and_model(second, first)[::-1]
        return self._checkpoint_and_model(first, second)
