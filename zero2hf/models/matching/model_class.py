"""Chooses the class that was trained. A config often comes from the base model, whose head may be another."""

from __future__ import annotations

from contextlib import suppress
from pathlib import Path
from typing import Any

from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.libraries.skeleton import Classes, Skeleton
from zero2hf.models.matching.match import Fit, resize
from zero2hf.models.matching.prefix import match_prefix, usual_prefix, wrapped_by_peft
from zero2hf.models.training_names import TrainingNames
from zero2hf.notes import Notes
from zero2hf.tensors import DType
from zero2hf.text import some


def _score(fit: Fit) -> tuple[int, int]:
    """How much has a place, and then how little of it needs the backbone's prefix added."""
    return fit.accounted, -sum(name != own for name, own in fit.direct.items())


def _splits_a_module(fit: Fit) -> bool:
    """Whether it lacks a tensor of a module that the checkpoint has, such as a bias beside a trained weight."""
    present = {name.rpartition(".")[0] for name in fit.direct.values()}
    return any(name.rpartition(".")[0] in present for name in fit.unfilled())


def _has_right_shapes(fit: Fit) -> bool:
    with suppress(ModelError):
        return bool(resize(fit, Notes(silent=True)))
    return False


class Chooser:
    def __init__(self, checkpoint: Checkpoint, names: TrainingNames, prefix: str | None, notes: Notes) -> None:
        self._checkpoint, self._names, self._prefix, self._notes = checkpoint, names, prefix, notes

    def _try(self, skeleton: Skeleton) -> Fit:
        names, trainer = self._names, self._checkpoint.location.trainer
        # An adapter's keys are relative to what PEFT wrapped, so that and nothing else is the model.
        prefix = names.peft_root() or wrapped_by_peft(
            names.parsed, self._prefix or usual_prefix(names.weights, trainer)
        )
        prefix = prefix or match_prefix(
            names.evidence(),
            names.weights,
            skeleton.shapes,
            lambda name: skeleton.target(name) is not None,
            self._prefix,
            trainer,
        )
        parts = names.sort(prefix, skeleton.shapes.__contains__)
        parts.base = self._checkpoint.with_model_names(parts.base, prefix, skeleton.shapes.__contains__)
        return Fit(skeleton, parts, self._checkpoint.may_lack_frozen)

    def _is_better(self, fit: Fit, declared: Fit) -> bool:
        lacks_nothing, may_lack = not fit.unfilled(), fit.may_lack_frozen or bool(fit.parts.packed)
        if _score(fit) == _score(declared):  # a bare backbone has no head to lack
            return lacks_nothing and not may_lack and bool(declared.unfilled())
        return _score(fit) > _score(declared) and (lacks_nothing or may_lack)

    def choose(self, classes: Classes, document: Document, dtype: DType, origin: Path) -> Fit:
        def attempt(model_class: Any) -> Fit:
            return self._try(classes.skeleton(model_class, document, dtype, origin))

        declared = attempt(classes.declared) if classes.declared else None
        fits = []
        if not (declared and declared.is_exact):
            for model_class in classes.alternatives():
                with suppress(ModelError):
                    fits.append(attempt(model_class))
        best = _single([fit for fit in fits if not declared or self._is_better(fit, declared)], origin) or declared
        if not best:
            raise ModelError(f"No class of transformers can be built from {origin}. Pass --no-model-check.")
        named, found = some(document.get("architectures") or ()), best.skeleton.name
        if named and named != found and declared:
            self._notes.warn(f"{origin} says {named}, but the tensors are those of a {found}: exported as one.")
        elif named and named != found:
            self._notes.warn(
                f"transformers has no class {named}, so the checkpoint is exported as a {found}. "
                "To keep your own class, pass --import MODULE or --no-model-check."
            )
        return best


def _single(fits: list[Fit], origin: Path) -> Fit | None:
    best = [fit for fit in fits if _score(fit) == max(map(_score, fits))]
    for is_likely in (_has_right_shapes, lambda fit: not _splits_a_module(fit), _lacks_nothing):
        best = list(filter(is_likely, best)) or best if len(best) > 1 else best
    if len(best) > 1:
        raise ModelError(
            f"The tensors fit {some(fit.skeleton.name for fit in best)} alike. "
            f"Set architectures in a copy of {origin}, and pass that with --config."
        )
    return best[0] if best else None


def _lacks_nothing(fit: Fit) -> bool:
    """No sign where frozen weights may have been left out: the smaller class would always win."""
    return not fit.may_lack_frozen and not fit.unfilled()
