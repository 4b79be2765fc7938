"""Starts writing the likely model files while transformers is still being imported.

That import takes as long as writing a few GB, and for most models all it adds is the certainty that the
training names are right. What was written is used only if the checked plan turns out to be the same.
"""

from __future__ import annotations

import shutil
import sys
from collections.abc import Mapping
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Tensors
from zero2hf.engine.background_writer import BackgroundWriter
from zero2hf.engine.progress import Advance
from zero2hf.filesystems.local import move_into_place, uninterrupted
from zero2hf.formats.huggingface.weight_files import model_files
from zero2hf.models import raw
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.options import Options
from zero2hf.tensors import DType, LazyTensor
from zero2hf.tensors.lazy import Cast
from zero2hf.transforms import rounded

WORTH_IT_BYTES = 100 * 10**6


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
    files = model_files(Tensors(rounded(raw.as_trained(weights, dtype))), options.format, options.max_shard_size, None)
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
        self._writing = BackgroundWriter({self._folder / name: layout for name, layout in self._files.items()}, threads)

    def claim(self, plan: Mapping[Path, FileLayout], advance: Advance) -> dict[Path, int]:
        """Put into place those files of `plan` that were guessed right, and return their CRCs.

        Whatever went wrong in writing them goes wrong again in the real pass, which knows how to say it.
        """
        targets = {name: self._staging / name for name in self._files}
        is_right = all(path in plan and _same(self._files[name], plan[path]) for name, path in targets.items())
        crcs = self._writing.finish(advance) if is_right else {}
        claimed = {path: crcs[self._folder / name] for name, path in targets.items() if crcs}
        for path in claimed:
            move_into_place(self._folder / path.name, path)
        self.close()
        return claimed

    def close(self) -> None:
        with uninterrupted():
            self._writing.stop()
            shutil.rmtree(self._folder, ignore_errors=True)
