"""Several saves as one source, whose model is their mean."""

from __future__ import annotations

import copy
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zero2hf.containers import hf_weights
from zero2hf.core import side_files
from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Model, Tensors, json_bytes
from zero2hf.engine.compare import same_values
from zero2hf.errors import ModelError, UsageError
from zero2hf.formats.base import Named, Source, split_by_names
from zero2hf.libraries.transformers.special_tokens import token_ids
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor, SourceFile
from zero2hf.tensors.mean import Mean
from zero2hf.text import some


def _merged_model(source: Source[Any], options: ModelOptions) -> Model:
    """The mean of LoRA's factors is not the mean of their products, so an adapter is merged first."""
    aside = copy.copy(source)
    aside.notes = Notes(silent=True)  # they would be about an adapter that is exported
    model = aside.to_model(replace(options, merge_lora=False))
    if (options.raw and model.adapters) or (model.is_state_dict and split_by_names(source.checkpoint)[0].parsed):
        raise UsageError(
            f"{source.location.tag} holds an adapter, which is averaged only once it is merged. "
            "Give its checkpoint or its PEFT folder, without --raw."
        )
    if not model.adapters:
        for remark in aside.notes.remarks:
            source.notes.remark(remark)
        for warning in aside.notes.warnings:
            source.notes.warn(warning)
        return model
    source.notes.remark("Adapters are merged into their base, and the merged weights are averaged.")
    return source.to_model(replace(options, merge_lora=True))


def _parts(model: Model) -> dict[str, Tensors]:
    return {"": model.weights or Tensors(), hf_weights.EXTRA_FILE: model.extras, **model.components}


def _under_names_of(last: Model, model: Model) -> Named:
    """The weights of `model`. Files of one model may differ in tied copies, old buffers and spelling."""
    wanted, own = (dict(_parts(each)[""].values) for each in (last, model))
    if wanted.keys() == own.keys() or not last.skeleton:
        return own
    slots = {tensor: name for name, tensor in last.skeleton.as_loaded(wanted).items()}
    loaded = last.skeleton.as_loaded(own)
    if any(name not in loaded for name in slots.values() if not hf_weights.is_derived(name)):
        return own
    found = {name: loaded.get(slots.get(tensor, ""), own.get(name)) for name, tensor in wanted.items()}
    found |= {name: tensor for name, tensor in wanted.items() if hf_weights.is_derived(name)}
    known = last.skeleton.as_loaded(wanted)
    found |= {name: each for name, each in loaded.items() if name not in known and not hf_weights.is_derived(name)}
    return {name: tensor for name, tensor in found.items() if tensor is not None}


def _settings(model: Model, other: Model) -> bytes:
    """Its config. Releases write different settings, so then it takes the library to fill in the defaults."""
    config = model.skeleton and other.skeleton and model.config.keys() != other.config.keys()
    loaded = getattr(model.skeleton.model, "config", None) if config and model.skeleton else None
    if hasattr(loaded, "to_json_string") and loaded is not None:
        return str(loaded.to_json_string(use_diff=False)).encode()
    return json_bytes(model.config)


def _mismatches(model: Model, last: Model) -> Iterator[str]:
    """How two models differ in more than their values."""
    ours, theirs = _settings(model, last), _settings(last, model)
    yield from (f"in config.json, {each}" for each in side_files.differences("config.json", ours, theirs, False))
    labels = [each.config.get("id2label") for each in (model, last)]
    if all(labels) and labels[0] != labels[1]:
        yield "their labels (id2label) are not the same"
    tokens = [token_ids(each.files) for each in (model, last)]
    if all(tokens) and tokens[0] != tokens[1]:
        yield "their tokenizers have different tokens"


def _named_parts(model: Model, last: Model) -> dict[tuple[str, str], LazyTensor]:
    parts = {folder: part.values for folder, part in _parts(model).items()} | {"": _under_names_of(last, model)}
    return {(folder, name): tensor for folder, part in parts.items() for name, tensor in part.items()}


@dataclass(kw_only=True)
class Average(Source[Checkpoint]):
    """The last of `sources` gives the location, the dtype, the config and the tokenizer."""

    sources: Sequence[Source[Any]]

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return False

    def read(self) -> Checkpoint:
        checkpoint: Checkpoint = self.sources[-1].checkpoint
        return replace(checkpoint, step=None)

    def files_read(self) -> Sequence[SourceFile]:
        return [file for source in self.sources for file in source.files_read()]

    def compare_copies(self) -> None:
        for source in self.sources:
            source.compare_copies()

    def likely_model(self) -> None:
        return None

    def _unlike(self, source: Source[Any], how: str) -> ModelError:
        return ModelError(
            f"{source.location.tag} and {self.location.tag} are not the same model: {how}. "
            "Average only steps or fine-tunes of one model."
        )

    def _aligned(self, source: Source[Any], model: Model, last: Model) -> dict[tuple[str, str], LazyTensor]:
        ours, theirs = _named_parts(model, last), _named_parts(last, last)
        if lone := sorted(name for _, name in ours.keys() ^ theirs.keys()):
            raise self._unlike(source, f"only one has {some(lone)}")
        for key, tensor in theirs.items():
            if ours[key].shape != tensor.shape:
                raise self._unlike(source, f"{key[1]} has the shapes {ours[key].shape} and {tensor.shape}")
            if ours[key].dtype != tensor.dtype and not (ours[key].dtype.castable and tensor.dtype.castable):
                raise self._unlike(source, f"{key[1]} is {ours[key].dtype} in one and {tensor.dtype} in the other")
        if how := next(_mismatches(model, last), None):
            raise self._unlike(source, how)
        return ours

    def to_model(self, options: ModelOptions) -> Model:
        coefficients = options.coefficients
        assert coefficients
        models = [_merged_model(source, options) for source in self.sources]
        last = models[-1]
        aligned = [self._aligned(source, model, last) for source, model in zip(self.sources, models, strict=True)]
        means: dict[object, LazyTensor] = {}  # what is tied in every source stays tied

        def mean_of(folder: str, name: str, part: Tensors) -> LazyTensor:
            tensors, own = tuple(each[folder, name] for each in aligned), part.values[name]
            if own.dtype.castable:
                final = part.dtypes.get(name, own.dtype)
                return means.setdefault((tensors, final), Mean(tensors, coefficients, final))
            # A count of batches is the last one's. Codes and indices have no mean, and must agree.
            for source, tensor in zip(self.sources, tensors, strict=True):
                if not name.endswith("num_batches_tracked") and not same_values(tensor, own):
                    raise self._unlike(source, f"they differ in {name}, which is {own.dtype} and has no mean")
            return own

        def averaged(folder: str, part: Tensors) -> Tensors:
            dtypes = {name: part.dtypes.get(name, tensor.dtype) for name, tensor in part.values.items()}
            return replace(part, values={name: mean_of(folder, name, part) for name in part.values}, dtypes=dtypes)

        return replace(
            last,
            weights=last.weights and averaged("", last.weights),
            extras=averaged(hf_weights.EXTRA_FILE, last.extras),
            components={folder: averaged(folder, part) for folder, part in last.components.items()},
            files={name: content for name, content in last.files.items() if name != "README.md"},  # of one source
            recipe=b"".join(model.recipe for model in models),
        )
