"""Refuses a parallel size that does not divide a model, and says which would."""

from __future__ import annotations

import math
from collections.abc import Mapping

from zero2hf.errors import UsageError
from zero2hf.text import some


def require_divisor(flag: str, size: int, amounts: Mapping[str, int], otherwise: str = "") -> None:
    """`amounts` names all that `size` must divide. `otherwise` is a sentence with another way out."""
    if name := next((name for name, amount in amounts.items() if amount % size), None):
        common = math.gcd(*amounts.values())
        fitting = some((n for n in range(1, common + 1) if common % n == 0), 16)
        problem = f"{flag} {size} does not divide the model's {name} of {amounts[name]}"
        raise UsageError(f"{problem}. Use one of: {fitting}. {otherwise}".strip())
