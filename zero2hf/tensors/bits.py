"""Blocks as NumPy arrays of unsigned integers. Moving values about needs no more, and torch takes seconds to import."""

from __future__ import annotations

from collections.abc import Sequence
from typing import TYPE_CHECKING, TypeAlias

from zero2hf.tensors.dtypes import BFLOAT16, FLOAT32, DType

if TYPE_CHECKING:
    import numpy
    import torch
    from numpy.typing import NDArray

Bits: TypeAlias = "NDArray[numpy.unsignedinteger]"  # flat and contiguous, one integer for each element
_QUIET_NAN = 0x7FC0_0000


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


def _round_to_bfloat16(source: Bits, out: Bits) -> None:
    import numpy

    floats = source.view(numpy.float32)
    if numpy.isnan(floats.max()):  # rounding its payload could make it zero or infinity
        source[numpy.isnan(floats)] = _QUIET_NAN
    source += 0x8000  # halves round up
    numpy.copyto(out, source, casting="unsafe")
    halves = numpy.flatnonzero(out == 0)
    numpy.right_shift(source, 16, out=out, casting="unsafe")
    out[halves] &= 0xFFFE  # and then down to even


def _widen_bfloat16(source: Bits, out: Bits) -> None:
    out[:] = source
    out <<= 16


# NumPy's own float16 is 25 times slower than torch's.
_WITHOUT_TORCH = {(FLOAT32, BFLOAT16): _round_to_bfloat16, (BFLOAT16, FLOAT32): _widen_bfloat16}


def converts_with_torch(source: DType, target: DType) -> bool:
    return source != target and (source, target) not in _WITHOUT_TORCH


def convert(source: Bits, source_dtype: DType, out: Bits, dtype: DType, has_torch: bool = False) -> None:
    """What `Tensor.to` gives, but for the payloads of NaN. It may ruin `source`. Once imported, torch is faster."""
    if not has_torch and (function := _WITHOUT_TORCH.get((source_dtype, dtype))):
        function(source, out)
    else:
        as_tensor(out, dtype).copy_(as_tensor(source, source_dtype))
