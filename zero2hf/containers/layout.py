"""A file to be written, with the place of every byte settled in advance."""

from __future__ import annotations

from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import NamedTuple

from zero2hf.tensors import LazyTensor

Piece = tuple[int, bytes]  # an offset in the file, and what goes there


class Placement(NamedTuple):
    name: str
    tensor: LazyTensor
    offset: int


@dataclass(frozen=True, eq=False)
class FileLayout:
    size: int
    pieces: Sequence[Piece] = ()
    placements: Sequence[Placement] = ()
    # The pieces that depend on the CRC-32 of each placement, and so are written last.
    closing: Callable[[Sequence[int]], Sequence[Piece]] | None = None

    @property
    def streamed(self) -> int:
        return sum(placement.tensor.nbytes for placement in self.placements)

    @property
    def content(self) -> bytes | None:
        """The bytes of a small file that is made from no tensor."""
        return self.pieces[0][1] if len(self.pieces) == 1 and not self.placements and not self.closing else None

    @staticmethod
    def of_bytes(data: bytes) -> FileLayout:
        return FileLayout(len(data), [(0, data)])
