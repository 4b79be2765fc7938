"""Megatron's fused tensors as Hugging Face's separate ones, and back."""

from __future__ import annotations

from collections.abc import Sequence
from itertools import accumulate

from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families.family import Family
from zero2hf.tensors import LazyTensor, join, narrow, permute


def _group_rows(args: Args) -> tuple[int, int, int]:
    """The query, key and value rows of one group."""
    size = args["kv_channels"]
    return args["num_attention_heads"] // args["num_query_groups"] * size, size, size


def _runs(tensor: LazyTensor, lengths: Sequence[int]) -> list[LazyTensor]:
    if tensor.shape[:1] != (sum(lengths),):
        raise ValueError(f"it has the shape {list(tensor.shape)}, where {sum(lengths)} rows are expected")
    return [narrow(tensor, 0, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


def _turned(name: str, tensor: LazyTensor, family: Family) -> LazyTensor:
    return permute(tensor, 1, 0) if family.transposed and ".linear_" in name and len(tensor.shape) == 2 else tensor


def split(name: str, tensor: LazyTensor, count: int, family: Family, args: Args) -> list[LazyTensor]:
    parts = [tensor]
    if ".linear_qkv." in name:
        runs = _runs(tensor, _group_rows(args) * args["num_query_groups"])
        parts = [join(runs[index::3]) for index in range(3)]
        parts = parts if count == 3 else [join(parts)]
    elif count == 2:
        parts = _runs(tensor, [tensor.shape[0] // 2] * 2)
    return [_turned(name, part, family) for part in parts]


def fuse(name: str, parts: Sequence[LazyTensor], family: Family, args: Args) -> LazyTensor:
    whole = join([_turned(name, part, family) for part in parts])
    if ".linear_qkv." not in name:
        return whole
    groups = args["num_query_groups"]
    runs = _runs(whole, [rows for rows in _group_rows(args) for _ in range(groups)])
    return join([run for group in range(groups) for run in runs[group::groups]])
