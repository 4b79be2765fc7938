"""The races to another ZeRO world size, with moments: where bytes are the cost, and where ranks are."""

import math
import shutil
from functools import partial
from itertools import accumulate
from pathlib import Path

import torch

from . import many_ranks, measure
from .arena import PEERS, TOOL, Setup
from .inputs import Llama
from .measure import BenchmarkError, Contender, Race
from .zero_files import STEP, ZeroFiles

SCALE = 0.55  # of --size: the source and ds_to_universal's two copies of it take 40 bytes for each parameter
SAMPLED_PARAMETERS = 5

_load = partial(torch.load, map_location="cpu", mmap=True, weights_only=False)


def write_step(step: Path, llama: Llama, stage: int, ranks: int) -> None:
    model = llama.on_meta()
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    files = ZeroFiles.in_trainer_step(step, model.config, stage, ranks, shapes)
    rounded = torch.empty(ranks if stage < 3 else 0, files.share, dtype=torch.bfloat16)
    for rank in range(ranks):
        flat = torch.empty(files.share).uniform_(-0.05, 0.05)
        files.save_optimizer(rank, flat)
        if stage < 3:
            rounded[rank] = flat
    files.save_models(rounded.flatten())


def _sample(step: Path, ranks: int) -> list[torch.Tensor]:
    """The masters and moments of some parameters, joined with torch alone."""
    tag = step / f"global_step{STEP}"
    (shapes,) = _load(next(tag.glob("*model_states.pt")))["param_shapes"]
    sizes = [shape.numel() for shape in shapes.values()]
    pieces: dict[tuple[int, int], list[torch.Tensor]] = {}
    for rank in range(ranks):
        path = tag / f"bf16_zero_pp_rank_{rank}_mp_rank_00_optim_states.pt"
        state = _load(path)["optimizer_state_dict"]
        is_striped = state["zero_stage"] == 3
        adam = state["optimizer_state_dict" if is_striped else "base_optimizer_state"]["state"][0]
        (masters,) = state["fp32_flat_groups" if is_striped else "single_partition_of_fp32_groups"]
        lengths = [math.ceil(size / ranks) if is_striped else size for size in sizes]
        edges = list(accumulate(lengths, initial=0 if is_striped else -rank * len(adam["exp_avg"])))
        for number in range(1, len(sizes) - 1, max(1, len(sizes) // SAMPLED_PARAMETERS)):
            for kind, flat in enumerate((masters, adam["exp_avg"], adam["exp_avg_sq"])):
                piece = flat[max(edges[number], 0) : max(edges[number + 1], 0)]
                pieces.setdefault((number, kind), []).append(piece.clone())
    return [torch.cat(parts)[: sizes[number]] for (number, _), parts in pieces.items()]


def _require_same(source: Path, ranks: int, output: Path, new_ranks: int) -> None:
    pairs = zip(_sample(source, ranks), _sample(output, new_ranks), strict=True)
    if not all(torch.equal(*pair) for pair in pairs):
        raise BenchmarkError(f"{output} does not hold the masters and moments of {source}")


def race(setup: Setup) -> Race:
    llama, out, fewer = Llama.of_size(SCALE * setup.parameters, setup.vocabulary), setup.output, setup.ranks * 3 // 4
    step = setup.store / f"moments-stage{setup.stage}-{setup.ranks}ranks-{llama.parameters}" / f"checkpoint-{STEP}"
    if not step.exists():
        shutil.rmtree(step.parent, ignore_errors=True)
        write_step(step.with_suffix(".partial"), llama, setup.stage, setup.ranks)
        step.with_suffix(".partial").rename(step)
    tag, nbytes = step / f"global_step{STEP}", measure.size_of(step)
    copy = Contender(f"copy {nbytes / 1e9:.2f} GB", [PEERS / "copy_bytes.py", tag, out, nbytes], out)
    tool = Contender("zero2hf reshard", [*TOOL, "reshard", step, out, "--world-size", fewer or 2], out)
    stock = ["-m", "deepspeed.checkpoint.ds_to_universal", "--input_folder", tag, "--output_folder", out / "universal"]
    universal = Contender("ds_to_universal", [*stock, "--inject_missing_state"], out)

    def check(contender: Contender) -> None:
        if contender is tool:
            _require_same(step, setup.ranks, out, fewer or 2)

    measure.take_turns([copy, tool, universal], step, setup.repeat, check)
    remark = f"- zero2hf is {universal.median / tool.median:.1f} times as fast as ds_to_universal."
    title = f"{setup.title('resume')} to {fewer or 2}, {llama.parameters / 1e9:.2g}B"
    return Race(title, [copy, tool, universal], copy, remark)


def on_many_ranks(setup: Setup) -> Race:
    ranks, out = many_ranks.MANY, setup.output
    step, fewer = setup.folder / f"checkpoint-{STEP}", ranks * 3 // 4
    many_ranks.write_step(step, many_ranks.MODEL, setup.stage, ranks, frozen=False)
    tag, nbytes = step / f"global_step{STEP}", measure.size_of(step)
    copy = Contender(f"copy {nbytes / 1e9:.2f} GB", [PEERS / "copy_bytes.py", tag, out, nbytes], out)
    limited = [many_ranks.LIMITED, "NOFILE", many_ranks.OPEN_FILES]
    tool = Contender("zero2hf reshard", [*limited, *TOOL, "reshard", step, out, "--world-size", fewer], out)
    measure.take_turns(
        [copy, tool], step, setup.repeat, lambda each: _require_same(step, ranks, out, fewer) if each is tool else None
    )
    title = f"resume: stage {setup.stage}, {ranks:,} ranks to {fewer}, 1,002 tensors, ulimit -n {many_ranks.OPEN_FILES}"
    return Race(title, [copy, tool], copy)
