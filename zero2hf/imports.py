"""Spares a process that only converts the imports that running a model would need.

transformers imports torch's compiler, its distributed tensors and SciPy along with any model, which is a third
of the time and 70 MB. A model on the meta device uses none of them. tests/test_imports.py notices
when a release of either library changes that.
"""

from __future__ import annotations

import importlib
import sys
from collections.abc import Callable
from types import ModuleType
from typing import Any

_is_converter = False


def _unchanged(function: Any = None, *_: object, **__: object) -> Any:
    """A decorator that tells the compiler something, where nothing is compiled."""
    return _unchanged if function is None else function


def _on_first_call(module: str, name: str) -> Callable[..., Any]:
    return lambda *arguments, **keywords: getattr(_import_really(module), name)(*arguments, **keywords)


class _StandIn(ModuleType):
    """A module with a few names. Asking for any other imports the real one."""

    def __getattr__(self, name: str) -> Any:
        is_package = self.__name__ == "torch._dynamo"  # `from ... import` asks every module for `__path__`
        if name.startswith("__") and not (name == "__path__" and is_package):
            raise AttributeError(name)
        return getattr(_import_really(self.__name__), name)


def _import_really(module: str) -> ModuleType:
    package = module.partition(".")[0]
    for name, each in list(sys.modules.items()):
        if isinstance(each, _StandIn) and name.partition(".")[0] == package:
            del sys.modules[name]
    return importlib.import_module(module)


def _stand_in(module: str, **names: Any) -> None:
    if module not in sys.modules:
        sys.modules[module] = _StandIn(module)
        vars(sys.modules[module]).update(names)


def declare_converter() -> None:
    """Say that this process is zero2hf's own. In anyone else's, the libraries are left as they are."""
    global _is_converter
    _is_converter = True


def import_less() -> None:
    """Call this before transformers imports its first model."""
    if not _is_converter or "transformers.modeling_utils" in sys.modules:
        return
    import transformers.utils as utils

    # As for a torch that was built without it.
    utils.is_torch_distributed_available = utils.import_utils.is_torch_distributed_available = lambda: False
    _stand_in("torch._dynamo", disable=_unchanged, allow_in_graph=_unchanged, assume_constant_result=_unchanged)
    for module, name in (
        ("torch._dynamo._trace_wrapped_higher_order_op", "TransformGetItemToIndex"),
        ("scipy.optimize", "linear_sum_assignment"),
    ):
        _stand_in(module, **{name: _on_first_call(module, name)})
