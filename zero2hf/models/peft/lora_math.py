"""LoRA's and DoRA's arithmetic as lazy tensors: summed in float32, a block of rows at a time."""

from __future__ import annotations

import math
from collections.abc import Sequence
from typing import TYPE_CHECKING

from zero2hf.tensors import (
    ColumnNorms,
    LazyTensor,
    RowWise,
    join,
    narrow,
    permute,
    reshape,
    stack,
)

if TYPE_CHECKING:
    from torch import Tensor

_FEWEST_ROWS = 8


def _matrix(tensor: LazyTensor) -> LazyTensor:
    """A convolution's kernel is a matrix with one row for each output channel."""
    return reshape(tensor, (tensor.shape[0], math.prod(tensor.shape[1:])))


def _product(left: Tensor, right: Tensor) -> Tensor:
    """BLAS rounds differently for very few rows, which would make a row's bits depend on where a block ends."""
    if len(left) >= _FEWEST_ROWS:
        return left @ right
    return (left.repeat(_FEWEST_ROWS, 1)[:_FEWEST_ROWS] @ right)[: len(left)]


def add_update(weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, transposed: bool) -> LazyTensor:
    """`weight + scale * b @ a`; `transposed` where the weight is stored as (in, out)."""
    left, right = _matrix(b), _matrix(a)
    if transposed:
        left, right = permute(right, 1, 0), permute(left, 1, 0)
    if left.shape[1] != right.shape[0] or (left.shape[0], right.shape[1]) != _matrix(weight).shape:
        raise ValueError(f"factors of {b.shape} and {a.shape} do not make a weight of {weight.shape}")

    def add(rows: Tensor, which: slice, left: Tensor, right: Tensor) -> Tensor:
        return rows.add_(_product(left[which], right).mul_(scale))

    return RowWise(weight, add, left, right, by_row=1)


def add_expert_updates(weight: LazyTensor, a: LazyTensor, b: LazyTensor, scale: float, transposed: bool) -> LazyTensor:
    """For fused experts, PEFT stacks each expert's `a` by rows and interleaves the columns of `b`."""
    experts = weight.shape[0]
    rank = a.shape[0] // experts
    by_expert = reshape(b, (b.shape[0], rank, experts))
    return stack(
        [
            add_update(
                reshape(narrow(weight, 0, expert, 1), weight.shape[1:]),
                narrow(a, 0, expert * rank, rank),
                narrow(by_expert, 2, expert, 1),
                scale,
                transposed,
            )
            for expert in range(experts)
        ]
    )


def normalise(weight: LazyTensor, magnitude: LazyTensor, transposed: bool) -> LazyTensor:
    """DoRA: give each output channel of `weight` its trained length."""
    if magnitude.numel != weight.shape[1 if transposed else 0]:
        raise ValueError(f"{magnitude.numel} magnitudes do not fit a weight of {weight.shape}")
    magnitude = reshape(magnitude, (magnitude.numel,))
    if transposed:
        return RowWise(weight, lambda rows, _, wanted, norms: rows.mul_(wanted / norms), magnitude, ColumnNorms(weight))
    return RowWise(
        weight, lambda rows, which, wanted: rows.mul_((wanted[which] / rows.norm(dim=1))[:, None]), magnitude
    )


def add_scaled(bias: LazyTensor, update: LazyTensor, scale: float) -> LazyTensor:
    if bias.shape != update.shape:
        raise ValueError(f"an update of {update.shape} does not fit a bias of {bias.shape}")
    return RowWise(bias, lambda rows, which, update: rows.add_(update[which, None] * scale), update)


def replace_rows(weight: LazyTensor, indices: Sequence[int], rows: LazyTensor) -> LazyTensor:
    if rows.shape != (len(set(indices)), *weight.shape[1:]) or not all(0 <= i < weight.shape[0] for i in indices):
        raise ValueError(f"{rows.shape[0]} trained tokens do not fit the indices in the config")
    parts, done = [], 0
    for position, index in sorted(enumerate(indices), key=lambda pair: pair[1]):
        parts += [narrow(weight, 0, done, index - done), narrow(rows, 0, position, 1)]
        done = index + 1
    return join([*parts, narrow(weight, 0, done, weight.shape[0] - done)])
