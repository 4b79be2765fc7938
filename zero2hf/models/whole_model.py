"""Checks that tensors are exactly the model of their config, for formats that rearrange them by a table."""

from __future__ import annotations

import re
from collections.abc import Mapping
from dataclasses import replace
from pathlib import Path

from zero2hf.containers.hf_weights import is_derived
from zero2hf.core.checkpoint import main_dtype
from zero2hf.core.model import Document, Model, Tensors, json_bytes
from zero2hf.engine.compare import same_values
from zero2hf.errors import ModelError
from zero2hf.libraries import skeleton_of
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models.matching.completion import is_named
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import some

_ADVICE = "Pass the --config of the model that was trained."
_EXPERT = re.compile(r"\.experts\.(\d+)\.")


def require_skeleton(
    document: Document, architecture: str, dtype: DType, origin: Path, options: ModelOptions
) -> Skeleton:
    """The model of a config as the class `architecture`, whichever class the config names."""
    skeleton: Skeleton | None = skeleton_of(origin, options, document | {"architectures": [architecture]}, dtype)
    if skeleton is None or skeleton.name != architecture:
        raise ModelError(
            f"transformers has no {architecture} for the type '{document.get('model_type')}'. "
            "Check the family, upgrade transformers, or pass --import."
        )
    return skeleton


def require_plain_floats(tensors: Mapping[str, LazyTensor], where: Path) -> None:
    if name := next((name for name, tensor in tensors.items() if not tensor.dtype.castable), None):
        raise ModelError(f"{name} in {where} is quantised ({tensors[name].dtype}). Use unquantised weights.")


def require_exact_fit(tensors: Mapping[str, LazyTensor], skeleton: Skeleton, where: Path) -> None:
    """Loading `tensors` must fill the model, and have a place for each."""
    model = f"{skeleton.name} as {skeleton.origin} describes it"
    targets = {name: target for name in tensors if (target := skeleton.target(name))}
    if strays := [name for name in tensors if name not in targets]:
        raise ModelError(f"{where} holds {some(strays)}, for which {model} has no place. {_ADVICE}")
    for name, target in targets.items():  # transformers stacks experts in order, and would take 0, 1 and 3 for three
        expert, shape = _EXPERT.search(name), skeleton.shapes[target]
        if expert and not _EXPERT.search(target) and int(expert[1]) >= shape[0]:
            raise ModelError(f"{where} holds an expert {expert[1]}, but the model has {shape[0]} experts. {_ADVICE}")
    loaded = skeleton.load(tensors)
    for tie in skeleton.ties:
        present = [name for name in tie if name in loaded]
        if any(not same_values(loaded[present[0]], loaded[name]) for name in present[1:]):
            raise ModelError(
                f"{skeleton.origin} ties {' and '.join(present)}, but they differ in {where}. "
                "Set tie_word_embeddings to false."
            )
    loaded = skeleton.with_ties(loaded)
    if lacking := [name for name in skeleton.required if name not in loaded]:
        raise ModelError(f"{where} has nothing for {some(lacking)}, which {model} needs. {_ADVICE}")
    for name, tensor in loaded.items():
        if tensor.shape != skeleton.shapes[name]:
            raise ModelError(
                f"{name} has the shape {list(tensor.shape)} in {where}, "
                f"but {list(skeleton.shapes[name])} in {model}. {_ADVICE}"
            )


def without_tied_copies(tensors: Mapping[str, LazyTensor], skeleton: Skeleton) -> dict[str, LazyTensor]:
    """Each tied tensor once, under the first of its names. `require_exact_fit` has found the copies equal."""
    firsts = {name: first for first, *others in skeleton.ties for name in others}
    present = set(map(skeleton.target, tensors))
    kept = {}
    for name, tensor in tensors.items():
        first = firsts.get(skeleton.target(name) or name)
        if first is None or first not in present:
            kept[first or name] = tensor
    return kept


def _is_skipped(name: str, skeleton: Skeleton) -> bool:
    """Whether loading passes over it, as over the multi-token prediction layers that follow a model's own."""
    layer, document = re.match(r"model\.layers\.(\d+)\.", name), skeleton.document
    is_mtp = layer and document.get("num_nextn_predict_layers") and int(layer[1]) >= document["num_hidden_layers"]
    return bool(is_mtp) or skeleton.ignores(name)


def _without_leftovers(
    tensors: Mapping[str, LazyTensor], skeleton: Skeleton, options: ModelOptions, notes: Notes
) -> dict[str, LazyTensor]:
    strays = [name for name in tensors if skeleton.target(name) is None]
    leftovers = {name for name in strays if is_derived(name) or is_named(name, options.extra)}
    if unnamed := [name for name in strays if name not in leftovers and _is_skipped(name, skeleton)]:
        raise ModelError(
            f"{skeleton.name} does not load {some(unnamed)}, so the output would be without them. "
            "If that is right, name them with --extra."
        )
    if leftovers:
        notes.warn(f"Left out, as no part of {skeleton.name}: {some(sorted(leftovers))}.")
    return {name: tensor for name, tensor in tensors.items() if name not in leftovers}


def checked_model(model: Model, architecture: str, where: Path, options: ModelOptions, notes: Notes) -> Model:
    """`model` with its skeleton, and with just the tensors that fill it."""
    assert model.weights and model.config_path
    tensors, document = model.weights.values, model.config
    if document.get("quantization_config") or not tensors:
        raise ModelError(f"The model in {where} is quantised or empty. Use unquantised weights.")
    dtype = options.dtype or main_dtype(tensors.values())
    skeleton = require_skeleton(document, architecture, dtype, model.config_path, options)
    tensors = _without_leftovers(tensors, skeleton, options, notes)
    require_plain_floats(tensors, where)
    require_exact_fit(tensors, skeleton, where)
    weights = Tensors(without_tied_copies(tensors, skeleton))
    files = {**model.files, "config.json": json_bytes(skeleton.document)}
    return replace(model, dtype=dtype, weights=weights, skeleton=skeleton, files=files)


def with_usual_names(model: Model) -> Model:
    """A `checked_model` under the names that transformers saves today, which are those in the tables."""
    skeleton = model.skeleton
    assert model.weights and isinstance(skeleton, Skeleton)
    saved = skeleton.save(skeleton.as_loaded(model.weights.values), like=(), only=False)
    return replace(model, weights=Tensors(without_tied_copies(saved.values, skeleton)))
