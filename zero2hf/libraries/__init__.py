"""The libraries that load an export, and so say what it must hold."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.options import ModelOptions

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton


def skeleton_of(config: Path | None, options: ModelOptions) -> Skeleton | None:
    """The model that a saved folder's config declares, if a library knows it."""
    if config is None or options.no_model_check:
        return None
    from zero2hf.libraries.transformers.classes import declared_skeleton

    return declared_skeleton(config, options)
