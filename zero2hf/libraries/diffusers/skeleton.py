"""A diffusers model on the meta device. Every private API of diffusers that zero2hf uses is here.

tests/libraries/test_diffusers.py compares the outcome with real `from_pretrained` and `save_pretrained`.
"""

from __future__ import annotations

import copy
import re
from collections.abc import Iterator, Mapping, Sequence
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import cached_property
from pathlib import Path
from typing import Any

import diffusers
import torch

from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import importable, is_file
from zero2hf.libraries.skeleton import Skeleton, subclasses
from zero2hf.tensors import FLOAT32, DType, Shape

# Old files name the projections of some attention blocks otherwise.
_OLD_ATTENTION = {"query": "to_q", "key": "to_k", "value": "to_v", "proj_attn": "to_out.0"}


@contextmanager
def _parameters_on_meta() -> Iterator[None]:
    """As when diffusers loads a model: its buffers are real, since constructors compute with them."""

    def to_meta(module: Any, name: str, parameter: Any) -> Any:
        return None if parameter.is_meta else torch.nn.Parameter(parameter.to("meta"), parameter.requires_grad)

    with torch.nn.modules.module.register_module_parameter_registration_hook(to_meta):
        yield


class DiffusersSkeleton(Skeleton):
    def __init__(self, model_class: Any, document: Document, dtype: DType, origin: Path) -> None:
        unquantised = {key: value for key, value in document.items() if key != "quantization_config"}
        super().__init__(model_class, unquantised, dtype, origin)

    def _construct(self, context: AbstractContextManager[Any]) -> Any:
        verbosity = diffusers.logging.get_verbosity()
        diffusers.logging.set_verbosity_error()
        try:
            with context:
                return self.model_class.from_config(copy.deepcopy(self.document))
        except Exception as error:
            raise ModelError(
                f"diffusers {diffusers.__version__} cannot build {self.name} as {self.origin} describes it: "
                f"{error!r:.300}. Check that config, or upgrade diffusers."
            ) from error
        finally:
            diffusers.logging.set_verbosity(verbosity)

    def build(self) -> Any:
        try:
            return self._construct(torch.device("meta"))
        except ModelError:
            return self._construct(_parameters_on_meta())

    def instantiate(self, state: Mapping[str, Any]) -> Any:
        """The real model, which takes over the torch tensors of `state`."""
        model = self._construct(_parameters_on_meta())
        dtypes = {name: self.dtype_of(name).as_torch for name in state}
        model.load_state_dict({name: tensor.to(dtypes[name]) for name, tensor in state.items()}, assign=True)
        return model

    def _misfits(self, shapes: Mapping[str, Shape]) -> set[str]:
        return {name for name, shape in shapes.items() if shape != self.shapes.get(name)}

    def _channel_counts(self, key: str, shapes: Mapping[str, Shape]) -> set[int]:
        """What the setting `key` would have to be to explain a misfit, whose size is a multiple of it."""
        old = self.model.config.get(key) or self.model.config.get("in_channels")
        sizes = [pair for name in self._misfits(shapes) for pair in zip(shapes[name], self.shapes[name], strict=False)]
        if key not in self.model.config or not isinstance(old, int):
            return set()
        return {old * found // built for found, built in sizes if found != built and built and not old * found % built}

    def with_trained_sizes(self, shapes: Mapping[str, Shape]) -> Skeleton:
        """Fine-tunes that take another input, such as a mask or an image to edit, widen the outer layers."""
        best = self
        for key in ("in_channels", "out_channels"):
            config = best.model.config
            # Where out_channels is None, it would follow in_channels.
            pinned = {"out_channels": config.get("in_channels")} if config.get("out_channels", 0) is None else {}
            for channels in sorted(best._channel_counts(key, shapes)):
                for changes in ({key: channels}, pinned | {key: channels}):
                    with suppress(ModelError):
                        other = DiffusersSkeleton(self.model_class, best.document | changes, self.dtype, self.origin)
                        if other._misfits(shapes) < best._misfits(shapes):
                            best = other
        return best

    @cached_property
    def _old_attention_blocks(self) -> set[str]:
        modules = self.model.named_modules()
        return {name for name, module in modules if getattr(module, "_from_deprecated_attn_block", False)}

    def renamed(self, name: str) -> str:
        module, _, leaf = name.rpartition(".")
        block, _, projection = module.rpartition(".")
        if projection in _OLD_ATTENTION and block in self._old_attention_blocks:
            return f"{block}.{_OLD_ATTENTION[projection]}.{leaf}"
        return name

    def ignores(self, name: str) -> bool:
        return any(re.search(pattern, name) for pattern in self.model._keys_to_ignore_on_load_unexpected or ())

    def dtype_of(self, name: str) -> DType:
        kept = self.model._keep_in_fp32_modules or ()
        kept = {kept} if isinstance(kept, str) else set(kept)
        return FLOAT32 if self.holds_floats(name) and kept.intersection(name.split(".")) else super().dtype_of(name)


def _remote_class(reference: str, folders: Sequence[Path]) -> Any:
    from diffusers.utils.dynamic_modules_utils import get_class_from_dynamic_module

    module, _, name = reference.rpartition(".")
    folder = next((folder for folder in folders if is_file(folder / f"{module}.py")), folders[0])
    try:
        return get_class_from_dynamic_module(
            str(importable(folder)), f"{module}.py", class_name=name, trust_remote_code=True
        )
    except Exception as error:
        raise ModelError(
            f"The code for {reference} cannot be loaded from {folder}: {error!r:.300}. "
            "Pass --config with the folder that has it."
        ) from error


def find_class(document: Document, code_folders: Sequence[Path], imported: bool) -> Any | None:
    """`None` for a class that nothing installed knows. Code is run only from `code_folders`."""
    name = str(document["_class_name"]).removeprefix("FSDP")
    if reference := (document.get("auto_map") or {}).get("AutoModel"):
        if code_folders:
            return _remote_class(reference, code_folders)
        if not imported:  # a class of the same name in diffusers would be another model
            return None
    known = subclasses(diffusers.ModelMixin) if imported else ()
    own = [cls for cls in known if cls.__name__ == name and not cls.__module__.startswith("diffusers.")]
    found = own[-1] if own else getattr(diffusers, name, None)
    return found if isinstance(found, type) and issubclass(found, diffusers.ModelMixin) else None
