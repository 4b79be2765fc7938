"""Starts writing the likely model files while transformers is still being imported.

That import takes as long as writing a few GB, and for most models all it adds is the certainty that the
training names are right. What was written is used only if the checked plan turns out to be the same.
"""

from __future__ import annotations

import importlib
import shutil
import sys
import threading
from collections.abc import Mapping
from contextlib import suppress
from pathlib import Path

from zero2hf.checkpoints.checkpoint import Checkpoint
from zero2hf.containers.layout import FileLayout
from zero2hf.engine.pool import load_torch
from zero2hf.engine.progress import Advance
from zero2hf.engine.publishing import move_into_place
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck, all_finite
from zero2hf.engine.writer import write_files
from zero2hf.exports.weight_files import model_files
from zero2hf.models import raw
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.options import Options
from zero2hf.tensors import DType, LazyTensor
from zero2hf.tensors.lazy import Cast

WORTH_IT_BYTES = 100 * 10**6
_SWITCH_SECONDS = 1e-4  # importing holds the GIL; by default each of a block's dozen calls would wait 5 ms for it


class _Cancelled(Exception):
    pass


class _GiveUpUnlessFinite(FiniteCheck):
    """Saying what is wrong takes torch."""

    def examine(self, name: str, tensor: LazyTensor, start: int, data: memoryview, reader: Reader) -> None:
        if not all_finite(data, tensor.dtype):
            raise _Cancelled


def import_is_pending() -> bool:
    return "transformers.modeling_utils" not in sys.modules


def likely_files(checkpoint: Checkpoint, dtype: DType, options: Options) -> dict[str, FileLayout]:
    """Nothing where the guess is unlikely to hold, or would save no time."""
    plain = not (options.raw or options.no_model_check or options.base or options.prefix or options.dry_run)
    if not plain or not import_is_pending() or checkpoint.location.trainer.wraps:
        return {}
    if checkpoint.location.trainer.megatron:  # its names are never transformers'
        return {}
    weights = {name: weight for name, weight in clean_names(checkpoint.weights).items() if not weight.tied_to}
    if TrainingNames(weights).parsed or any(".experts." in name for name in weights):
        return {}
    files = model_files(raw.as_trained(weights, dtype), options.format, options.max_shard_size, None)
    return files if sum(layout.size for layout in files.values()) >= WORTH_IT_BYTES else {}


def _origin(tensor: LazyTensor) -> tuple[LazyTensor, DType]:
    return tensor.source if isinstance(tensor, Cast) else tensor, tensor.dtype


def _same(guess: FileLayout | None, plan: FileLayout) -> bool:
    def outline(layout: FileLayout) -> object:
        placements = [(name, _origin(tensor), offset) for name, tensor, offset in layout.placements]
        return layout.size, list(layout.pieces), placements

    return guess is not None and outline(guess) == outline(plan)


class HeadStart:
    def __init__(self, staging: Path, files: Mapping[str, FileLayout], threads: int) -> None:
        self._staging, self._folder = staging, staging / "head-start"
        self._files = {name: layout for name, layout in files.items() if layout.placements}
        self._crcs: dict[Path, int] = {}
        self._written, self._lock = 0, threading.Lock()
        self._advance: Advance | None = None
        self._cancelled, self._ended = False, threading.Event()
        self._interval = sys.getswitchinterval()
        # Two threads that import one package can each be handed it half made, so these come first.
        importlib.import_module("numpy")
        if any(placement.tensor.needs_torch for layout in self._files.values() for placement in layout.placements):
            load_torch()
        sys.setswitchinterval(_SWITCH_SECONDS)
        threading.Thread(target=self._write, args=(threads,), name="zero2hf-head-start").start()

    def _write(self, threads: int) -> None:
        # Whatever goes wrong here goes wrong again in the real pass, which knows how to say it.
        try:
            with suppress(Exception), Reader(threads) as reader:
                files = {self._folder / name: layout for name, layout in self._files.items()}
                self._crcs = write_files(files, reader, _GiveUpUnlessFinite(), self._count, checksum=True)
        finally:
            self._ended.set()

    def _count(self, nbytes: int) -> None:
        if self._cancelled:
            raise _Cancelled
        with self._lock:
            self._written += nbytes
            if self._advance:
                self._advance(nbytes)

    def claim(self, plan: Mapping[Path, FileLayout], advance: Advance) -> dict[Path, int]:
        """Put into place those files of `plan` that were guessed right, and return their CRCs."""
        sys.setswitchinterval(self._interval)
        targets = {name: self._staging / name for name in self._files}
        if all(path in plan and _same(self._files[name], plan[path]) for name, path in targets.items()):
            with self._lock:
                self._advance = advance
                advance(self._written)
            self._ended.wait()
            if self._crcs:
                for name, path in targets.items():
                    move_into_place(self._folder / name, path)
                return {path: self._crcs[self._folder / name] for name, path in targets.items()}
            advance(-self._written)
        self.close()
        return {}

    def close(self) -> None:
        self._cancelled = True
        self._ended.wait()
        sys.setswitchinterval(self._interval)
        shutil.rmtree(self._folder, ignore_errors=True)
