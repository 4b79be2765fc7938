"""The race from one Megatron layout to another: per-rank files at TP 2 and PP 2, to TP 4."""

import os
import shutil
from pathlib import Path

import torch

from . import inputs, measure
from .measure import BenchmarkError, Contender, Race


def _ranks(folder: Path) -> list[Path]:
    return sorted(path.relative_to(folder) for path in folder.rglob("model_optim_rng.pt"))


def _same(ours: object, theirs: object) -> bool:
    if isinstance(ours, torch.Tensor) and isinstance(theirs, torch.Tensor):
        return ours.dtype == theirs.dtype and torch.equal(ours, theirs)
    return ours is None and theirs is None  # `_extra_state`


def _require_same(output: Path, kept: Path) -> None:
    if _ranks(output) != _ranks(kept):
        raise BenchmarkError("zero2hf and the peer wrote different rank files")
    for rank in _ranks(kept):
        ours, theirs = (torch.load(root / rank, mmap=True, weights_only=False)["model"] for root in (output, kept))
        for name in sorted(ours.keys() | theirs.keys()):
            if name not in ours or name not in theirs or not _same(ours[name], theirs[name]):
                raise BenchmarkError(f"zero2hf disagrees with the peer on {name} of {rank.parent.name}")


def race(folder: Path, llama: inputs.Llama, repeat: int, peers: Path, tool: tuple[str, ...]) -> Race:
    """The input is zero2hf's own, with a vocabulary that needs no new padding, which the peer cannot add."""
    model, source, out, kept = (folder / name for name in ("model", "megatron", "output", "kept"))
    llama = inputs.Llama(llama.hidden, llama.layers + llama.layers % 2, llama.vocabulary)
    inputs.write_base(model, llama)
    padding = ["--padded-vocab-size", -(-llama.vocabulary // 512) * 512]
    first = [*tool, "reshard", model, source, "--format", "torch", "--tp", 2, "--pp", 2, *padding]
    measure.run(Contender("zero2hf reshard, untimed", first, source), model)
    shutil.rmtree(model)

    nbytes, tp = measure.size_of(source), min(4, llama.hidden // 64)  # the smallest model has only two heads
    peer = Contender("torch.load, split, torch.save", [peers / "split_ranks.py", source, out, tp], out)
    ours = Contender("zero2hf reshard", [*tool, "reshard", source, out, "--tp", tp, "--pp", 1, *padding], out)

    def check(contender: Contender) -> None:
        if contender is peer:
            shutil.copytree(out, kept, copy_function=os.link)
        else:
            _require_same(out, kept)
            shutil.rmtree(kept)

    measure.take_turns([peer, ours], source, repeat, check)
    shutil.rmtree(source)
    return Race(f"reshard: TP 2 and PP 2 to TP {tp}, {nbytes / 1e9:.2f} GB of weights", [peer, ours], peer)
