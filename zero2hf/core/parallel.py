"""What all parallel formats share: the layout, padded rows, and which sizes divide a model."""

from __future__ import annotations

import math
from collections.abc import Mapping
from typing import NamedTuple

from zero2hf.errors import UsageError
from zero2hf.tensors import Constant, LazyTensor, join, narrow
from zero2hf.text import count, some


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


def require_divisor(
    flag: str,
    size: int,
    amounts: Mapping[str, int],
    otherwise: str = "",
    groups: tuple[str, int] = ("", 1),
    experts: int | None = None,
) -> None:
    """Refuse a parallel size that does not divide all of `amounts`, and name those that do.

    `groups` names and counts the key-value heads, which are shared out or repeated. `experts` is given where every
    rank needs one. `otherwise` is a sentence with another way out.
    """
    groups_name, group_count = groups

    def objection(number: int) -> str | None:
        if name := next((name for name, amount in amounts.items() if amount % number), None):
            return f"does not divide the model's {name} of {amounts[name]}"
        if group_count % number and number % group_count:
            return f"is neither a divisor nor a multiple of the model's {groups_name} of {group_count}"
        if experts and number > experts:
            return f"is more than the model's {count(experts, 'expert')}"
        return None

    if problem := objection(size):
        largest = math.gcd(*amounts.values()) or group_count
        fitting = (number for number in range(1, largest + 1) if largest % number == 0 and not objection(number))
        raise UsageError(f"{flag} {size} {problem}. Use one of: {some(fitting, 16)}. {otherwise}".strip())
