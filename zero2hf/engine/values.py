"""Produces the bytes of a block, and looks in them for NaN and infinity."""

from __future__ import annotations

from collections.abc import Container, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.notes import Notes
from zero2hf.tensors import LazyTensor, Storage, Stored
from zero2hf.tensors.bits import bits_in
from zero2hf.tensors.casts import all_finite
from zero2hf.tensors.lazy import Cast
from zero2hf.text import count, some


def block_bytes(tensor: LazyTensor, start: int, stop: int, reader: Reader) -> memoryview:
    """The bytes of a span, valid until this thread next uses `reader`. A plain copy does not need NumPy."""
    if isinstance(tensor, Stored):
        return reader.read(next(tensor.reads(start, stop)))
    data = reader.buffer("block", (stop - start) * tensor.dtype.itemsize)
    tensor.fill(start, bits_in(data, tensor.dtype), reader)
    return data


@dataclass
class FiniteCheck:
    """Refuses NaN and infinity in parameters, and values that a cast makes infinite."""

    buffers: Container[str] = ()  # may hold anything, as masks do
    tolerate: bool = False
    found: dict[str, str] = field(default_factory=dict)  # what was tolerated, by tensor
    may_be_narrowed: bool = False  # some values were cast by another process, so overflow looks like infinity
    _suspects: set[Storage] = field(default_factory=set)

    def checked_bytes(self, name: str, tensor: LazyTensor, start: int, stop: int, reader: Reader) -> memoryview:
        """`block_bytes`, examined."""
        if not isinstance(tensor, Cast):
            data = block_bytes(tensor, start, stop, reader)
            self.examine(name, tensor, start, data, reader)
            return data
        data = reader.buffer("block", (stop - start) * tensor.dtype.itemsize)
        if not tensor.fill_and_check(start, bits_in(data, tensor.dtype), reader):
            self._judge(name, tensor, start, stop, reader)
        return data

    def examine(self, name: str, tensor: LazyTensor, start: int, data: memoryview, reader: Reader) -> None:
        if not all_finite(data, tensor.dtype):
            self._judge(name, tensor, start, start + len(data) // tensor.dtype.itemsize, reader)

    def _judge(self, name: str, tensor: LazyTensor, start: int, stop: int, reader: Reader) -> None:
        if name in self.found or not (fault := self._diagnose(name, tensor, start, stop, reader)):
            return
        self.found[name] = fault
        if not self.tolerate:
            reads = tensor.reads(start, stop)
            self._suspects |= {storage for read in reads for storage in read.storages if storage.crc is not None}
            raise CheckpointError(f"{fault}, or pass --allow-nonfinite to keep such values.")

    @contextmanager
    def blaming_damage(self, reader: Reader) -> Iterator[None]:
        """Report a failed CRC instead of a NaN: one that a flipped bit made is not training's fault."""
        try:
            yield
        except CheckpointError:
            if self._suspects:
                reader.check(self._suspects)
            raise

    def _diagnose(self, name: str, tensor: LazyTensor, start: int, stop: int, reader: Reader) -> str | None:
        source = (tensor.source if isinstance(tensor, Cast) else tensor).load(start, stop, reader)
        if name not in self.buffers and not source.isfinite().all():
            kind = "NaN" if source.isnan().any() else "infinity"
            if kind == "infinity" and self.may_be_narrowed:
                kind += f", or a value that overflows {tensor.dtype}"
            return f"{name} holds {kind}: training may have diverged. Use an earlier step"
        rounded = source.to(tensor.dtype.as_torch)
        # A very negative entry of a mask does its job as well when it becomes infinite.
        overflowed = source[source.isfinite() & (rounded.isposinf() if name in self.buffers else rounded.isinf())]
        if not len(overflowed):
            return None
        return f"{name} holds {float(overflowed[0]):.6g}, which overflows {tensor.dtype}. Use a wider --dtype"

    def report(self, notes: Notes) -> None:
        if self.found:
            notes.warn(f"NaN or infinity in {count(len(self.found), 'tensor')}: {some(sorted(self.found))}.")
