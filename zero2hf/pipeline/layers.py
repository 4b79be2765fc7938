"""Sums up a comparison by layer."""

from __future__ import annotations

import math
import re
from collections import defaultdict
from collections.abc import Mapping, Sequence
from dataclasses import dataclass

from zero2hf.engine.compare import Difference, sums_of_squares
from zero2hf.engine.reader import Reader
from zero2hf.tensors import LazyTensor


@dataclass(frozen=True)
class LayerChange:
    name: str
    tensors: int
    unchanged: int
    """How many of its tensors are equal in both."""
    relative_change: float
    """The Euclidean norm of the second less the first, over that of the first."""


def _layer_of(name: str) -> str:
    """A name up to its first number, or else its module."""
    numbered = re.match(r"(.*?\.)??\d+(?=\.)", name)
    return numbered[0] if numbered else name.rpartition(".")[0] or name


def _natural(name: str) -> list[tuple[str, int]]:
    return [(text, int(number or 0)) for text, number in re.findall(r"(\D*)(\d{0,18})", name)]


def by_layer(
    pairs: Mapping[str, tuple[LazyTensor, LazyTensor]], differences: Sequence[Difference], reader: Reader
) -> tuple[LayerChange, ...]:
    """What is equal in a layer that has changed is read once more, for its norm. Equal layers cost nothing."""
    layers: dict[str, list[tuple[LazyTensor, Difference]]] = defaultdict(list)
    for (name, (first, _)), difference in zip(pairs.items(), differences, strict=True):
        layers[_layer_of(name)].append((first, difference))
    changed = (members for members in layers.values() if any(each.elements for _, each in members))
    rests = sums_of_squares({first: each.equal_spans for members in changed for first, each in members}, reader)

    def summed_up(name: str) -> LayerChange:
        members = layers[name]
        distance = sum(each.squared_distance for _, each in members)
        norm = sum(each.squared_norm + rests.get(first, 0.0) for first, each in members)
        change = distance and (math.sqrt(distance / norm) if 0 < norm < math.inf else math.inf)
        return LayerChange(name, len(members), sum(not each.elements for _, each in members), change)

    return tuple(map(summed_up, sorted(layers, key=_natural)))
