"""What all parallel formats share: the layout, padded rows, and which sizes divide a model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from zero2hf.errors import UsageError
from zero2hf.tensors import Constant, LazyTensor, join, narrow
from zero2hf.text import some


class Layout(NamedTuple):
    """How a model is spread over ranks."""

    tp: int = 1
    pp: int = 1
    ep: int = 1


def with_rows(tensor: LazyTensor, rows: int) -> LazyTensor:
    """Cut off, or filled up with zeros."""
    if (missing := rows - tensor.shape[0]) > 0:
        return join([tensor, Constant(tensor.dtype, (missing, *tensor.shape[1:]))])
    return narrow(tensor, 0, 0, rows) if missing else tensor


def require_divisor(flag: str, size: int, amounts: Mapping[str, int], otherwise: str = "", groups: int = 1) -> None:
    """`size` must divide all of `amounts`, and divide or be a multiple of the query `groups`.

    `otherwise` is a sentence with another way out.
    """

    def misfit(number: int) -> str | None:
        named = (f"{name} of {amount}" for name, amount in amounts.items() if amount % number)
        return next(named, f"num_query_groups of {groups}" if groups % number and number % groups else None)

    if problem := misfit(size):
        common = math.gcd(*amounts.values()) or groups
        fitting = some((n for n in range(1, common + 1) if common % n == 0 and not misfit(n)), 16)
        raise UsageError(
            f"{flag} {size} does not divide the model's {problem}. Use one of: {fitting}. {otherwise}".strip()
        )
