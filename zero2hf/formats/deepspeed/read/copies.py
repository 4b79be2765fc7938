"""Compares the masters with the 16-bit copy, which is an independent record of the same weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Iterable, Iterator, Sequence
from typing import NamedTuple

from zero2hf.engine.blocks import storages_of
from zero2hf.engine.compare import compare, same_bits
from zero2hf.engine.pool import map_in_order
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.notes import Notes
from zero2hf.tensors import LazyTensor, Read, SourceFile, cast
from zero2hf.tensors.bits import Bits, as_tensor
from zero2hf.tensors.lazy import Loader
from zero2hf.text import count, some

SAMPLE_ELEMENTS = 2048


class Probe(NamedTuple):
    """One rank's slice of a master, and the same elements of the 16-bit copy."""

    name: str
    file: SourceFile
    master: LazyTensor
    copy: LazyTensor


def _agrees(probe: Probe, reader: Reader) -> bool:
    length = min(SAMPLE_ELEMENTS, probe.master.numel)
    start = (probe.master.numel - length) // 2
    if not length or same_bits(cast(probe.master, probe.copy.dtype), probe.copy, start, start + length, reader):
        return True  # as nearly always, and without torch
    master, copy = (tensor.load(start, start + length, reader) for tensor in (probe.master, probe.copy))
    return bool(((master.to(copy.dtype) == copy) | ~master.isfinite()).all())  # NaN has a check of its own


def _is_unchecked(probe: Probe) -> bool:
    return any(storage.crc is None for storage in storages_of([probe.master, probe.copy]))


def _disagreement(files: Iterable[SourceFile], probes: Sequence[Probe], cause: str) -> CheckpointError:
    copies = {storage.file.path.name: None for storage in storages_of(probe.copy for probe in probes)}
    return CheckpointError(
        f"The masters in {some(file.path for file in dict.fromkeys(files))} disagree with the 16-bit copy in "
        f"{some(copies)} ({some(dict.fromkeys(probe.name for probe in probes))}). {cause}: restore it, or say which "
        "to trust with --weights masters or --weights module."
    )


def _compare_in_full(probes: Sequence[Probe], threads: int) -> None:
    with Reader(threads, checksums=False) as reader:
        found = compare(
            [(cast(probe.master, probe.copy.dtype), probe.copy) for probe in probes], reader, lambda _: None
        )
    if differing := [probe for probe, difference in zip(probes, found, strict=True) if difference.elements]:
        cause = "There are no CRCs to tell whether a file is damaged"
        raise _disagreement((probe.file for probe in differing), differing, cause)


def check_copies(probes: Sequence[Probe], threads: int, notes: Notes) -> set[str]:
    """The few parameters whose copy training changed, as by clamping. A rank or most of the model may not differ.

    Files with CRCs are sampled. Without them all values are compared, and none may differ.
    """
    if not probes:
        return set()
    with Reader(threads, checksums=False) as reader:
        verdicts = map_in_order(lambda probe: _agrees(probe, reader), probes, threads)
    differing = [probe for probe, agrees in zip(probes, verdicts, strict=True) if not agrees]
    names = {probe.name for probe in differing}
    held, off = Counter(probe.file for probe in probes), Counter(probe.file for probe in differing)
    files = [file for file in off if 2 * off[file] > held[file]]
    if files or 2 * len(names) > len({probe.name for probe in probes}):
        raise _disagreement(files or off, differing, "A file is damaged or from another step")
    if unchecked := list(filter(_is_unchecked, probes)):
        _compare_in_full(unchecked, threads)
    if names:
        notes.remark(
            f"Training changed {count(len(names), 'parameter')} after the optimizer's step: {some(sorted(names))}. "
            "The changed values are exported; --weights masters takes the optimizer's."
        )
    return names


class AsTrained(LazyTensor):
    """A master, but with the values of the 16-bit copy wherever it does not round to them."""

    __slots__ = ("copy", "master")

    def __init__(self, master: LazyTensor, copy: LazyTensor) -> None:
        super().__init__(master.dtype, master.shape)
        self.master, self.copy = master, copy

    def reads(self, start: int, stop: int) -> Iterator[Read]:
        yield from self.master.reads(start, stop)
        yield from self.copy.reads(start, stop)

    def fill(self, start: int, out: Bits, loader: Loader) -> None:
        self.master.fill(start, out, loader)
        master, copy = as_tensor(out, self.dtype), self.copy.load(start, start + len(out), loader)
        changed = (master.to(copy.dtype) != copy) & master.isfinite()
        master[changed] = copy[changed].to(master.dtype)
