"""Convert checkpoints while training goes on. docs/automation.md has the recipes."""

from __future__ import annotations

import importlib
from typing import TYPE_CHECKING, Any

from zero2hf.hooks.for_loops import convert_in_background, wait_for_conversions

if TYPE_CHECKING:
    from zero2hf.hooks.for_lightning import LightningConvertCallback
    from zero2hf.hooks.for_trainer import ConvertCallback

__all__ = ["ConvertCallback", "LightningConvertCallback", "convert_in_background", "wait_for_conversions"]

# Each takes seconds to import, and Lightning may be absent.
_LAZY = {"ConvertCallback": "for_trainer", "LightningConvertCallback": "for_lightning"}


def __getattr__(name: str) -> Any:
    if name not in _LAZY:
        raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
    return getattr(importlib.import_module(f"{__name__}.{_LAZY[name]}"), name)
