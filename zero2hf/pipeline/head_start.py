"""Starts writing the likely model files while transformers is still being imported.

That import takes as long as writing a few GB, and for most models all it adds is the certainty that the
training names are right. What was written is used only if the checked plan turns out to be the same.
"""

from __future__ import annotations

import sys
from collections.abc import Mapping
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.engine.background_writer import BackgroundWriter
from zero2hf.engine.progress import Advance
from zero2hf.filesystems.local import move_into_place, remove_tree, uninterrupted
from zero2hf.options import GeneralOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.tensors.lazy import Cast

WORTH_IT_BYTES = 100 * 10**6


def import_is_pending() -> bool:
    return "transformers.modeling_utils" not in sys.modules


def may_pay(options: GeneralOptions) -> bool:
    return import_is_pending() and not options.dry_run and not options.distributed


def _origin(tensor: LazyTensor) -> tuple[LazyTensor, DType]:
    return tensor.source if isinstance(tensor, Cast) else tensor, tensor.dtype


def _same(guess: FileLayout | None, plan: FileLayout) -> bool:
    def outline(layout: FileLayout) -> object:
        placements = [(name, _origin(tensor), offset) for name, tensor, offset in layout.placements]
        return layout.size, list(layout.pieces), placements

    return guess is not None and outline(guess) == outline(plan)


class HeadStart:
    def __init__(self, staging: Path, files: Mapping[str, FileLayout], threads: int) -> None:
        self.nbytes = sum(layout.size for layout in files.values())
        self.staging, self._folder = staging, staging / "head-start"
        self._files = {name: layout for name, layout in files.items() if layout.placements}
        self._writing = BackgroundWriter({self._folder / name: layout for name, layout in self._files.items()}, threads)

    def claim(self, plan: Mapping[Path, FileLayout], advance: Advance) -> dict[Path, int]:
        """Put into place those files of `plan` that were guessed right, and return their CRCs.

        Whatever went wrong in writing them goes wrong again in the real pass, which knows how to say it.
        """
        targets = {name: self.staging / name for name in self._files}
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
            remove_tree(self._folder)
