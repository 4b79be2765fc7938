"""Fits a checkpoint's tensors to a class: which has which place."""

from __future__ import annotations

from collections.abc import Collection, Iterator
from dataclasses import dataclass
from itertools import permutations

from zero2hf.core.checkpoint import Role
from zero2hf.errors import ModelError
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models.adapter_names import MODULES_TO_SAVE
from zero2hf.models.matching.prefix import layer_pattern
from zero2hf.models.training_names import SplitWeights
from zero2hf.tensors import LazyTensor, Shape
from zero2hf.text import some

RIGHT_CONFIG = "Give --config the config that training used, or --base its model."
_ROW_AXIS = {"lora_embedding_A": 1, "lora_B": 0}  # along which a LoRA factor shows the vocabulary


@dataclass
class Fit:
    """A checkpoint's tensors, sorted by their place in one class."""

    skeleton: Skeleton
    parts: SplitWeights
    may_lack_frozen: bool
    resized: bool = False  # the vocabulary is not the config's
    own_class: str | None = None  # the class that was trained, if the skeleton's only stands in for it

    def __post_init__(self) -> None:
        self.direct: dict[str, str] = {}  # training name to the model's
        self.converted: list[str] = []  # named as another release of transformers would
        self.strays: list[str] = []
        shapes, backbone = self.skeleton.shapes, self.skeleton.backbone_prefix
        taken = {None, *self.parts.base.keys() & shapes}
        for name, weight in self.parts.base.items():
            # A trained backbone lacks the prefix that it has inside a model with a head.
            own = name if name in shapes or backbone + name in self.parts.base else backbone + name
            transposed = weight.tensor and own in shapes and _is_transposed(weight.tensor.shape, shapes[own])
            if own in shapes and not transposed:
                self.direct[name] = own
            elif transposed or self.skeleton.target(name) not in taken:
                self.converted.append(name)
            else:
                self.strays.append(name)

    def place(self, tensors: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """`tensors`, which have training names, under the model's names."""
        converted = self.skeleton.load({name: tensors[name] for name in self.converted if name in tensors})
        return converted | {own: tensors[name] for name, own in self.direct.items() if name in tensors}

    def model_name(self, name: str) -> str | None:
        """For a training name that is one whole tensor of the model."""
        renamed = self.direct.get(name) or (name if name in self.skeleton.shapes else None)
        renamed = renamed or self.skeleton.renamed(name)
        return renamed if renamed in self.skeleton.shapes else None

    def _holds(self, module: str) -> bool:
        """Whether an adapter on `module` finds it when loaded: under that name, or one that PEFT converts."""
        if module in self.skeleton.modules:
            return True
        target, backbone = self.skeleton.target(f"{module}.weight"), self.skeleton.backbone_prefix
        return target is not None and target.removeprefix(backbone) != f"{module}.weight".removeprefix(backbone)

    def has_own_names(self, modules: Collection[str]) -> bool:
        """Whether this release of transformers names the model, and `modules` in it, as training did."""
        if lost := sorted(name for name in modules if not self._holds(name)):
            raise ModelError(
                f"The adapter sits on {some(lost)}, which {self.skeleton.name} lacks as {self.skeleton.origin} "
                f"describes it. {RIGHT_CONFIG}"
            )
        return self.skeleton.modules.issuperset(modules) and not self.converted

    def twins(self, own: Collection[str]) -> Iterator[tuple[str, str]]:
        """Names that the checkpoint lacks, each with one in `own` that may be the same tensor.

        A checkpoint records its ties. So where frozen weights were left out, a trained tensor is not the
        twin of a name that is simply absent, whatever the config says: that one was frozen, and apart.
        """
        weights = self.parts.base if self.may_lack_frozen else {}
        trained = {self.model_name(name) for name, weight in weights.items() if weight.role is Role.TRAINED}
        for tie in self.skeleton.ties:
            for name, twin in permutations(tie, 2):
                if name not in own and twin in own and twin not in trained:
                    yield name, twin

    def unfilled(self) -> list[str]:
        """What the model needs and the checkpoint has no values for."""
        have = set(self.place(self.parts.tensors))
        have.update([name for name, _ in self.twins(have)])
        return [name for name in self.skeleton.required if name not in have]

    def dropped(self) -> list[str]:
        """Of `unfilled`, what the trained model did not have, and a base must not bring back.

        That excludes a whole tower that training deleted, and the rest of a model of which it saved no layer.
        """
        if self.may_lack_frozen or self.parts.packed:
            return []
        have, submodels = self.place(self.parts.tensors), self.skeleton.submodels
        if all(layer_pattern(name) == name for name in have):
            return []
        present = tuple(prefix for prefix in submodels if any(name.startswith(prefix) for name in have))
        lacking = [name for name in self.unfilled() if name not in self.skeleton.buffers]
        return [name for name in lacking if not submodels or name.startswith(present)]

    def observed_shapes(self) -> Iterator[tuple[str, Shape]]:
        """The shapes that the checkpoint shows, by the model's names."""
        for name, tensor in self.place(self.parts.tensors).items():
            yield name, tensor.shape
        for tensors in self.parts.adapters.values():
            for parsed, weight in tensors.items():
                if not weight.tensor:
                    continue
                if parsed.attribute == MODULES_TO_SAVE and (own := self.model_name(parsed.module + parsed.rest)):
                    yield own, weight.tensor.shape
                elif parsed.attribute in _ROW_AXIS and (own := self.model_name(f"{parsed.module}.weight")):
                    rows, *rest = self.skeleton.shapes[own]
                    if rows == self.skeleton.vocabulary and layer_pattern(own) == own and len(rest) == 1:
                        yield own, (weight.tensor.shape[_ROW_AXIS[parsed.attribute]], *rest)

    @property
    def adapted(self) -> set[str]:
        """The modules that carry an adapter."""
        return {name.module for name in self.parts.adapter_names if name.owner}

    @property
    def misplaced_adapters(self) -> list[str]:
        """The modules that carry an adapter and that the model lacks."""
        return [module for module in self.adapted if not self._holds(module)]

    @property
    def accounted(self) -> int:
        """How many tensors and adapted modules have a place."""
        return len(self.direct) + len(self.converted) + len(self.adapted) - len(self.misplaced_adapters)

    @property
    def is_exact(self) -> bool:
        """Whether no other class could fit better."""
        everything = len(self.parts.base) + len(self.parts.outside) + len(self.adapted)
        as_named = all(name == own for name, own in self.direct.items())
        return self.accounted == everything and as_named and (self.may_lack_frozen or not self.unfilled())


def _is_transposed(found: Shape, expected: Shape) -> bool:
    return len(found) == 3 and found != expected and (found[0], found[2], found[1]) == expected
