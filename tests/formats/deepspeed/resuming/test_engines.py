"""The resumed engines against the uninterrupted ones."""

import json
import os
from collections import defaultdict

import pytest
import torch

import zero2hf
from tests.support import bits

from .runs import RUNS

# For each tensor, the norm of the error over the norm of what two steps changed. Sums run in another order.
TOLERANCE = {"fp32": 1e-3, "fp16": 3e-2, "bf16": 1e-1}

every_run = pytest.mark.parametrize("run", RUNS, ids=lambda run: run.name)


def launch_all(launch, root, resumed):
    launches = defaultdict(list)
    for number, run in enumerate(RUNS):
        launches[run.worlds[resumed], run.name if run.has_process_groups else number // 40].append(run.name)
    for (world, _), names in launches.items():
        launch("engines.resume" if resumed else "engines.save", world, root, *names)


def reshard(run, source, output, resumed):
    options = {"world_size": run.worlds[resumed], "stage": run.stages[resumed]}
    if run.new_zero is not None:
        options["deepspeed_config"] = config = source.with_suffix(".json")
        config.write_text(json.dumps(run.ds_config(resumed)))
    zero2hf.reshard(source, output, **options)


@pytest.fixture(scope="module")
def root(launch, tmp_path_factory):
    """For each run: `saved`, our `resharded`, and `resumed`, which DeepSpeed saved right after loading that."""
    root = tmp_path_factory.mktemp("resuming")
    launch_all(launch, root, resumed=False)
    for run in RUNS:
        reshard(run, root / run.name / "saved", root / run.name / "resharded", resumed=True)
    launch_all(launch, root, resumed=True)
    return root


def load(path):
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    return torch.load(path, weights_only=False)


def ranks_with_truth(root, run):
    truths = {truth["place"]: truth for truth in map(load, (root / run.name).glob("saved-*.pt"))}
    ranks = [load(root / run.name / f"resumed-{rank}.pt") for rank in range(run.worlds[1])]
    return [(rank, truths[rank["place"]]) for rank in ranks]


def plain(value):
    """What can be compared with `==`, bit for bit."""
    if isinstance(value, torch.Tensor):
        return value.dtype, value.shape, bits(value.detach())
    if isinstance(value, dict):
        return {key: plain(item) for key, item in value.items()}
    return list(map(plain, value)) if isinstance(value, list) else value


@every_run
def test_every_rank_resumes_bit_for_bit(root, run):
    for rank, truth in ranks_with_truth(root, run):
        assert plain(rank["now"]) == plain(truth["now"])
        assert rank["now"]["counters"][1] == (run.precision == "fp16")


@every_run
def test_two_more_steps_follow_the_uninterrupted_run(root, run):
    for rank, truth in ranks_with_truth(root, run):
        for key, expected in truth["later"].items():
            if not isinstance(expected, torch.Tensor):
                assert rank["later"][key] == expected, key
            elif key[0] != "value":
                change = (expected - truth["now"][key]).norm()
                assert (rank["later"][key] - expected).norm() <= TOLERANCE[run.precision] * change, key


def layout_of(tag):
    """All that says where an element lies, by file."""
    found = {}
    for path in tag.glob("*.pt"):
        content = load(path)
        state = content.get("optimizer_state_dict", {})
        inner = state.get("base_optimizer_state") or state.get("optimizer_state_dict") or {}
        masters = state.get("fp32_flat_groups") or state.get("single_partition_of_fp32_groups") or []
        found[path.name] = {
            "lengths": [len(flat) for flat in masters],
            "groups": [group["params"] for group in inner.get("param_groups", [])],
            "shapes": [list(group.items()) for group in content.get("param_shapes", [])],
            **{key: state.get(key) for key in ("zero_stage", "partition_count", "param_slice_mappings")},
            **{key: content.get(key) for key in ("dp_world_size", "ds_autoep_layers")},
        }
    return found


@every_run
def test_the_files_are_laid_out_as_deepspeed_does(root, run):
    ours, theirs = (layout_of(root / run.name / name / "global_step3") for name in ("resharded", "resumed"))
    assert ours == theirs


@every_run
def test_there_and_back_gives_the_same_tensors(root, run, tmp_path):
    saved, resharded = root / run.name / "saved", root / run.name / "resharded"
    reshard(run, resharded, tmp_path / "back", resumed=False)
    assert layout_of(tmp_path / "back" / "global_step3") == layout_of(saved / "global_step3")
    for other in (resharded, tmp_path / "back", root / run.name / "resumed"):
        verdict = zero2hf.verify(saved, other)
        assert (verdict.faults, verdict.differences) == ((), ())
        assert verdict.notes == ("The optimizer's state and the trainer's files are compared too.",)
