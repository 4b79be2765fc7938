"""Casts of blocks, and the search for NaN and infinity: in the native kernel if it was built, or else in NumPy.

Both give torch's bits. For a NaN those depend on the CPU and on the place in the tensor; ours are those of
torch's vector code for x86, everywhere.
"""

from __future__ import annotations

from types import ModuleType
from typing import Any

from zero2hf.tensors.bits import Bits, as_tensor
from zero2hf.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, DType

kernel: ModuleType | None
try:
    import zero2hf.tensors._kernel as kernel
except ModuleNotFoundError:
    kernel = None

_CODES = frozenset(dtype.code for dtype in (FLOAT32, BFLOAT16, FLOAT16))


def implementation() -> str:
    return f"native kernel, {kernel.INSTRUCTIONS}" if kernel else "NumPy, no native kernel"


def converts_with_torch(source: DType, target: DType) -> bool:
    return source != target and not {source.code, target.code} <= _CODES


def convert(source: Bits, source_dtype: DType, out: Bits, dtype: DType) -> bool:
    """Cast to another dtype as `Tensor.to` does, and tell whether all results are finite. It may ruin `source`."""
    if source_dtype.code not in _CODES or dtype.code not in _CODES:
        as_tensor(out, dtype).copy_(as_tensor(source, source_dtype))
    elif kernel:
        is_finite: bool = kernel.convert(source, source_dtype.code, out, dtype.code)
        return is_finite
    else:
        _convert_in_numpy(source, source_dtype, out, dtype)
    return all_finite(out.data, dtype)


def all_finite(data: memoryview, dtype: DType) -> bool:
    """Whether there is no NaN or infinity."""
    if dtype.infinity is None:
        return True
    if kernel and dtype.code in _CODES:
        is_finite: bool = kernel.all_finite(data, dtype.code)
        return is_finite
    import numpy

    # As integers, the largest signed and unsigned values are the positive and negative extremes.
    sign = 1 << (8 * dtype.itemsize - 1)
    positive = int(numpy.frombuffer(data, f"<i{dtype.itemsize}").max())
    negative = int(numpy.frombuffer(data, f"<u{dtype.itemsize}").max()) - sign
    return max(positive, negative) < dtype.infinity


def _convert_in_numpy(source: Bits, source_dtype: DType, out: Bits, dtype: DType) -> None:
    """By way of float32, which holds every value of the other two."""
    import numpy

    wide = source if source_dtype == FLOAT32 else out if dtype == FLOAT32 else numpy.empty(len(out), numpy.uint32)
    with numpy.errstate(all="ignore"):
        if source_dtype == BFLOAT16:
            wide[:] = source
            numpy.left_shift(wide, 16, out=wide)
        elif source_dtype == FLOAT16:
            wide.view(numpy.float32)[:] = source.view(numpy.float16)
            wide[_nans_in(wide)] |= 0x40_0000  # quiet
        if dtype == BFLOAT16:
            _round_to_bfloat16(wide, out, nan=0xFFFF if source_dtype == FLOAT32 else 0x7FC0)
        elif dtype == FLOAT16:
            wide[_nans_in(wide)] |= 0x40_0000
            out.view(numpy.float16)[:] = wide.view(numpy.float32)


def _nans_in(wide: Bits) -> Any:
    """Their indices. There seldom are any, and the maximum shows that soonest."""
    import numpy

    floats = wide.view(numpy.float32)
    return numpy.flatnonzero(numpy.isnan(floats if numpy.isnan(floats.max()) else floats[:0]))


def _round_to_bfloat16(wide: Bits, out: Bits, nan: int) -> None:
    import numpy

    wide[_nans_in(wide)] = nan << 16  # rounding its payload could make it zero or infinity
    wide += 0x8000  # halves round up
    numpy.copyto(out, wide, casting="unsafe")
    halves = numpy.flatnonzero(out == 0)
    numpy.right_shift(wide, 16, out=out, casting="unsafe")
    out[halves] &= 0xFFFE  # and then down to even
