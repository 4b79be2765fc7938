"""Runs tensor code on the meta device and turns what it did into lazy tensors.

This is how transformers' own fusing and splitting of weights is followed without any weight in memory.
"""

from __future__ import annotations

from collections.abc import Hashable, Sequence
from typing import Any

import torch

from zero2hf.errors import ModelError
from zero2hf.libraries.transformers.internals import DispatchMode, storage_identity
from zero2hf.tensors import (
    Constant,
    DType,
    LazyTensor,
    contiguous_strides,
    join,
    permute,
    stack,
    strided,
    take,
)

_COPIES = {"clone", "_to_copy", "contiguous", "_unsafe_view", "view_copy"}
_ZEROS = {"zeros", "new_zeros", "zeros_like"}


class Trace(DispatchMode):  # type: ignore[no-untyped-call]
    def __init__(self) -> None:
        super().__init__()  # type: ignore[no-untyped-call]
        # By storage: a tensor that keeps its identity from being reused, and its content in memory order.
        self._storages: dict[Hashable, tuple[torch.Tensor, LazyTensor]] = {}

    def stand_in(self, tensor: LazyTensor, dtype: torch.dtype) -> torch.Tensor:
        meta = torch.empty(tensor.shape, dtype=dtype, device="meta")
        self._storages[storage_identity(meta)] = meta, tensor
        return meta

    def lazy(self, meta: torch.Tensor) -> LazyTensor:
        if storage_identity(meta) not in self._storages:
            raise self._unsupported("a tensor that does not come from the checkpoint")
        content = self._storages[storage_identity(meta)][1]
        shape, strides = tuple(meta.shape), meta.stride()
        if (shape, strides, meta.storage_offset()) == (content.shape, contiguous_strides(shape), 0):
            return content
        return strided(content, shape, strides, int(meta.storage_offset()))

    def __torch_dispatch__(self, func: Any, types: Any, args: Sequence[Any] = (), kwargs: Any = None) -> Any:
        name, kwargs = func.overloadpacket.__name__, dict(kwargs or {})
        if name == "arange":  # indices need their values
            kwargs["device"] = torch.device("cpu")
        result = func(*args, **kwargs)
        for meta in result if isinstance(result, (list, tuple)) else [result]:
            if not isinstance(meta, torch.Tensor) or not meta.is_meta:
                continue
            if storage_identity(meta) not in self._storages:
                in_memory_order = sorted(range(meta.ndim), key=meta.stride().__getitem__, reverse=True)
                content = permute(self._follow(name, args, kwargs, meta), *in_memory_order)
                self._storages[storage_identity(meta)] = meta, content
            elif name.endswith("_") and torch.Tag.inplace_view not in func.tags and name != "detach_":
                raise self._unsupported(name)
        return result

    def _follow(self, name: str, args: Sequence[Any], kwargs: dict[str, Any], result: torch.Tensor) -> LazyTensor:
        if name in _COPIES and args[0].is_meta:
            return self.lazy(args[0])
        if name in _ZEROS:
            return Constant(DType.of(result.dtype), result.shape)
        if name in ("cat", "stack"):
            axis = (args[1] if len(args) > 1 else kwargs.get("dim", 0)) % result.ndim
            return (join if name == "cat" else stack)([self.lazy(part) for part in args[0]], axis)
        if name == "index_select" and not args[2].is_meta:
            return take(self.lazy(args[0]), args[1] % result.ndim, args[2].tolist())
        if name == "index":
            *skipped, index = args[1]
            if all(item is None for item in skipped) and index.ndim == 1 and not index.is_meta:
                return take(
                    self.lazy(args[0]),
                    len(skipped),
                    torch.arange(args[0].shape[len(skipped)])[index].tolist(),
                )
        raise self._unsupported(name)

    @staticmethod
    def _unsupported(operation: str) -> ModelError:
        return ModelError(
            f"transformers converts this model's weights with {operation}, which zero2hf cannot follow. "
            "Pass --no-model-check to keep the training names, which transformers 5 also loads."
        )
