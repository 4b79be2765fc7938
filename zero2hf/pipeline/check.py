"""Finds every fault of one checkpoint or export, reading all its bytes."""

from __future__ import annotations

from collections.abc import Collection, Mapping
from dataclasses import dataclass
from typing import Any

from zero2hf.engine.blocks import Block, for_each_block, storages_of
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.errors import CheckpointError
from zero2hf.formats.base import Source
from zero2hf.options import GeneralOptions
from zero2hf.tensors import LazyTensor, Storage
from zero2hf.text import some


@dataclass
class Tally:
    """How much a verification has looked at."""

    tensors: int = 0
    nbytes: int = 0


def storages_to_check(source: Source[Any]) -> list[Storage]:
    """Every run of bytes in the source's files, as far as they can be found."""
    storages: list[Storage] = []
    with source.faults.noting():
        storages += storages_of(source.checkpoint.tensors.values())
    with source.faults.noting():
        storages += source.other_storages()
    return list(dict.fromkeys(storages))


def _read_everything(
    source: Source[Any], tensors: Mapping[str, LazyTensor], storages: Collection[Storage], options: GeneralOptions
) -> None:
    """Look for NaN and infinity in `tensors`, then read what they left of `storages`, and check all CRCs."""
    first_names = {tensor: name for name, tensor in reversed(list(tensors.items()))}
    distinct = list(first_names)
    finite = FiniteCheck(source.buffers() if tensors else (), tolerate=True)
    failures: list[CheckpointError] = []

    def examine(block: Block) -> None:
        tensor = distinct[block.number]
        try:
            finite.checked_bytes(first_names[tensor], tensor, block.start, block.stop, reader)
        except CheckpointError as fault:
            failures.append(fault)

    if any(tensor.needs_torch for tensor in distinct):
        load_torch()
    with (
        progress("Checking", sum(storage.nbytes for storage in storages), options.shows_progress) as advance,
        Reader(options.num_proc, every_byte=advance) as reader,
    ):
        for_each_block(distinct, reader, examine)
        source.faults.add([*failures, *reader.faults(storages)])
    if source.model_options.allow_nonfinite:
        finite.report(source.notes)
    else:
        source.faults.add(f"{fault}." for _, fault in sorted(finite.found.items()))


def check_whole(source: Source[Any], options: GeneralOptions, tally: Tally) -> None:
    """Add all that is wrong with `source` to its `faults`, which must collect."""
    tensors: dict[str, LazyTensor] = {}
    with source.faults.noting():
        tensors = source.checkpoint.tensors
        source.check_structure()
    storages = storages_to_check(source)
    _read_everything(source, tensors, storages, options)
    with source.faults.noting():
        source.compare_copies()
    if unguarded := sorted({storage.file.path.name for storage in storages if storage.crc is None}):
        source.notes.warn(f"No CRC is recorded for {some(unguarded)}, so damage to values there may go unnoticed.")
    tally.tensors += len(tensors)
    tally.nbytes += sum(storage.nbytes for storage in storages)
