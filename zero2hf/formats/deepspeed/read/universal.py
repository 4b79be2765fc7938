"""Universal checkpoints: a folder for each parameter, with its whole master in `fp32.pt`."""

from __future__ import annotations

import math
from collections.abc import Mapping
from pathlib import Path

from zero2hf.containers.pickles.records import as_mapping
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.containers.torch_records import is_tensor
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, is_plain_name
from zero2hf.tensors import LazyTensor, Shape, reshape


def read_universal(
    folder: Path, shapes: Mapping[str, Shape], sharded: bool, threads: int
) -> tuple[dict[str, LazyTensor], list[TorchFile]]:
    """The masters of the trained parameters `shapes`, which are local shapes if the model was `sharded`.

    Frozen and tied names have folders too, but those hold widened 16-bit values.
    """

    def read(name: str) -> tuple[LazyTensor, TorchFile]:
        if not is_plain_name(name):
            raise CheckpointError(f"The parameter name '{name}' leads outside {folder}. Do not trust this checkpoint.")
        file = read_torch_file(folder / name / "fp32.pt")
        with blaming(file.path):
            master = file.tensor(file.root if is_tensor(file.root) else as_mapping(file.root)["param"])
            if not sharded:
                return reshape(master, shapes[name]), file
            if len(master.shape) != len(shapes[name]) or master.numel < math.prod(shapes[name]):
                raise ValueError("it does not record the parameter's whole shape")
            return master, file

    found = map_in_order(read, shapes, threads)
    return {name: master for name, (master, _) in zip(shapes, found, strict=True)}, [file for _, file in found]
