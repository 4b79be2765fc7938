"""A checkpoint's tensors in memory, with nothing written: `open_checkpoint` and `iter_weights`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from dataclasses import replace
from typing import TYPE_CHECKING, Any

from zero2hf.core.model import Model
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import PathLike
from zero2hf.models import raw
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.pipeline.load import read_checkpoint
from zero2hf.runs.locate import locate
from zero2hf.tensors import LazyTensor
from zero2hf.transforms import cast_model, rounded

if TYPE_CHECKING:
    import torch


class LazyWeights(Mapping[str, "torch.Tensor"]):
    """Reads a tensor each time it is asked for, and keeps neither tensors nor open files."""

    def __init__(self, tensors: Mapping[str, LazyTensor], threads: int, finite: FiniteCheck | None = None) -> None:
        self._tensors, self._reader, self._finite = tensors, Reader(threads), finite
        self._lock = threading.Lock()

    def __getitem__(self, name: str) -> torch.Tensor:
        with self._lock:
            return load_tensors({name: self._tensors[name]}, self._reader, self._finite)[name]

    def __contains__(self, name: object) -> bool:
        return name in self._tensors

    def __iter__(self) -> Iterator[str]:
        return iter(self._tensors)

    def __len__(self) -> int:
        return len(self._tensors)


def open_checkpoint(path: PathLike, **options: Any) -> Mapping[str, torch.Tensor]:
    """The state dict under its training names, read one tensor at a time.

    Trained tensors come as their masters, usually float32, unless `dtype` is given. The first use of
    a storage reads all of it for its CRC. Takes `tag`, `also`, `weights`, `dtype`, `config` and `num_proc`.
    """
    settings = Options.parse(options, allowed=("tag", "also", "weights", "dtype", "config", "num_proc", "quiet"))
    notes = Notes(settings.quiet)
    checkpoint, _ = read_checkpoint(locate(path, settings.tag, notes), settings, notes)
    raw.warn_of_absent(checkpoint, notes)
    tensors = rounded(raw.as_trained(checkpoint.weights, settings.dtype)) if settings.dtype else checkpoint.tensors
    return LazyWeights(tensors, settings.num_proc)


def assemble(path: PathLike, settings: Options, need_model: bool = False) -> Model:
    notes, settings = Notes(settings.quiet), replace(settings, needs_model=need_model)
    checkpoint, assembler = read_checkpoint(locate(path, settings.tag, notes), settings, notes)
    assembly = cast_model(assembler.build(checkpoint))
    if assembly.extras.values:
        notes.warn(f"Not loaded, as no part of the model: {', '.join(list(assembly.extras.values)[:5])}.")
    return assembly


def finite_check(assembly: Model, settings: Options) -> FiniteCheck | None:
    return None if settings.allow_nonfinite else FiniteCheck(assembly.buffers)


def iter_weights(path: PathLike, **options: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that `convert` would write with the same options, one at a time: the model's, then the adapter's."""
    settings = Options.parse(options)
    assembly = assemble(path, settings)
    if len(assembly.adapters) > 1:
        names = ", ".join(adapter.name for adapter in assembly.adapters)
        raise ModelError(f"{path} holds several adapters, whose keys overlap ({names}). Choose one with adapter=.")
    tensors = {name: tensor for part in assembly.parts[:-1] for name, tensor in part.values.items()}
    return iter(LazyWeights(tensors, settings.num_proc, finite_check(assembly, settings)).items())
