"""Check that contenders wrote the same weights, without the help of the tool under test."""

import os
import shutil
from collections.abc import Callable, Iterator
from pathlib import Path

import torch
from safetensors import safe_open
from torch import Tensor

from .measure import BenchmarkError, Contender, evict, files_in


def within_last_place(ours: Tensor, theirs: Tensor) -> bool:
    """For merged weights: sums in another order may round the other way, or cancel differently."""
    return torch.allclose(ours.float(), theirs.float(), rtol=torch.finfo(theirs.dtype).eps, atol=1e-7)


class Agreement:
    """Keeps the first output that it is shown, and compares the later ones with that."""

    def __init__(self, kept: Path, same: Callable[[Tensor, Tensor], bool] = torch.equal) -> None:
        self.kept, self.same = kept, same

    def __enter__(self) -> "Agreement":
        return self

    def __exit__(self, *exception: object) -> None:
        shutil.rmtree(self.kept, ignore_errors=True)

    def check(self, contender: Contender) -> None:
        if not self.kept.exists():
            shutil.copytree(contender.output, self.kept, copy_function=os.link)
        elif difference := next(self._differences(contender.output), None):
            raise BenchmarkError(f"{contender.name} disagrees with the peer on {difference}")
        evict(files_in(self.kept))  # leave the page cache to the inputs

    def _differences(self, output: Path) -> Iterator[str]:
        ours, theirs = _locate(output), _locate(self.kept)
        yield from sorted(ours.keys() ^ theirs.keys())
        for name in theirs:
            one, other = _load(ours[name], name), _load(theirs[name], name)
            if (one.shape, one.dtype) != (other.shape, other.dtype) or not self.same(one, other):
                yield name


def _locate(folder: Path) -> dict[str, Path]:
    located = {}
    for path in folder.glob("*.safetensors"):
        with safe_open(path, "pt") as file:
            located.update(dict.fromkeys(file.keys(), path))
    if not located:
        raise BenchmarkError(f"{folder} holds no weights")
    return located


def _load(path: Path, name: str) -> Tensor:
    with safe_open(path, "pt") as file:
        return file.get_tensor(name)


def check_stripped(stripped: Path, tag: Path) -> None:
    """Every rank must have kept its masters."""
    for original in tag.glob("*_optim_states.pt"):
        copies = list(stripped.rglob(original.name))
        if len(copies) != 1 or not torch.equal(_masters(copies[0]), _masters(original)):
            raise BenchmarkError(f"the stripped checkpoint lacks the masters of {original.name}")


def _masters(path: Path) -> Tensor:
    state = torch.load(path, mmap=True, weights_only=False)["optimizer_state_dict"]
    return (state.get("fp32_flat_groups") or state["single_partition_of_fp32_groups"])[0]
