"""Chooses the class that was trained. A config often comes from the base model, whose head may be another."""

from __future__ import annotations

from collections.abc import Callable
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.core.checkpoint import Checkpoint, Role
from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.libraries.skeleton import Classes, Skeleton
from zero2hf.models.matching.match import RIGHT_CONFIG, Fit
from zero2hf.models.matching.prefix import layer_pattern, match_prefix, usual_prefix, wrapped_by_peft
from zero2hf.models.matching.sizes import buildable, resize
from zero2hf.models.training_names import TrainingNames
from zero2hf.notes import Notes
from zero2hf.tensors import DType
from zero2hf.text import some


class AmbiguousClass(ModelError):
    """Several classes fit a checkpoint equally well."""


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


def _skips_targets(fit: Fit, adapter_config: Document) -> bool:
    """Whether PEFT would have put the adapter on more modules, had it been given this class."""
    targets = adapter_config.get("target_modules")
    if not isinstance(targets, list) or any(map(adapter_config.get, ("layers_to_transform", "exclude_modules"))):
        return False
    ends = tuple(f".{target}" for target in targets)
    return any(f".{module}".endswith(ends) for module in fit.skeleton.modules - fit.adapted)


class Chooser:
    """Tries classes against a checkpoint. `is_extra` accepts the names that are known to be no part of the model."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        names: TrainingNames,
        adapter_config: Document,
        prefix: str | None,
        is_extra: Callable[[str], bool],
    ) -> None:
        self._adapter_config = adapter_config
        self._checkpoint, self._names, self._prefix, self._is_extra = checkpoint, names, prefix, is_extra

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
        if _score(fit) == _score(declared):  # a bare backbone has no head to lack, and an encoder no decoder to skip
            is_smaller = _skips_targets(declared, self._adapter_config) and not _skips_targets(
                fit, self._adapter_config
            )
            return is_smaller or (lacks_nothing and not may_lack and bool(declared.unfilled()))
        return _score(fit) > _score(declared) and (lacks_nothing or may_lack)

    def _best(self, classes: Classes, document: Document, dtype: DType, origin: Path) -> Fit:
        def attempt(model_class: Any) -> Fit:
            return self._try(classes.skeleton(model_class, document, dtype, origin))

        declared = attempt(classes.declared) if classes.declared else None
        if declared and declared.is_exact and not _skips_targets(declared, self._adapter_config):
            return declared
        fits, failures = [], []
        for model_class in classes.alternatives():
            try:
                fits.append(attempt(model_class))
            except ModelError as error:
                failures.append(error)
        if not declared and not fits:
            raise failures[0] if failures else ModelError(f"{origin} names no class of its library. {RIGHT_CONFIG}")
        best = max([*filter(None, [declared]), *fits], key=_score)
        if not classes.own_class and (best.strays or best.misplaced_adapters or not best.accounted or best.dropped()):
            fits += self._fits_of_parts((declared or best).skeleton)
        better = [fit for fit in fits if not declared or self._is_better(fit, declared)]
        return _single(better, origin) or declared or best

    def _fits_of_parts(self, whole: Skeleton) -> list[Fit]:
        """A part is a classifier only if its head was trained: the whole model has none to give it."""
        fits = []
        for part in whole.parts():
            with suppress(ModelError):
                fits.append(self._try(part))
        most = max((fit.accounted for fit in fits if fit.skeleton.labels is None), default=0)
        return [fit for fit in fits if fit.skeleton.labels is None or fit.accounted > most]

    def _is_other_architecture(self, fit: Fit) -> bool:
        """Whether the trained model has modules of a kind that the class lacks, or lacks a kind that it has."""
        parts, is_wrapped = fit.parts, self._checkpoint.location.trainer.wraps or self._prefix
        strays = [name for name in fit.strays if parts.base[name].role is not Role.BUFFER]
        strays = [name for name in strays if not self._is_extra(parts.prefix + name)]
        outside = [name for name in parts.distinct_outside() if not is_wrapped and not self._is_extra(name)]
        kinds, trained_kinds = (
            set(map(layer_pattern, fit.skeleton.shapes)),
            set(map(layer_pattern, fit.direct.values())),
        )
        has_more = outside or fit.misplaced_adapters or not kinds.issuperset(map(layer_pattern, strays))
        return bool(has_more) or not trained_kinds.issuperset(map(layer_pattern, fit.dropped()))

    def choose(self, classes: Classes, document: Document, dtype: DType, origin: Path) -> Fit | None:
        """`None` if the config names a class of its own, for which none of `classes` can stand in."""
        document = buildable(document)
        if not classes.own_class:
            fit = self._best(classes, document, dtype, origin)
            return None if classes.has_code and fit.strays and self._is_other_architecture(fit) else fit
        with suppress(ModelError):
            fit = self._best(classes, document, dtype, origin)
            if not self._is_other_architecture(fit) and _has_right_shapes(fit):
                return replace(fit, own_class=classes.own_class)
        return None


def _single(fits: list[Fit], origin: Path) -> Fit | None:
    """The one that fits best, if there are any."""
    best = [fit for fit in fits if _score(fit) == max(map(_score, fits))]
    for is_likely in (_has_right_shapes, lambda fit: not _splits_a_module(fit), _lacks_nothing):
        best = list(filter(is_likely, best)) or best if len(best) > 1 else best
    if len(best) > 1:
        raise AmbiguousClass(
            f"The tensors fit {some(fit.skeleton.name for fit in best)} alike. "
            f"Set architectures in a copy of {origin}, and pass that with --config."
        )
    return best[0] if best else None


def _lacks_nothing(fit: Fit) -> bool:
    """No sign where frozen weights may have been left out: the smaller class would always win."""
    return not fit.may_lack_frozen and not fit.unfilled()
