"""Puts the chunks of a `torch_dist` tensor together, if they cover it exactly."""

from __future__ import annotations

from collections.abc import Callable, Sequence

from zero2hf.containers.dcp import Chunk
from zero2hf.tensors import LazyTensor, Shape, join


def tiled(
    key: str, shape: Shape, chunks: Sequence[Chunk], read: Callable[[Chunk], LazyTensor], axis: int = 0
) -> LazyTensor:
    """Raises `ValueError`. Megatron itself loads a gap as zeros, so nothing else would notice one."""
    if axis == len(shape):
        if len(chunks) != 1:
            raise ValueError(f"the chunks of {key} {'overlap' if chunks else 'leave a gap'}")
        return read(chunks[0])
    bands: dict[tuple[int, int], list[Chunk]] = {}
    for chunk in chunks:
        if 0 not in chunk.sizes:
            bands.setdefault((chunk.offsets[axis], chunk.sizes[axis]), []).append(chunk)
    end = 0
    for start, length in (*sorted(bands), (shape[axis], 0)):
        if start != end:
            problem = "leave a gap" if start > end else "overlap" if length else "reach beyond it"
            raise ValueError(f"the chunks of {key} {problem} at {min(start, end)} on axis {axis}")
        end += length
    return join([tiled(key, shape, bands[band], read, axis + 1) for band in sorted(bands)], axis)
