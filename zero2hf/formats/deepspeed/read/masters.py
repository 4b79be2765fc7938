"""The master weights of one model-parallel part, from its optimizer files."""

from __future__ import annotations

from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager
from dataclasses import dataclass, field
from pathlib import Path

from zero2hf.engine.blocks import storages_of
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming
from zero2hf.formats.deepspeed.read import partitions
from zero2hf.formats.deepspeed.read.consistency import require_agreement
from zero2hf.formats.deepspeed.read.copies import Probe
from zero2hf.formats.deepspeed.read.experts import Experts
from zero2hf.formats.deepspeed.read.states import ModelState, OptimizerState
from zero2hf.tensors import LazyTensor, Shape, SourceFile, narrow, reshape


@dataclass
class Masters:
    tensors: dict[str, LazyTensor] = field(default_factory=dict)
    pieces: list[tuple[str, SourceFile, int, LazyTensor]] = field(default_factory=list)  # below stage 3

    def probes(self, copies: Mapping[str, LazyTensor]) -> Iterator[Probe]:
        for name, file, start, values in self.pieces:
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
    first = optimizers[0]
    counts = ((model.file.path, len(groups)), (first.file.path, len(first.partition_counts)))
    require_agreement("the number of parameter groups", counts)

    masters = Masters()
    for group, shapes in enumerate(groups):
        shares = []
        for index, ranks in enumerate(experts.holders(shapes, first.partition_counts[group], len(optimizers))):
            length = partitions.striped_length(shapes, len(ranks))
            flats = [optimizers[rank].master(group, rank, folders, length) for rank in ranks]
            files = [optimizers[rank].file.file for rank in ranks]
            require_agreement("the masters' dtype", ((f.path, t.dtype) for f, t in zip(files, flats, strict=True)))
            with naming_the_rank([file.path for file in files], model.file.path):
                if first.stage == 3:
                    shares.append(dict(partitions.split_striped(flats, shapes)))
                    continue
                share = {}
                paddings = first.paddings[group] if first.paddings else ()
                for name, pieces in partitions.split_end_to_end(flats, shapes, paddings):
                    share[name] = partitions.assemble(pieces, shapes[name], flats[0])
                    for rank, start, values in pieces:
                        for whole, at, part in experts.place(name, shapes[name], index, start, values):
                            masters.pieces.append((whole, files[rank], at, part))
                shares.append(share)
        with blaming(model.file.path):
            masters.tensors |= experts.unite(shares)
    return masters
