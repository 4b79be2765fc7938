"""Refuses a parallel size that does not divide a model, and says which would."""

from __future__ import annotations

import math
from collections.abc import Mapping

from zero2hf.errors import UsageError
from zero2hf.text import some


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
