"""Blocks as NumPy arrays of unsigned integers. Moving values about needs no more, and torch takes seconds to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from zero2hf.tensors.dtypes import DType

if TYPE_CHECKING:
    import numpy
    import torch
    from numpy.typing import NDArray

Bits: TypeAlias = "NDArray[numpy.unsignedinteger]"  # flat and contiguous, one integer for each element


def bits_in(data: memoryview, dtype: DType) -> Bits:
    import numpy

    return numpy.frombuffer(data, f"u{dtype.itemsize}")


def bits_of(tensor: torch.Tensor) -> Bits:
    """A contiguous tensor's memory, valid while it lives. `Tensor.numpy` would forbid resizing it ever after."""
    import ctypes

    memory = (ctypes.c_char * tensor.nbytes).from_address(tensor.data_ptr())
    return bits_in(memoryview(memory), DType.of(tensor.dtype))


def as_tensor(bits: Bits, dtype: DType) -> torch.Tensor:
    import torch

    return torch.frombuffer(bits, dtype=dtype.as_torch)


def as_strided(bits: Bits, shape: Sequence[int], strides: Sequence[int]) -> Bits:
    """A strided view, which NumPy checks to stay inside `bits`."""
    import numpy

    steps = [stride * bits.itemsize if size > 1 else 0 for size, stride in zip(shape, strides, strict=True)]
    return numpy.ndarray(shape, bits.dtype, bits.data, strides=steps)
