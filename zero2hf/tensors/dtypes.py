"""Element types, described without importing torch."""

from __future__ import annotations

from dataclasses import dataclass
from typing import TYPE_CHECKING

if TYPE_CHECKING:
    import torch


@dataclass(frozen=True)
class DType:
    """An element type, with its name in each format."""

    name: str  # torch's
    itemsize: int
    code: str  # safetensors'
    storage_class: str | None = None  # in torch's pickles
    infinity: int | None = None  # its bit pattern

    @property
    def castable(self) -> bool:
        """Whether it is an ordinary float. 8-bit floats are quantised codes, which a cast would ruin."""
        return self.infinity is not None

    @property
    def as_torch(self) -> torch.dtype:
        import torch

        dtype: torch.dtype = getattr(torch, self.name)
        return dtype

    @staticmethod
    def of(dtype: torch.dtype) -> DType:
        return BY_NAME[str(dtype).removeprefix("torch.")]

    def __str__(self) -> str:
        return self.name


FLOAT64 = DType("float64", 8, "F64", "DoubleStorage", 0x7FF0 << 48)
FLOAT32 = DType("float32", 4, "F32", "FloatStorage", 0x7F80 << 16)
BFLOAT16 = DType("bfloat16", 2, "BF16", "BFloat16Storage", 0x7F80)
FLOAT16 = DType("float16", 2, "F16", "HalfStorage", 0x7C00)
UINT8 = DType("uint8", 1, "U8", "ByteStorage")

# In the order in which safetensors lays out a file.
ALL = (
    DType("uint64", 8, "U64"),
    DType("int64", 8, "I64", "LongStorage"),
    FLOAT64,
    DType("complex64", 8, "C64", "ComplexFloatStorage"),
    FLOAT32,
    DType("uint32", 4, "U32"),
    DType("int32", 4, "I32", "IntStorage"),
    BFLOAT16,
    FLOAT16,
    DType("uint16", 2, "U16"),
    DType("int16", 2, "I16", "ShortStorage"),
    DType("float8_e4m3fn", 1, "F8_E4M3"),
    DType("float8_e5m2", 1, "F8_E5M2"),
    DType("int8", 1, "I8", "CharStorage"),
    UINT8,
    DType("bool", 1, "BOOL", "BoolStorage"),
)
BY_NAME = {dtype.name: dtype for dtype in ALL}
BY_CODE = {dtype.code: dtype for dtype in ALL}
BY_STORAGE_CLASS = {dtype.storage_class: dtype for dtype in ALL if dtype.storage_class}


def widest(dtypes: set[DType]) -> DType:
    """A type that holds every value of each of `dtypes`."""
    if len(dtypes) == 1:
        return next(iter(dtypes))
    if not all(dtype.castable for dtype in dtypes):
        raise ValueError(f"cannot mix {' and '.join(sorted(map(str, dtypes)))}")
    return FLOAT64 if FLOAT64 in dtypes else FLOAT32
