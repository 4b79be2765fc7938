"""Loads lazy tensors into memory, with the checks of a conversion."""

from __future__ import annotations

from collections.abc import Mapping
from typing import TYPE_CHECKING

from zero2hf.engine.blocks import Block, for_each_block
from zero2hf.engine.pool import load_torch
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.tensors import LazyTensor
from zero2hf.tensors.bits import bits_of

if TYPE_CHECKING:
    import torch


def load_tensors(
    tensors: Mapping[str, LazyTensor], reader: Reader, finite: FiniteCheck | None = None
) -> dict[str, torch.Tensor]:
    """Torch tensors on the CPU, shared by tied names. Every storage that was touched has passed its CRC on return."""
    import torch

    load_torch()
    first_names = {tensor: name for name, tensor in reversed(list(tensors.items()))}
    distinct = list(first_names)
    flat = [torch.empty(tensor.numel, dtype=tensor.dtype.as_torch, device="cpu") for tensor in distinct]

    def load_block(block: Block) -> None:
        tensor = distinct[block.number]
        out = bits_of(flat[block.number])[block.start : block.stop]
        tensor.fill(block.start, out, reader)
        if finite:
            finite.examine(first_names[tensor], tensor, block.start, out.data.cast("B"), reader)

    with reader, (finite or FiniteCheck()).blaming_damage(reader):
        for_each_block(distinct, reader, load_block)
        reader.check()
    loaded = {tensor: values.view(tensor.shape) for tensor, values in zip(distinct, flat, strict=True)}
    return {name: loaded[tensor] for name, tensor in tensors.items()}
