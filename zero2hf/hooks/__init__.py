"""Convert checkpoints while training goes on. docs/automation.md has the recipes."""

from __future__ import annotations

from typing import TYPE_CHECKING

from zero2hf.lazy_exports import lazy_exports

if TYPE_CHECKING:
    from zero2hf.hooks.for_lightning import LightningConvertCallback
    from zero2hf.hooks.for_loops import convert_in_background, wait_for_conversions
    from zero2hf.hooks.for_trainer import ConvertCallback

__all__ = ["ConvertCallback", "LightningConvertCallback", "convert_in_background", "wait_for_conversions"]

# A callback takes seconds to import, and Lightning may be absent.
if not TYPE_CHECKING:
    __getattr__, __dir__ = lazy_exports(
        __name__,
        {
            "for_lightning": ("LightningConvertCallback",),
            "for_loops": ("convert_in_background", "wait_for_conversions"),
            "for_trainer": ("ConvertCallback",),
        },
    )
