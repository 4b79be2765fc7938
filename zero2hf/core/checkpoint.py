"""What every reader produces."""

from __future__ import annotations

import hashlib
from collections import Counter
from collections.abc import Callable, Iterable, Iterator, Sequence
from dataclasses import dataclass, field
from enum import Enum
from typing import cast

from zero2hf.containers.bundle import Bundle
from zero2hf.core.location import Location
from zero2hf.engine.blocks import reads_of
from zero2hf.tensors import DType, LazyTensor, Shape, SourceFile, Storage


class Role(Enum):
    TRAINED = "trained"
    FROZEN = "frozen"
    BUFFER = "buffer"


@dataclass(frozen=True)
class Weight:
    tensor: LazyTensor | None  # None: the checkpoint names it, but left its values out
    role: Role
    dtype: DType  # in the running model; `tensor` is wider when it is a master
    tied_to: str | None = None  # the first name of the same tensor


Weights = dict[str, Weight]
ShapeOf = Callable[[str], Shape | None]  # the model's shape for a training name, if there is a model


@dataclass(frozen=True)
class Checkpoint:
    """The tensors of one save. A format subclasses this for what else it knows, and alone sees the subclass."""

    location: Location
    weights: Weights  # by training name
    precision: DType
    step: int | None = None
    files: Sequence[SourceFile] = field(default=(), repr=False)  # all that were read, if only for names and shapes
    settings: str = ""  # training's, in any spelling that is the same for each save of one run
    frozen_excluded: bool = False  # known to be saved without frozen parameters, should there be any
    may_lack_frozen: bool = False  # that, or the files do not show whether it was
    frozen_on_request: bool = False  # it surely lacks what it does not list, and --base says that this was frozen
    records_ties: bool = True  # otherwise tied weights are stored as copies, which must be equal
    records_precision: bool = True  # otherwise it is an adapter alone, and the model's is its base's

    def with_model_names(self, weights: Weights, prefix: str, in_model: Callable[[str], bool]) -> Weights:
        """Undo what the training framework did to the model's modules. `weights` are those under `prefix`."""
        return weights

    @property
    def tensors(self) -> dict[str, LazyTensor]:
        return {name: weight.tensor for name, weight in self.weights.items() if weight.tensor is not None}


_TRANSPARENT = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"})


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _TRANSPARENT)


def main_dtype(tensors: Iterable[LazyTensor]) -> DType:
    numel: Counter[DType] = Counter()
    for tensor in tensors:
        numel[tensor.dtype] += tensor.numel
    return numel.most_common(1)[0][0]


def _witnesses(tensors: Iterable[LazyTensor]) -> Iterator[tuple[int, object]]:
    """The size and CRC of each storage at its first use. A bundle speaks as its members would."""
    groups: dict[int, object] = {}
    plain: set[Storage] = set()
    bundled: dict[Bundle, bytearray] = {}
    for storages, offset, nbytes in reads_of(tensors):
        if isinstance(first := storages[0], Bundle):
            for member in first.members(offset, nbytes):
                size = first.edges[member + 1] - first.edges[member]
                for bundle in cast(tuple[Bundle, ...], storages):
                    seen = bundled.get(bundle) or bundled.setdefault(bundle, bytearray(len(bundle.crcs)))
                    if not seen[member]:
                        seen[member] = True
                        yield size, bundle.crcs[member]
        elif id(storages) not in groups:
            groups[id(storages)] = storages
            for storage in storages:
                if storage not in plain:
                    plain.add(storage)
                    file = storage.file
                    yield storage.nbytes, (file.size, file.modified_ns) if storage.crc is None else storage.crc


def fingerprint(tensors: Iterable[LazyTensor]) -> str:
    """Changes when the content of `tensors` does, and reads none of it.

    It goes by the stored CRCs, so copying or stripping a checkpoint keeps it. Where a file has none,
    only its size and time of modification can speak for it.
    """
    digest = hashlib.sha256()
    for nbytes, witness in _witnesses(tensors):
        digest.update(f"{nbytes} {witness};".encode())
    return digest.hexdigest()
