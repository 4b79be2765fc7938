"""The sizes that training changes: the vocabulary and the number of labels."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import replace

from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.models.matching.match import RIGHT_CONFIG, Fit
from zero2hf.notes import Notes
from zero2hf.tensors import Constant, LazyTensor, join, narrow

_UNKNOWN = 999_983  # stands in for a vocabulary of 0, and is no other size of any model


def buildable(document: Document) -> Document:
    """transformers 4.33 recorded a vocabulary of 0 after resizing at stage 3, from which no model can be built."""
    is_zero = config_edits.vocabulary_of(document) == 0
    return config_edits.with_vocabulary(document, 0, _UNKNOWN) if is_zero else document


def resize(fit: Fit, notes: Notes, least_tokens: int = 0) -> Fit:
    """Correct the config by the tensors. `least_tokens` is what an adapter's trainable tokens show."""
    fit = replace(fit)  # the trainer's own adapter file may have added tensors
    skeleton = fit.skeleton.with_trained_sizes(dict(fit.observed_shapes()))
    document, vocabulary, resized = skeleton.document, skeleton.vocabulary, skeleton is not fit.skeleton
    changes = {
        skeleton.shapes[name][0]: shape[0]
        for name, shape in fit.observed_shapes()
        if shape and shape != skeleton.shapes[name] and shape[1:] == skeleton.shapes[name][1:]
    }
    if vocabulary and least_tokens > vocabulary:
        changes.setdefault(vocabulary, least_tokens)
    if vocabulary == _UNKNOWN and vocabulary not in changes:
        raise ModelError(f"{skeleton.origin} has a vocab_size of 0, and no tensor shows the size. {RIGHT_CONFIG}")
    warnings = ["Training changed the model's sizes: the config now follows the tensors."] if resized else []
    for old, new in sorted(changes.items()):
        if old == vocabulary:
            document, resized = config_edits.with_vocabulary(document, old, new), True
            said = 0 if old == _UNKNOWN else old
            warnings.append(f"The vocabulary was resized in training: the config now says {new}, not {said}.")
        elif old == skeleton.labels:
            document = config_edits.with_labels(document, new)
            warnings.append(f"The head has {new} labels, not {old}: the config now says so, with stock names.")
    if warnings:
        fit = replace(fit, skeleton=skeleton.with_document(document), resized=resized)
    for name, shape in fit.observed_shapes():
        if shape != fit.skeleton.shapes[name]:
            raise ModelError(
                f"{name} has the shape {shape} in the checkpoint, but {fit.skeleton.shapes[name]} by "
                f"{skeleton.origin}. {RIGHT_CONFIG}"
            )
    for warning in warnings:
        notes.warn(warning)
    return fit


def with_trained_vocabulary(
    base: Mapping[str, LazyTensor], skeleton: Skeleton, trained_rows: Mapping[str, Collection[int]], may_cut: bool
) -> dict[str, LazyTensor]:
    """The base's tensors with as many rows as `resize_token_embeddings` left them, where those rows are known.

    New rows are known only if an adapter replaces them all, so their values here do not matter.
    """
    rows = skeleton.vocabulary
    resized: dict[LazyTensor, LazyTensor] = {}  # by tensor, so that ties stay
    for name, tensor in base.items():
        if not rows or not tensor.shape or skeleton.shapes[name] != (rows, *tensor.shape[1:]):
            continue
        new = range(tensor.shape[0], rows)
        if rows < tensor.shape[0] and may_cut:
            resized[tensor] = narrow(tensor, 0, 0, rows)
        elif new and set(trained_rows.get(name, ())).issuperset(new):
            resized[tensor] = join([tensor, Constant(tensor.dtype, (len(new), *tensor.shape[1:]))])
    return {name: resized.get(tensor, tensor) for name, tensor in base.items()}
