"""A checkpoint in memory, with nothing written: `open_checkpoint`, `iter_weights` and `load_model`."""

from __future__ import annotations

import threading
from collections.abc import Iterator, Mapping
from typing import TYPE_CHECKING, Any

from zero2hf.core.model import Model, Tensors
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.engine.values import FiniteCheck
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import PathLike
from zero2hf.libraries import library_for
from zero2hf.models import raw
from zero2hf.models.peft.loading import with_adapters
from zero2hf.options import Options
from zero2hf.pipeline.load import model_of, open_checkpoint_at
from zero2hf.tensors import LazyTensor
from zero2hf.text import some
from zero2hf.transforms import rounded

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
    settings = Options.parse("open_checkpoint", options)
    source, dtype = open_checkpoint_at(path, settings), settings.model.dtype
    checkpoint = source.checkpoint
    raw.warn_of_absent(checkpoint, source.notes)
    tensors = rounded(raw.as_trained(checkpoint.weights, dtype)) if dtype else checkpoint.tensors
    return LazyWeights(tensors, settings.general.num_proc)


def _build(path: PathLike, settings: Options) -> Model:
    source = open_checkpoint_at(path, settings)
    model = model_of(source)
    if model.extras.values:
        source.notes.warn(f"Not loaded, as no part of the model: {some(model.extras.values, 5)}.")
    return model


def _finite_check(model: Model, settings: Options) -> FiniteCheck | None:
    return None if settings.model.allow_nonfinite else FiniteCheck(model.buffers)


def iter_weights(path: PathLike, **options: Any) -> Iterator[tuple[str, torch.Tensor]]:
    """The tensors that `convert` would write with the same options, one at a time: the model's, then the adapter's."""
    settings = Options.parse("convert", options)
    model = _build(path, settings)
    if len(model.adapters) > 1:
        names = ", ".join(adapter.name for adapter in model.adapters)
        raise ModelError(f"{path} holds several adapters, whose keys overlap ({names}). Choose one with adapter=.")
    tensors = dict(model.weights.values) if model.weights else {}
    for folder, component in model.components.items():
        tensors |= {f"{folder}/{name}": tensor for name, tensor in component.values.items()}
    for adapter in model.adapters:
        tensors |= adapter.tensors.values
    return iter(LazyWeights(tensors, settings.general.num_proc, _finite_check(model, settings)).items())


def load_model(path: PathLike, **options: Any) -> Any:
    """The model that `convert` would write with the same options, on the CPU and in eval mode.

    Where the frozen base was left out of the checkpoint, it comes from `base` or from where the adapter names it.
    """
    settings = Options.parse("convert", options).changed(needs_model=True)
    if settings.model.raw or settings.model.adapter_only or settings.model.no_model_check:
        raise UsageError(
            "load_model builds a whole, checked model. For bare tensors use open_checkpoint or iter_weights."
        )
    built = _build(path, settings)
    reader, finite = Reader(settings.general.num_proc), _finite_check(built, settings)

    def read(tensors: Tensors) -> dict[str, torch.Tensor]:
        return load_tensors(tensors.values, reader, finite)

    return with_adapters(library_for(built).load(built, read), built.adapters, read).eval()
