"""The hook for training loops of one's own, with DeepSpeed or accelerate."""

from __future__ import annotations

import os
import sys
from collections.abc import Sequence
from typing import Any

from zero2hf.errors import UsageError
from zero2hf.filesystems.files import PathLike
from zero2hf.hooks.background import Background, refused
from zero2hf.hooks.results import Sweep, SweptStep, summed_up

_backgrounds: dict[str, Background] = {}  # by their settings
_refusals: list[SweptStep] = []


def _is_first_rank() -> bool:
    distributed = sys.modules.get("torch.distributed")
    if distributed and distributed.is_available() and distributed.is_initialized():
        return bool(distributed.get_rank() == 0)
    return os.environ.get("RANK", "0") == "0"


def convert_in_background(
    checkpoint_dir: PathLike,
    output: PathLike | None = None,
    *,
    tag: str | None = None,
    only_last: bool = False,
    then: str | Sequence[str] | None = None,
    **options: Any,
) -> None:
    """Call it after each save, on all ranks or only the first. It returns at once; the process waits as it exits.

    `output` and `then` are as for `zero2hf.sweep`, and `options` are those of `zero2hf.convert`. It logs what goes
    wrong, even a wrong option, and raises nothing: hours of training are at stake by the first call.
    """
    if not _is_first_rank():
        return
    try:
        background = Background(output, only_last, then, options)
    except UsageError as error:
        _refusals.append(refused(checkpoint_dir, error))
        return
    _backgrounds.setdefault(background.settings, background).submit(checkpoint_dir, tag)


def wait_for_conversions() -> Sweep:
    """Wait for what `convert_in_background` was given, and tell how it went. Other ranks get no steps."""
    steps = [*_refusals, *(step for background in _backgrounds.values() for step in background.finish().steps)]
    _backgrounds.clear()
    _refusals.clear()
    return summed_up(steps)
