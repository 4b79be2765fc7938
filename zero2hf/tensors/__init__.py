"""Lazy tensors: they say where their bytes lie and how to put them together, and perform no I/O."""

from zero2hf.tensors.computed import ColumnNorms, Computed, Constant, RowWise
from zero2hf.tensors.dtypes import BFLOAT16, FLOAT16, FLOAT32, UINT8, DType
from zero2hf.tensors.join import join, narrow, origin_of, select, stack, take
from zero2hf.tensors.lazy import BLOCK_ELEMENTS, LazyTensor, Loader, Read, Shape, SourceFile, Storage, cast
from zero2hf.tensors.stored import Stored, Striped
from zero2hf.tensors.view import contiguous_strides, permute, reshape, strided

__all__ = [
    "BFLOAT16",
    "BLOCK_ELEMENTS",
    "FLOAT16",
    "FLOAT32",
    "UINT8",
    "ColumnNorms",
    "Computed",
    "Constant",
    "DType",
    "LazyTensor",
    "Loader",
    "Read",
    "RowWise",
    "Shape",
    "SourceFile",
    "Storage",
    "Stored",
    "Striped",
    "cast",
    "contiguous_strides",
    "join",
    "narrow",
    "origin_of",
    "permute",
    "reshape",
    "select",
    "stack",
    "strided",
    "take",
]
