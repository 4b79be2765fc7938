"""The master weights: from the optimizer files of one model-parallel rank, or from a universal checkpoint."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from zero2hf.containers.pickles.records import as_mapping
from zero2hf.containers.torch_file import TorchFile, read_torch_file
from zero2hf.containers.torch_records import is_tensor
from zero2hf.engine.blocks import storages_of
from zero2hf.engine.pool import map_in_order
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, is_plain_name
from zero2hf.formats.deepspeed.read import partitions
from zero2hf.formats.deepspeed.read.consistency import require_agreement
from zero2hf.formats.deepspeed.read.copies import Probe
from zero2hf.formats.deepspeed.read.experts import Experts
from zero2hf.formats.deepspeed.read.states import ModelState, OptimizerState
from zero2hf.tensors import LazyTensor, Shape, SourceFile, narrow, reshape


@dataclass
class Masters:
    """Masters by name and, below stage 3, the slices that each file holds of them."""

    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    slices: list[tuple[str, SourceFile, int, LazyTensor]] = field(default_factory=list)  # name, file, start, values

    def probes(self, copies: Mapping[str, LazyTensor]) -> Iterator[Probe]:
        """Each slice, with the same elements of its 16-bit copy."""
        for name, file, start, values in self.slices:
            if name in copies and copies[name].shape == self.tensors[name].shape:
                flat = reshape(copies[name], (copies[name].numel,))
                yield Probe(name, file, values, narrow(flat, 0, start, values.numel))

    @staticmethod
    def of_whole(tensors: dict[str, LazyTensor]) -> Masters:
        """Masters that are not partitioned, as at stage 0 and in a universal checkpoint."""
        flats = {name: reshape(tensor, (tensor.numel,)) for name, tensor in tensors.items() if tensor.numel}
        return Masters(dict(tensors), [(name, storages_of([flat])[0].file, 0, flat) for name, flat in flats.items()])


@contextmanager
def naming_the_rank(paths: Sequence[Path], model: Path) -> Iterator[None]:
    """Put a `WrongLength` down to its rank's file among `paths`."""
    with blaming(model):
        try:
            yield
        except partitions.WrongLength as error:
            raise CheckpointError(
                f"{paths[error.rank]} does not fit {model.name}: {error}. One of them is from another save: "
                "restore the right file, or use another step."
            ) from error


def read_masters(
    model: ModelState,
    groups: Sequence[dict[str, Shape]],
    optimizers: Sequence[OptimizerState],
    experts: Experts,
    folders: Sequence[Path],
) -> Masters:
    """`groups` are the names and shapes in each flat tensor. `folders` may hold what was offloaded to NVMe."""
    first = optimizers[0]
    counts = ((model.file.path, len(groups)), (first.file.path, len(first.partition_counts)))
    require_agreement("the number of parameter groups", counts)

    masters = Masters()
    for group, shapes in enumerate(groups):
        shares = []
        holders = experts.holders(shapes, first.partition_counts[group], len(optimizers))
        for expert_rank, ranks in enumerate(holders):
            length = partitions.striped_length(shapes, len(ranks))
            flats = [optimizers[rank].master(group, rank, folders, length) for rank in ranks]
            files = [optimizers[rank].file.file for rank in ranks]
            require_agreement("the masters' dtype", ((f.path, t.dtype) for f, t in zip(files, flats, strict=True)))
            with naming_the_rank([file.path for file in files], model.file.path):
                if first.stage == 3:
                    shares.append(dict(partitions.split_striped(flats, shapes)))
                    continue
                split = dict(
                    partitions.split_end_to_end(flats, shapes, first.paddings[group] if first.paddings else ())
                )
                shares.append({name: partitions.assemble(split[name], shapes[name], flats[0]) for name in split})
                masters.slices += [
                    (global_name, files[each.rank], start, values)
                    for name in split
                    for each in split[name]
                    for global_name, start, values in experts.locate(name, shapes[name], expert_rank, each)
                ]
        with blaming(model.file.path):
            masters.tensors |= experts.unite(shares)
    return masters


def read_universal(
    folder: Path, shapes: Mapping[str, Shape], sharded: bool, threads: int
) -> tuple[dict[str, LazyTensor], list[TorchFile]]:
    """The masters in `folder/NAME/fp32.pt` of the trained parameters, and their files.

    `shapes` are local if the model was `sharded`. Frozen and tied names have folders too,
    but those hold widened 16-bit values.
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
