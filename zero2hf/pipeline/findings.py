"""What a verification has found so far, and the pass over the bytes that both kinds of input share."""

from __future__ import annotations

from collections.abc import Collection, Iterable, Iterator, Mapping
from contextlib import contextmanager
from dataclasses import dataclass, field

from zero2hf.engine.blocks import Block, for_each_block
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import progress
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck, block_bytes
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.tensors import LazyTensor, Storage
from zero2hf.text import printable


@dataclass
class Findings:
    options: Options
    notes: Notes
    faults: list[str] = field(default_factory=list)
    tensors: int = 0
    nbytes: int = 0

    def add(self, faults: Iterable[object]) -> None:
        self.faults = list(dict.fromkeys((*self.faults, *(printable(str(fault)) for fault in faults))))

    @contextmanager
    def noting(self) -> Iterator[None]:
        try:
            yield
        except (CheckpointError, ModelError) as fault:
            self.add([fault])

    def read_everything(
        self, tensors: Mapping[str, LazyTensor], buffers: Collection[str], storages: Collection[Storage]
    ) -> None:
        """Look for NaN and infinity in `tensors`, then read what they left of `storages`, and check all CRCs."""
        names = list({tensor: name for name, tensor in reversed(list(tensors.items()))}.values())
        finite = FiniteCheck(buffers, tolerate=True)
        failures: list[CheckpointError] = []
        total = sum(storage.nbytes for storage in storages)

        def examine(block: Block) -> None:
            name = names[block.number]
            try:
                data = block_bytes(tensors[name], block.start, block.stop, reader)
                finite.examine(name, tensors[name], block.start, data, reader)
            except CheckpointError as fault:
                failures.append(fault)

        load_torch()
        shown = progress("Checking", total, self.options.shows_progress)
        with shown as advance, Reader(self.options.num_proc, every_byte=advance) as reader:
            for_each_block([tensors[name] for name in names], reader, examine)
            self.add([*failures, *reader.faults(storages)])
        if self.options.allow_nonfinite:
            finite.report(self.notes)
        else:
            self.add(f"{fault}." for _, fault in sorted(finite.found.items()))
        self.tensors += len(tensors)
        self.nbytes += total
