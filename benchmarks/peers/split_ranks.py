"""Reshard a gated GPT's per-rank Megatron files to one stage and another TP: torch.load, join, split, torch.save.

usage: split_ranks.py CHECKPOINT_DIR OUTPUT_DIR TP
"""

import re
import sys
from collections import defaultdict
from pathlib import Path

import torch

TRACKER = "latest_checkpointed_iteration.txt"
LAYER = re.compile(r"(?<=decoder\.layers\.)\d+")
AXES = {
    "word_embeddings.weight": 0,
    "output_layer.weight": 0,
    "linear_qkv.weight": 0,
    "linear_fc1.weight": 0,
    "linear_proj.weight": 1,
    "linear_fc2.weight": 1,
}


def recut(name: str, slices: list, tp: int) -> list:
    axis = AXES.get(".".join(name.split(".")[-2:]))
    if axis is None:
        return slices[:1] * tp
    if name.endswith("linear_fc1.weight"):  # each slice is some of the gate, and then some of up
        whole = torch.cat([part.unflatten(0, (2, -1)) for part in slices], 1)
        return [part.flatten(0, 1) for part in whole.chunk(tp, 1)]
    # torch.save would write all of a view's storage.
    return [part.clone(memory_format=torch.contiguous_format) for part in torch.cat(slices, axis).chunk(tp, axis)]


def main(checkpoint: Path, output: Path, tp: int) -> None:
    slices = defaultdict(list)
    for path in sorted(checkpoint.glob("release/mp_rank_*/model_optim_rng.pt")):
        state = torch.load(path, weights_only=False)
        args, stage = state["args"], int(path.parent.name.split("_")[3])
        first = stage * args.num_layers // args.pipeline_model_parallel_size
        for name, value in state.pop("model").items():
            slices[LAYER.sub(lambda layer, first=first: str(int(layer[0]) + first), name)].append(value)
    args.tensor_model_parallel_size, args.pipeline_model_parallel_size = tp, 1
    cut = {name: recut(name, slices.pop(name), tp) for name in list(slices)}
    for rank in range(tp):
        folder = output / "release" / f"mp_rank_{rank:02}"
        folder.mkdir(parents=True)
        torch.save(state | {"model": {name: parts[rank] for name, parts in cut.items()}}, folder / "model_optim_rng.pt")
    (output / TRACKER).write_text("release")


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]), int(sys.argv[3]))
