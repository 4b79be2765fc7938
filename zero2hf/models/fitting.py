"""Fits a checkpoint's tensors to a transformers class: which class, under which prefix, at which sizes."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from pathlib import Path

from zero2hf.checkpoints.checkpoint import Checkpoint
from zero2hf.checkpoints.deepspeed.experts import undo_autoep
from zero2hf.errors import ModelError
from zero2hf.models import config_edits
from zero2hf.models.blueprint import Blueprint
from zero2hf.models.classes import Classes
from zero2hf.models.config_edits import Document
from zero2hf.models.prefix import match_prefix
from zero2hf.models.training_names import Sorted, TrainingNames
from zero2hf.notes import Notes
from zero2hf.tensors import DType, LazyTensor, Shape
from zero2hf.text import some


@dataclass
class Fit:
    blueprint: Blueprint
    parts: Sorted
    resized: bool = False

    def __post_init__(self) -> None:
        self.direct: dict[str, str] = {}  # training name to the model's
        self.converted: list[str] = []  # named as another release of transformers would
        self.strays: list[str] = []
        shapes, backbone = self.blueprint.shapes, f"{self.blueprint.model.base_model_prefix}."
        taken = {None, *self.parts.base.keys() & shapes}
        for name, weight in self.parts.base.items():
            # A trained backbone lacks the prefix that it has inside a model with a head.
            own = name if name in shapes or backbone + name in self.parts.base else backbone + name
            transposed = weight.tensor and own in shapes and _is_transposed(weight.tensor.shape, shapes[own])
            if own in shapes and not transposed:
                self.direct[name] = own
            elif transposed or self.blueprint.conversions.target(name) not in taken:
                self.converted.append(name)
            else:
                self.strays.append(name)

    def place(self, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """`tensors`, which have training names, under the model's names."""
        converted = self.blueprint.load({name: tensors[name] for name in self.converted if name in tensors})
        return converted | {own: tensors[name] for name, own in self.direct.items() if name in tensors}

    def model_name(self, name: str) -> str | None:
        """For a training name that is one whole tensor of the model."""
        renamed = self.direct.get(name) or (name if name in self.blueprint.shapes else None)
        renamed = renamed or self.blueprint.conversions.renamed(name)
        return renamed if renamed in self.blueprint.shapes else None

    def has_own_names(self, modules: Iterable[str]) -> bool:
        """Whether this release of transformers names the model, and `modules` in it, as training did."""
        absent = set(modules) - {name for name, _ in self.blueprint.model.named_modules(remove_duplicate=False)}
        if lost := sorted(name for name in absent if not self.blueprint.conversions.target(f"{name}.weight")):
            raise ModelError(
                f"The adapter sits on {some(lost)}, which {self.blueprint.name} lacks as {self.blueprint.origin} "
                "describes it. Check --config and --prefix, or pass --no-model-check."
            )
        return not absent and not self.converted

    def unfilled(self) -> list[str]:
        """What the model needs and the checkpoint has no values for."""
        have = set(self.place(self.parts.tensors))
        have.update(name for tie in self.blueprint.ties if have.intersection(tie) for name in tie)
        return [name for name in self.blueprint.required if name not in have]

    def observed_shapes(self) -> Iterator[tuple[str, Shape]]:
        for name, tensor in self.place(self.parts.tensors).items():
            yield name, tensor.shape
        for tensors in self.parts.adapters.values():
            for parsed, weight in tensors.items():
                whole = parsed.attribute == "modules_to_save" and self.model_name(parsed.module + parsed.rest)
                if whole and weight.tensor:
                    yield whole, weight.tensor.shape

    @property
    def accounted(self) -> int:
        saved = (parsed for parsed in self.parts.adapter_names if parsed.attribute == "modules_to_save")
        return len(self.direct) + len(self.converted) + sum(bool(self.model_name(p.module + p.rest)) for p in saved)


def _is_transposed(found: Shape, expected: Shape) -> bool:
    return len(found) == 3 and found != expected and (found[0], found[2], found[1]) == expected


class Fitter:
    def __init__(self, checkpoint: Checkpoint, names: TrainingNames, prefix: str | None, notes: Notes) -> None:
        self._checkpoint, self._names, self._prefix, self._notes = checkpoint, names, prefix, notes

    def _try(self, blueprint: Blueprint) -> Fit:
        prefix = match_prefix(
            self._names.evidence(),
            self._names.weights,
            blueprint.shapes,
            lambda name: blueprint.conversions.target(name) is not None,
            self._prefix or self._names.peft_root(),
            self._checkpoint.location.trainer,
        )
        parts = self._names.sort(prefix, blueprint.shapes.__contains__)
        if blocks := [block.removeprefix(prefix) for block in self._checkpoint.expert_blocks]:
            parts.base = undo_autoep(parts.base, blocks, blueprint.shapes.__contains__)
        return Fit(blueprint, parts)

    def choose(self, classes: Classes, document: Document, dtype: DType, origin: Path) -> Fit:
        """The declared class, unless another of its model type has a place for more and lacks nothing."""
        declared = classes.declared and self._try(
            Blueprint(classes.declared, classes.config_class, document, dtype, origin)
        )
        best = declared
        if not declared or declared.accounted < len(declared.parts.base) + len(declared.parts.outside):
            fits = []
            for model_class in classes.alternatives():
                try:
                    fits.append(self._try(Blueprint(model_class, classes.config_class, document, dtype, origin)))
                except ModelError:
                    continue
            better = [fit for fit in fits if fit.accounted > (declared.accounted if declared else -1)]
            complete = [fit for fit in better if not fit.unfilled()]
            best = self._single(complete or ([] if declared else better), origin) or declared
        if not best:
            raise ModelError(f"No class of transformers can be built from {origin}. Pass --no-model-check.")
        named = some(document.get("architectures") or ())
        if named and named != best.blueprint.name:
            self._notes.warn(f"{origin} says {named}, but the checkpoint is a {best.blueprint.name}: exported as one.")
        return best

    @staticmethod
    def _single(fits: list[Fit], origin: Path) -> Fit | None:
        most = [fit for fit in fits if fit.accounted == max(other.accounted for other in fits)]
        plainest = [fit for fit in most if len(fit.direct) == max(len(other.direct) for other in most)]
        if len(plainest) > 1:
            raise ModelError(
                f"The tensors fit {some(fit.blueprint.name for fit in plainest)} alike. "
                f"Set architectures in {origin}, or in a copy given with --config."
            )
        return plainest[0] if plainest else None


def resize(fit: Fit, notes: Notes) -> Fit:
    """Follow the tensors where training changed the vocabulary or the number of labels."""
    fit = Fit(fit.blueprint, fit.parts)  # the trainer's own adapter file may have added tensors
    blueprint = fit.blueprint
    document, resized = blueprint.document, False
    changes = {
        (blueprint.shapes[name][0], shape[0])
        for name, shape in fit.observed_shapes()
        if shape and shape != blueprint.shapes[name] and shape[1:] == blueprint.shapes[name][1:]
    }
    remarks = []
    for old, new in sorted(changes):
        if old == blueprint.vocabulary:
            document, resized = config_edits.with_vocabulary(document, old, new), True
            remarks.append(f"The vocabulary was resized in training: the config now says {new}, not {old}.")
        elif old == blueprint.model.config.num_labels and "Classification" in blueprint.name:
            document = config_edits.with_labels(document, new)
            remarks.append(f"The head has {new} labels, not {old}: the config now says so, with stock names.")
    if remarks:
        fit = Fit(blueprint.with_document(document), fit.parts, resized)
    for name, shape in fit.observed_shapes():
        if shape != fit.blueprint.shapes[name]:
            raise ModelError(
                f"{name} has the shape {shape} in the checkpoint, but {fit.blueprint.shapes[name]} by "
                f"{blueprint.origin}. Pass --config with the config that training used, or --no-model-check."
            )
    for remark in remarks:
        notes.warn(remark)
    return fit
