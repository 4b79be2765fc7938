"""What sweeps and hooks report."""

from __future__ import annotations

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path
from typing import Literal

Status = Literal["converted", "already converted", "dry run", "saving", "deleted", "failed"]
_WORDS = {"dry run": "would be converted", "saving": "still being saved", "deleted": "deleted before it was done"}


@dataclass(frozen=True)
class SweptStep:
    """What became of one step."""

    status: Status
    checkpoint: Path
    step: int | None = None
    """The number in its name."""
    output_dir: Path | None = None
    """The export, if there is one: the model's folder, or else the adapter's."""
    stripped: bool = False
    """Whether this sweep stripped it, or with `dry_run` would."""
    error: str | None = None


@dataclass(frozen=True)
class Sweep:
    """What `sweep` or a hook did."""

    ok: bool
    """No step failed."""
    steps: tuple[SweptStep, ...]
    """Newest first."""


def summed_up(steps: Iterable[SweptStep]) -> Sweep:
    listed = tuple(steps)
    return Sweep(all(step.status != "failed" for step in listed), listed)


def in_words(step: SweptStep) -> str:
    words = _WORDS.get(step.status, step.status) + (", stripped" if step.stripped else "")
    detail = step.error or step.output_dir
    return f"{step.checkpoint}: {words}" + (f": {detail}" if detail else "")
