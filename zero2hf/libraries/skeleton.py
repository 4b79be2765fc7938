"""A library's model on the meta device: which tensors must exist, and how they are loaded and saved."""

from __future__ import annotations

from abc import ABC, abstractmethod
from collections.abc import Callable, Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf.core.model import Document, Model, Tensors
from zero2hf.errors import ModelError
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor, Shape

Read = Callable[[Tensors], dict[str, Any]]  # gives torch tensors


class Skeleton(ABC):
    """The defaults describe a plain torch module, which is saved under the names of its state dict."""

    backbone_prefix = ""  # with its dot: where a model with a head keeps the model without one
    loads_ties_apart = True  # loading leaves tied tensors apart if their saved values differ

    def __init__(self, model_class: Any, document: Document, dtype: DType, origin: Path) -> None:
        self.model_class, self.document, self.dtype, self.origin = model_class, document, dtype, origin
        self.name: str = model_class.__name__
        self.model = self.build()
        self._meta = self.model.state_dict(keep_vars=True)
        self.shapes: dict[str, Shape] = {name: tuple(tensor.shape) for name, tensor in self._meta.items()}
        self.buffers = {name for name, _ in self.model.named_buffers(remove_duplicate=False)}
        self.modules = {name for name, _ in self.model.named_modules(remove_duplicate=False)}
        self.required = list(self.shapes)
        by_identity: dict[int, list[str]] = {}
        for name, tensor in self._meta.items():
            by_identity.setdefault(id(tensor), []).append(name)
        self.ties = [names for names in by_identity.values() if len(names) > 1]

    @abstractmethod
    def build(self) -> Any:
        """A new model on the meta device."""

    def with_document(self, document: Document) -> Skeleton:
        return type(self)(self.model_class, document, self.dtype, self.origin)

    def with_trained_sizes(self, shapes: Mapping[str, Shape]) -> Skeleton:
        """This model with the library's own settings that training changed, as far as the tensors' `shapes` tell."""
        return self

    @property
    def vocabulary(self) -> int | None:
        return None

    @property
    def labels(self) -> int | None:
        """How many a classifier has."""
        return None

    @property
    def is_from_newer_release(self) -> bool:
        return False

    @property
    def tie_changes_forward(self) -> bool:
        return False

    @property
    def submodels(self) -> list[str]:
        """The prefixes of the smallest models that this one is composed of."""
        return []

    def parts(self) -> Iterator[Skeleton]:
        """The models inside this one that can be loaded and trained alone."""
        return iter(())

    def around(self, part: Skeleton) -> Whole | None:
        """This model with the config of `part` in its place, if it has one."""
        return None

    def renamed(self, name: str) -> str:
        """A saved name after the renames of loading, before any fusing or splitting."""
        return name

    def target(self, name: str) -> str | None:
        """The first tensor of the model that a saved name goes into."""
        renamed = self.renamed(name)
        return renamed if renamed in self.shapes else None

    def ignores(self, name: str) -> bool:
        """Whether the class expects saved models to hold this tensor, and has no use for it."""
        return False

    def holds_floats(self, name: str) -> bool:
        floating: bool = self._meta[name].is_floating_point()
        return floating

    def dtype_of(self, name: str) -> DType:
        """The dtype of a tensor in the saved model."""
        return self.dtype if self.holds_floats(name) else DType.of(self._meta[name].dtype)

    def load(self, saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """What loading would make of tensors under saved names. Those without a place are left out."""
        return {target: tensor for name, tensor in saved.items() if (target := self.target(name))}

    def with_ties(self, loaded: dict[str, LazyTensor]) -> dict[str, LazyTensor]:
        """Add the tied names that a saved model leaves out."""
        for tie in self.ties:
            if present := next(filter(loaded.__contains__, tie), None):
                loaded = dict.fromkeys(tie, loaded[present]) | loaded
        return loaded

    def as_loaded(self, saved: Mapping[str, LazyTensor]) -> dict[str, LazyTensor]:
        """What the model holds after loading `saved`, ties included, and then what it has no place for."""
        loaded = self.with_ties(self.load(saved))
        return loaded | {name: tensor for name, tensor in saved.items() if self.target(name) is None}

    def save(self, tensors: Mapping[str, LazyTensor], like: Collection[str], only: bool) -> Tensors:
        """What saving would write.

        A library that converts names undoes the conversions that loading the names `like` takes, and unless `only`,
        also the usual ones.
        """
        values = {name: tensors[name] for name in self.required}
        return Tensors(values, self.buffers & values.keys(), dtypes={name: self.dtype_of(name) for name in values})


@dataclass(frozen=True)
class Whole:
    """A model of which a part was trained."""

    skeleton: Skeleton
    names: Mapping[str, str]  # its name for each tensor of the part that it has a place for


@dataclass(frozen=True)
class Classes:
    """The classes that a config can stand for."""

    skeleton: Callable[[Any, Document, DType, Path], Any]  # builds the `Skeleton` of one of them
    declared: Any | None  # what the config, or an adapter's task, names
    alternatives: Callable[[], Iterable[Any]] = tuple  # the others, found late: importing one is not free
    own_class: str | None = None  # what the config names, if that is not loaded and the classes can only stand in
    has_code: bool = False  # the config names code for the model, which was not run


def subclasses(parent: Any) -> Iterator[Any]:
    """All that are imported, which is how a user's own model class is found."""
    for child in parent.__subclasses__():
        yield child
        yield from subclasses(child)


@contextmanager
def needing_extra(extra: str, config: Path) -> Iterator[None]:
    """Surrounds the import of an optional library."""
    try:
        yield
    except (ImportError, RuntimeError) as error:  # lazy modules turn the first into the second
        raise ModelError(
            f"{config} needs {extra}, which cannot be imported: {error!s:.200}. "
            f"Install it with: pip install 'zero2hf[{extra}]'"
        ) from error


def warn_unchecked(library: str, name: str, document: Document, options: ModelOptions, notes: Notes) -> None:
    """Say that the model `name`, which has the config `document`, is exported without a skeleton."""
    message = "The tensors keep their training names and were not checked against a model"
    if options.no_model_check:
        notes.warn(f"{message}.")
        return
    if document.get("auto_map") and not options.trust_remote_code:
        remedy = " --trust-remote-code runs its code to check them."
    else:
        remedy = "" if options.imports else " --import MODULE brings in your own class."
    notes.warn(f"{message}, since {library} has no class for {name}.{remedy}")


def no_class(library: str, model: Model) -> ModelError:
    return ModelError(f"{library} has no class for {model.config_path}. Pass imports= or trust_remote_code=True.")
