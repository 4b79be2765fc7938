"""Compares samples of the masters with the 16-bit copy: an independent witness of the same weights."""

from __future__ import annotations

from collections import Counter
from collections.abc import Sequence
from typing import NamedTuple

from zero2hf.engine.compare import same_bits
from zero2hf.engine.pool import map_in_order
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.notes import Notes
from zero2hf.tensors import LazyTensor, SourceFile, cast
from zero2hf.text import count, some

SAMPLE_ELEMENTS = 2048


class Probe(NamedTuple):
    """One rank's part of a master, and the same elements of the 16-bit copy."""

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


def check_copies(probes: Sequence[Probe], threads: int, notes: Notes) -> None:
    """A few parameters may differ, as when training clamps one. A rank or most of the model may not."""
    if not probes:
        return
    with Reader(threads, checksums=False) as reader:
        verdicts = map_in_order(lambda probe: _agrees(probe, reader), probes, threads)
    differing = [probe for probe, agrees in zip(probes, verdicts, strict=True) if not agrees]
    names = list(dict.fromkeys(probe.name for probe in differing))
    held, off = Counter(probe.file for probe in probes), Counter(probe.file for probe in differing)
    ranks = [file.path for file in off if 2 * off[file] > held[file]]
    if ranks or 2 * len(names) > len({probe.name for probe in probes}):
        raise CheckpointError(
            f"The masters in {some(ranks or (file.path for file in off))} disagree with the 16-bit copy in "
            f"{some({next(probe.copy.reads(0, 1)).storages[0].file.path.name for probe in differing})} "
            f"({some(names)}). A file is damaged or from another step: restore it, or say which to trust with "
            "--weights masters or --weights module."
        )
    if names:
        notes.warn(
            f"The masters of {count(len(names), 'parameter')} differ from the 16-bit copy that training used: "
            f"{some(names)}. The masters are exported; --weights module takes the copy."
        )
