"""Spares a process that only converts the imports that running a model would need.

With any model, transformers brings in torch's compiler, symbolic shapes, distributed tensors and SciPy: 1,300
modules and 100 MB. A model on the meta device needs a few trivial names of them, which stand-ins supply; asking
for another imports the real module. Code may also count on what an import does on the side, so this is done only
for the releases in `TRIED`, and ends when another library is imported. Before adding a release,
run `python -m scripts.lean_imports`.
"""

from __future__ import annotations

import builtins
import importlib
import re
import sys
from collections.abc import Callable, Mapping, Sequence
from functools import cache
from typing import Any

TRIED = {"torch": ("2.13.",), "transformers": ("5.27.",)}
_UNTRIED_CODE = ("peft", "diffusers", "sentence_transformers", "transformers_modules")

_is_converter = False
_real_import = builtins.__import__


class _StandIn:
    def __init__(self, module: str, **names: Any) -> None:
        vars(self).update(names, __name__=module)

    def __getattr__(self, name: str) -> Any:
        return getattr(importlib.import_module(vars(self)["__name__"]), name)


def _until_called(module: str, name: str) -> _StandIn:
    def call(*arguments: Any, **keywords: Any) -> Any:
        return getattr(importlib.import_module(module), name)(*arguments, **keywords)

    return _StandIn(module, **{name: call})


def _unchanged(function: Callable[..., Any] | None = None, *_: object, **__: object) -> Callable[..., Any]:
    """A decorator that tells the compiler something, where nothing is compiled."""
    return _unchanged if function is None else function


_COMPILER = _StandIn("torch._dynamo", disable=_unchanged, allow_in_graph=_unchanged, assume_constant_result=_unchanged)
_HIGHER_ORDER = "torch._dynamo._trace_wrapped_higher_order_op"
_SYMBOLIC = "torch.fx.experimental.symbolic_shapes"
# Until that module is imported, every size is a plain number.
_CONCRETE = _StandIn(
    _SYMBOLIC,
    **dict.fromkeys(
        ("expect_true", "guard_or_false", "guard_or_true", "guard_size_oblivious", "statically_known_true"), bool
    ),
    guarding_hint_or_throw=lambda size: size,
    has_guarding_hint=lambda _: True,
    sym_eq=lambda one, other: tuple(one) == tuple(other) if isinstance(one, (tuple, list)) else one == other,
    is_nested_int=lambda _: False,
    sym_and=lambda *conditions: all(conditions),
    sym_or=lambda *conditions: any(conditions),
)
_META_KERNELS = r"torch(\._prims|\._prims_common|\._refs|\._meta_registrations)?"
# For each module: which modules get a stand-in for it, and that.
_STAND_INS = {
    "torch._dynamo": (r"torch\.(_compile|compiler)", _StandIn("torch")),
    _HIGHER_ORDER: (r"transformers\.masking_utils", _until_called(_HIGHER_ORDER, "TransformGetItemToIndex")),
    _SYMBOLIC: (_META_KERNELS, _CONCRETE),
    "sympy": (r"torch\._prims_common", _StandIn("sympy", Basic=type("Basic", (), {}))),
    "scipy.optimize": (r"transformers\.loss\..*", _until_called("scipy.optimize", "linear_sum_assignment")),
}


@cache
def _stand_in(importer: object, module: str, is_from_import: bool) -> _StandIn | None:
    importers, stand_in = _STAND_INS[module]
    result = module if is_from_import else module.partition(".")[0]  # `import a.b` gives `a`
    return stand_in if stand_in.__name__ == result and re.fullmatch(importers, str(importer)) else None


def _import(
    name: str,
    globals: Mapping[str, object] | None = None,
    locals: Mapping[str, object] | None = None,
    fromlist: Sequence[str] | None = (),
    level: int = 0,
) -> Any:
    importer = globals.get("__name__") if globals else None
    if name in _STAND_INS and name not in sys.modules and (stand_in := _stand_in(importer, name, bool(fromlist))):
        return stand_in
    if isinstance(importer, str) and importer.startswith(_UNTRIED_CODE):
        builtins.__import__ = _real_import
        importlib.import_module("torch._dynamo")  # which imports the rest
    return _real_import(name, globals, locals, fromlist, level)


def declare_converter() -> None:
    """Say that this process is zero2hf's own. In anyone else's, the libraries are left as they are."""
    global _is_converter
    _is_converter = True


def import_less() -> None:
    """Call this before transformers imports its first model."""
    if not _is_converter or not sys.modules.keys().isdisjoint(("transformers.modeling_utils", *_UNTRIED_CODE)):
        return
    from importlib.metadata import distributions

    if not all(each.version.startswith(TRIED[name]) for name in TRIED for each in distributions(name=name)):
        return
    import torch
    from transformers import utils

    importlib.import_module("torch.fx.experimental._config")  # meta kernels count on symbolic shapes to import it
    vars(torch).setdefault("_dynamo", _COMPILER)  # importing the real one replaces it
    builtins.__import__ = _import
    # As for a torch that was built without it.
    utils.is_torch_distributed_available = utils.import_utils.is_torch_distributed_available = lambda: False
