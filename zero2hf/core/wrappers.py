"""Modules that wrap another and show in its parameters' names without changing its weights."""

from __future__ import annotations

_TRANSPARENT = frozenset({"_orig_mod", "_checkpoint_wrapped_module", "_fsdp_wrapped_module", "_forward_module"})


def without_wrappers(name: str) -> str:
    return ".".join(part for part in name.split(".") if part not in _TRANSPARENT)
