"""Wording shared by errors, warnings and reports."""

from __future__ import annotations

import re
from collections.abc import Iterable, Mapping

FIELD = re.compile(r"\{(\w+)\}")


def fill(pattern: str, fields: Mapping[str, object]) -> str:
    """In one pass, and leaving other braces alone: they may be JSON, or part of a step's name."""
    return FIELD.sub(lambda match: str(fields.get(match[1], match[0])), pattern)


def printable(text: str) -> str:
    """Escape control characters, so that a name from a checkpoint cannot drive the terminal."""
    if text.isprintable():
        return text
    return "".join(c if c.isprintable() else c.encode("unicode_escape").decode() for c in text)


def flag_of(name: str) -> str:
    return "--import" if name == "imports" else "--" + name.replace("_", "-")


def some(names: Iterable[object], most: int = 3) -> str:
    listed = [str(name) for name in names]
    rest = f" and {len(listed) - most} more" if len(listed) > most else ""
    return ", ".join(listed[:most]) + rest


def count(number: int, noun: str) -> str:
    return f"{number:,} {noun}" + ("" if number == 1 else "s")


def ranges(numbers: Iterable[int]) -> str:
    """Spell [0, 1, 2, 5] as "0-2, 5"."""
    runs: list[list[int]] = []
    for number in sorted(numbers):
        if runs and runs[-1][1] == number - 1:
            runs[-1][1] = number
        else:
            runs.append([number, number])
    return ", ".join(str(first) if first == last else f"{first}-{last}" for first, last in runs)


def size(nbytes: float) -> str:
    for unit in ("B", "kB", "MB", "GB"):
        if nbytes < 999.95:
            return f"{nbytes:.0f} B" if unit == "B" else f"{nbytes:.1f} {unit}"
        nbytes /= 1000
    return f"{nbytes:.1f} TB"
