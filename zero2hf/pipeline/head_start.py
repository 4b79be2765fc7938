"""Starts writing the likely model files while transformers is still being imported.

That import takes as long as writing a few GB, and for most models all it adds is the certainty that the
training names are right. What was written is used only if the checked plan turns out to be the same.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping, Sequence
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from queue import SimpleQueue
from types import FunctionType

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import Advance
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.engine.writer import write_files
from zero2hf.filesystems.local import move_into_place, uninterrupted
from zero2hf.filesystems.writes import remove_tree
from zero2hf.options import GeneralOptions
from zero2hf.tensors import LazyTensor, SourceFile, Storage

WORTH_IT_BYTES = 100 * 10**6
# Imports hold the GIL, and a block needs it several times. By default each time would be a wait of 5 ms.
_SWITCH_INTERVAL = 1e-4


def import_is_pending() -> bool:
    return "transformers.modeling_utils" not in sys.modules


def may_pay(options: GeneralOptions) -> bool:
    return import_is_pending() and not options.dry_run and not options.distributed


def _ingredients(value: object) -> Sequence[object] | None:
    """All that a lazy tensor, or a part of one, is made from. None for a plain value."""
    if isinstance(value, (tuple, list)):
        return value
    if isinstance(value, (LazyTensor, Storage, SourceFile)):
        slots = (name for kind in type(value).__mro__ for name in vars(kind).get("__slots__", ()))
        return [getattr(value, "__dict__", None), *(getattr(value, name) for name in slots)]
    if isinstance(value, FunctionType):
        return value.__code__, value.__defaults__, [cell.cell_contents for cell in value.__closure__ or ()]
    return None


def _made_alike(one: object, other: object) -> bool:
    """True only if their values are equal. What they share is skipped: it may be a million chunks."""
    if one == other:  # for tensors, by identity
        return True
    ours, theirs = _ingredients(one), _ingredients(other)
    if type(one) is not type(other) or ours is None or theirs is None:
        return False
    return len(ours) == len(theirs) and all(map(_made_alike, ours, theirs))


def _same(guess: FileLayout, plan: FileLayout) -> bool:
    return _made_alike(*((each.size, list(each.pieces), list(each.placements)) for each in (guess, plan)))


class _Abandoned(Exception):
    pass


class HeadStart:
    """Writes `files` on other threads, with every check, and refuses all that is not finite."""

    def __init__(self, staging: Path, files: Mapping[str, FileLayout], threads: int) -> None:
        import numpy  # noqa: F401 - torch imports it too, and two threads at once could see half of it

        if any(tensor.needs_torch for layout in files.values() for _, tensor, _ in layout.placements):
            load_torch()  # likewise
        self.nbytes = sum(layout.size for layout in files.values())
        self.staging, self._folder = staging, staging / "head-start"
        self._files = {name: layout for name, layout in files.items() if layout.placements}
        self._crcs: dict[Path, int] = {}
        self._written: SimpleQueue[int | None] = SimpleQueue()  # the bytes of each block, and None at the end
        self._is_wanted = True
        self._switch_interval = sys.getswitchinterval()
        sys.setswitchinterval(_SWITCH_INTERVAL)
        self._executor = ThreadPoolExecutor(1, "zero2hf-head-start")
        self._executor.submit(self._write, threads)

    def _advance(self, nbytes: int) -> None:
        if not self._is_wanted:
            raise _Abandoned
        self._written.put(nbytes)

    def _write(self, threads: int) -> None:
        """Whatever goes wrong here goes wrong again in the real pass, which knows how to say it."""
        files = {self._folder / name: layout for name, layout in self._files.items()}
        try:
            with Reader(threads) as reader:
                self._crcs = write_files(files, reader, FiniteCheck(), self._advance, checksum=True)
        finally:
            self._written.put(None)

    def claim(self, plan: Mapping[Path, FileLayout], advance: Advance) -> dict[Path, int]:
        """Put into place those files of `plan` that were guessed right, and return their CRCs."""
        sys.setswitchinterval(self._switch_interval)
        targets = {name: self.staging / name for name in self._files}
        claimed = {}
        if all(path in plan and _same(self._files[name], plan[path]) for name, path in targets.items()):
            total = 0
            while (nbytes := self._written.get()) is not None:
                advance(nbytes)
                total += nbytes
            if not self._crcs:
                advance(-total)
            claimed = {path: self._crcs[self._folder / name] for name, path in targets.items() if self._crcs}
        for path in claimed:
            move_into_place(self._folder / path.name, path)
        self.close()
        return claimed

    def close(self) -> None:
        """Nothing more is written once this returns."""
        with uninterrupted():
            self._is_wanted = False
            self._executor.shutdown()
            sys.setswitchinterval(self._switch_interval)
            remove_tree(self._folder)
