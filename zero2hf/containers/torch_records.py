"""How torch pickles a tensor: recognising one among inert records, and describing a new one."""

from __future__ import annotations

import math
from dataclasses import dataclass
from typing import Any

from zero2hf import limits
from zero2hf.containers.pickles.records import Global, Instance, Persistent, as_int, as_list, as_mapping
from zero2hf.filesystems.files import LimitExceeded
from zero2hf.tensors import UINT8, DType, Shape, contiguous_strides
from zero2hf.tensors.dtypes import BY_NAME, BY_STORAGE_CLASS

_PLAIN = {f"torch._utils._rebuild_tensor{suffix}" for suffix in ("", "_v2", "_v3")}
_PARAMETER = {"torch._utils._rebuild_parameter", "torch._utils._rebuild_parameter_with_state"}
_SUBCLASS = {"torch._tensor._rebuild_from_type", "torch._tensor._rebuild_from_type_v2"}
_WIDE_ITEMS = {"ComplexDoubleStorage": 16, "QInt32Storage": 4, "QInt8Storage": 1, "QUInt8Storage": 1}


@dataclass(frozen=True, slots=True)
class TensorRecord:
    """A tensor's storage and strides. Equal records in one file are one tensor under two names."""

    key: str
    dtype: DType
    offset: int
    shape: Shape
    strides: Shape


def as_shape(value: Any) -> Shape:
    sizes = as_list(value)
    if len(sizes) > limits.AXES:
        raise LimitExceeded("a tensor's number of axes", limits.AXES)
    shape = tuple(map(as_int, sizes))
    if math.prod(size or 1 for size in shape) > limits.ELEMENTS:
        raise LimitExceeded("a tensor's number of elements", limits.ELEMENTS)
    return shape


def storage_reference(value: Any) -> tuple[str, str, int]:
    """The key of the storage that a persistent id names, its class and its size in bytes."""
    identifier = value.identifier if isinstance(value, Persistent) else None
    if not isinstance(identifier, tuple) or len(identifier) < 5 or identifier[0] != "storage":
        raise ValueError("a tensor refers to no storage")
    _, kind, key, _device, length, *view = identifier
    if not isinstance(kind, Global) or not isinstance(key, str) or any(part is not None for part in view):
        raise ValueError("a storage is not described as torch describes one")
    dtype = UINT8 if kind.name == "UntypedStorage" else BY_STORAGE_CLASS.get(kind.name)
    if dtype is None and kind.name not in _WIDE_ITEMS:
        raise ValueError(f"storages of the class {kind.name} are not supported")
    return key, kind.name, as_int(length) * (dtype.itemsize if dtype else _WIDE_ITEMS[kind.name])


def _unwrap(value: Any) -> tuple[Any, Any]:
    """The plain tensor inside a parameter or subclass, and the attributes that were set on it."""
    attributes = None
    for _ in range(4):
        if isinstance(value, Instance) and value.kind in _SUBCLASS:
            maker, _, arguments, attributes = value.arguments
            value = Instance(maker, tuple(as_list(arguments)))
        elif isinstance(value, Instance) and value.kind in _PARAMETER:
            attributes = value.arguments[3] if len(value.arguments) > 3 else None
            value = value.arguments[0]
    return value, attributes


def is_tensor(value: Any) -> bool:
    """Whether it is a tensor of any kind, even one that `as_tensor` refuses."""
    return isinstance(value, Instance) and "._rebuild_" in value.kind


def tensor_attributes(value: Any) -> dict[Any, Any]:
    attributes = _unwrap(value)[1]
    return as_mapping(attributes[0] if isinstance(attributes, tuple) else attributes)


def as_tensor(value: Any) -> TensorRecord:
    value = _unwrap(value)[0]
    if not is_tensor(value):
        raise TypeError("something else stands where a tensor belongs")
    if value.kind not in _PLAIN:
        raise ValueError(f"tensors made by {value.kind} are not supported")
    storage, offset, shape, strides, *rest = value.arguments
    key, storage_class, _ = storage_reference(storage)
    if value.kind.endswith("_v3"):
        named = rest.pop(2)
        dtype = BY_NAME.get(named.name) if isinstance(named, Global) else None
    else:
        dtype = BY_STORAGE_CLASS.get(storage_class)
    if dtype is None:
        raise ValueError("a tensor has a dtype that safetensors cannot hold")
    if len(rest) > 2 and any(as_mapping(rest[2]).values()):
        raise ValueError("negated and conjugated views are not supported")
    steps = tuple(map(as_int, as_list(strides)[: limits.AXES + 1]))
    return TensorRecord(key, dtype, as_int(offset), as_shape(shape), steps)


def describe_tensor(key: str, dtype: DType, shape: Shape, offset: int = 0, within: int | None = None) -> Instance:
    """The record of a contiguous tensor in the storage `key`, which has `within` elements or else just its own."""
    numel = math.prod(shape) if within is None else within
    hooks = Instance(Global("collections", "OrderedDict"), ())
    layout = (offset, shape, contiguous_strides(shape), False, hooks)
    if dtype.storage_class:
        storage = Persistent(("storage", Global("torch", dtype.storage_class), key, "cpu", numel))
        return Instance(Global("torch._utils", "_rebuild_tensor_v2"), (storage, *layout))
    untyped = Global("torch.storage", "UntypedStorage")
    storage = Persistent(("storage", untyped, key, "cpu", numel * dtype.itemsize))
    return Instance(Global("torch._utils", "_rebuild_tensor_v3"), (storage, *layout, Global("torch", dtype.name)))
