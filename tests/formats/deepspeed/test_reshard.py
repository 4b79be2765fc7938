"""`reshard --format zero` on the corpus: what it refuses, what it keeps, and what `verify` says of it.

Whether DeepSpeed resumes the result is tested in `resuming/`.
"""

import json
import resource
import shutil

import pytest
import torch

import zero2hf
from tests.nodes import ON_THIS_NODE, on_each, scatter
from tests.support import bits, edit_torch_file, flip_bit, in_fork, run_cli, snapshot
from zero2hf import CheckpointError, OutputError, UsageError

OPTIMIZERS = "*optim_states.pt"


def edit_all(case, pattern, change):
    for path in sorted(case.checkpoint.rglob(pattern)):
        edit_torch_file(path, change)


def inner_of(content):
    state = content["optimizer_state_dict"]
    return state.get("base_optimizer_state") or state["optimizer_state_dict"]


def load(folder, pattern):
    return torch.load(sorted(folder.rglob(pattern))[0], weights_only=False)


def contents(folder):
    return {str(path.relative_to(folder)): data for path, data in snapshot(folder).items() if data is not False}


def assert_refused(case, out, error, match, **options):
    before = snapshot(case.checkpoint)
    with pytest.raises(error, match=match):
        zero2hf.reshard(case.checkpoint, out, **{"world_size": 4} | options)
    assert snapshot(case.checkpoint) == before and not out.exists()


@pytest.mark.parametrize(
    ("name", "stage"),
    [
        ("ds0.6.5-z2", 1),
        ("ds0.14.4-z3", 2),
        ("z2-elastic", 1),
        ("z2-non-zip", 3),
        ("z2-client-state", 3),
        ("z3-bf16-masters", 1),
        ("z3-keep-in-fp32", 2),
        ("z3-qlora-bfloat16", 2),
        ("trainer-z1-lora-tied", 3),
        ("value-head-z2-lora", 1),
        ("autoep-z2-w4", 1),
        ("m4-z3-lora", 2),
    ],
)
def test_the_output_holds_all_that_the_source_does(case, out, name, stage):
    source = case(name).checkpoint
    zero2hf.reshard(source, out, world_size=6, stage=stage)
    verdict, report = zero2hf.verify(source, out), zero2hf.inspect(out)
    assert (verdict.faults, verdict.differences) == ((), ())
    assert not any("Only the weights" in note for note in verdict.notes)
    assert (report.ok, report.stage, report.ranks) == (True, stage, 6)


def test_a_model_from_stage_1_is_not_taken_to_lack_its_base(case, out):
    zero2hf.reshard(case("z1-bf16-w2").checkpoint, out, stage=3)
    assert zero2hf.inspect(out).base_left_out is False


def test_state_of_any_name_and_nesting_is_cut_by_element(case, out):
    case = case("z2-bf16-w2")

    def add(content):
        state = inner_of(content)["state"][0]
        state["wrapped"] = {"slow": (2 * state["exp_avg"]).bfloat16(), "phase": "warm"}

    edit_all(case, OPTIMIZERS, add)
    zero2hf.reshard(case.checkpoint, out, world_size=3, stage=3)
    state = inner_of(load(out, "*rank_1_*optim_states.pt"))["state"][0]
    assert state["exp_avg"].any() and bits(state["wrapped"]["slow"]) == bits((2 * state["exp_avg"]).bfloat16())
    assert state["wrapped"]["phase"] == "warm"


@pytest.mark.parametrize(
    ("make", "match"),
    [
        (lambda moment: moment[:16].clone(), r"'extra' is shaped \[16\]"),
        (lambda moment: moment[:1].clone(), r"'extra' is shaped \[1\]"),
        (lambda moment: moment.view(2, -1), "'extra' is shaped"),
        (lambda moment: moment.to(torch.uint8), "'extra' is quantised in blocks"),
        (lambda moment: moment.to_sparse(), "'extra' is a quantised or otherwise special"),
        (lambda moment: moment.norm(), "'extra' has another value for each partition"),
    ],
)
def test_state_that_is_not_by_element_is_refused_until_it_is_stripped(case, out, tmp_path, make, match):
    case = case("z2-bf16-w2")
    edit_all(
        case, OPTIMIZERS, lambda content: (state := inner_of(content)["state"][0]).update(extra=make(state["exp_avg"]))
    )
    assert_refused(case, out, CheckpointError, match)
    twin = shutil.copytree(case.checkpoint, tmp_path / "twin")
    assert "Only the weights are compared" in zero2hf.verify(case.checkpoint, twin).notes[-1]
    zero2hf.strip(case.checkpoint, tmp_path / "stripped")
    assert zero2hf.reshard(tmp_path / "stripped", out, world_size=3).status == "resharded"


@pytest.mark.parametrize("name", ["z2-bf16-w2", "z3-bf16-w2"])
@pytest.mark.parametrize("key", ["exp_avg", "exp_avg_sq"])
def test_damaged_moments_are_refused(case, out, name, key):
    path = (case := case(name)).optimizer(1)
    moment = inner_of(torch.load(path, weights_only=False))["state"][0][key]
    flip_bit(path, path.read_bytes().index(bits(moment)) + 40)
    assert_refused(case, out, CheckpointError, f"{path.name} is damaged.*CRC")


def test_a_missing_rank_is_refused(case, out):
    (case := case("z3-bf16-w3-groups")).optimizer(1).unlink()
    assert_refused(case, out, CheckpointError, "lacks rank 1 of 3")


@pytest.mark.parametrize(
    ("change", "match"),
    [
        (lambda content: content.update(ds_version="0.21.0"), "DeepSpeed 0.21.0"),
        (lambda content: content["ds_config"]["zero_optimization"].update(sub_group_size=9), "not partitioned as"),
        (lambda content: content["optimizer_state_dict"].update(novel=torch.rand(3)), "differ in 'novel'"),
    ],
)
def test_partitioning_that_is_not_known_is_refused(case, out, change, match):
    edit_all(case := case("z3-bf16-w2"), OPTIMIZERS, change)
    edit_all(case, "*model_states.pt", lambda content: content.update(global_samples=1))  # as if it were inherited
    assert_refused(case, out, CheckpointError, match)


@pytest.mark.parametrize(
    ("name", "options", "error", "match"),
    [
        ("z0-bf16", {}, CheckpointError, "no partitions"),
        ("pipeline-z0-bf16", {}, CheckpointError, "stage 0"),
        ("z2-universal", {}, CheckpointError, "universal"),
        ("z3-nvme", {}, CheckpointError, "NVMe"),
        ("ds0.16.9-z3-mics", {}, CheckpointError, "MiCS"),
        ("ds0.19.2-ulysses-z3", {}, CheckpointError, "Ulysses"),
        ("ds0.8.3-z3", {"stage": 2}, CheckpointError, "no frozen weights"),
        ("z2-elastic", {"stage": 3}, CheckpointError, "elastic"),
        ("pipeline-z1", {"stage": 2}, CheckpointError, "stage 1 only"),
        ("moe-z2-w4", {"stage": 3}, CheckpointError, "experts"),
        ("moe-z2-w4", {"world_size": 3}, UsageError, "expert-parallel size of 2"),
        ("autotp-z2-w4", {"world_size": 3}, UsageError, "model-parallel size of 2"),
        ("z2-bf16-w2", {"stage": 4}, UsageError, "1, 2 or 3"),
        ("z2-bf16-w2", {"dtype": "fp16"}, UsageError, "--dtype does not apply"),
        ("z2-bf16-w2", {"tp": 2}, UsageError, "--tp does not apply"),
        ("z2-bf16-w2", {"format": "vllm"}, UsageError, "--format zero"),
        ("z2-bf16-w2", {"deepspeed_config": "nowhere.json"}, UsageError, "nowhere.json is no file"),
    ],
)
def test_what_cannot_be_resumed_is_refused(case, out, name, options, error, match):
    assert_refused(case(name), out, error, match, **options)


def test_a_config_that_was_saved_as_a_path_is_read_there_or_asked_for(case, out, tmp_path):
    case, path = case("z2-round-robin"), tmp_path / "ds_config.json"
    zero2hf.reshard(case.checkpoint, tmp_path / "expected", world_size=4)
    edit_all(case, "*.pt", lambda content: content.update(ds_config=str(path)))
    assert_refused(case, out, CheckpointError, "ds_config.json.*--deepspeed-config")

    path.write_text(json.dumps(case.facts["ds_config"]), "utf-8-sig")
    zero2hf.reshard(case.checkpoint, out, world_size=4)
    ours, expected = (load(folder, "*model_states.pt")["param_shapes"] for folder in (out, tmp_path / "expected"))
    assert ours == expected != load(case.checkpoint, "*model_states.pt")["param_shapes"]
    assert zero2hf.verify(case.checkpoint, out).ok


def test_a_trainers_config_with_auto_gives_the_stage_and_leaves_the_precision(case, out, tmp_path):
    config = {"bf16": {"enabled": "auto"}, "zero_optimization": {"stage": 3, "sub_group_size": 1e2}}
    (tmp_path / "z3.json").write_text(json.dumps(config))
    zero2hf.reshard(case("trainer-z2").checkpoint, out, deepspeed_config=tmp_path / "z3.json")
    saved = load(out, "zero_pp_rank_0_*model_states.pt")
    assert len(saved["param_shapes"]) > 2 and saved["ds_config"]["bf16"]["enabled"] is True


def test_stripped_sub_groups_are_joined_into_their_groups(case, out, tmp_path):
    source = case("z3-subgroups").checkpoint
    zero2hf.reshard(source, tmp_path / "whole", stage=2)
    zero2hf.strip(source, tmp_path / "stripped")
    zero2hf.reshard(tmp_path / "stripped", out, stage=2)
    assert load(out, "*model_states.pt")["param_shapes"] == load(tmp_path / "whole", "*model_states.pt")["param_shapes"]


def test_ranks_keep_their_own_buffers_in_turn(case, out):
    source = case("z3-buffers").checkpoint
    assert "norm.running_mean" in zero2hf.reshard(source, out, world_size=3).warnings[0]

    def mean(folder, rank):
        return bits(load(folder, f"*rank_{rank}_*model_states.pt")["module"]["norm.running_mean"])

    assert [mean(out, rank) for rank in range(3)] == [mean(source, rank) for rank in (0, 1, 0)]
    assert mean(source, 0) != mean(source, 1)


@pytest.mark.parametrize(
    ("world_size", "advice"),
    [(1, "micro-batch 2, gradient accumulation 2"), (4, "micro-batch 1, gradient accumulation 1"), (3, "No micro")],
)
def test_it_says_what_keeps_the_global_batch(case, out, tmp_path, capsys, world_size, advice):
    source = case("z2-bf16-w2").checkpoint
    status, printed, _ = run_cli(capsys, "reshard", source, out, "--world-size", world_size)
    assert status == 0 and advice in printed and "global batch of 4" in printed
    assert zero2hf.reshard(out, tmp_path / "back", world_size=2).global_batch == 4


def test_the_whole_step_comes_out(case, out):
    source = case("trainer-z2").checkpoint
    for name in ("loader/position.bin", "loader/.done", "hf/notes.txt", ".cache/key"):
        (source / name).parent.mkdir(exist_ok=True)
        (source / name).write_text(name)
    zero2hf.reshard(source, out, world_size=1)
    before, after = (
        {name: data for name, data in contents(folder).items() if "_states.pt" not in name} for folder in (source, out)
    )
    assert after.pop("rng_state.pth") == before.pop("rng_state_0.pth") and before.pop("rng_state_1.pth")
    assert after == before


def test_an_output_replaces_only_what_it_is_told_to(case, out):
    source = case("trainer-z2").checkpoint
    with pytest.raises(UsageError, match="never changed"):
        zero2hf.reshard(source, source / "inside", world_size=4)
    assert zero2hf.reshard(source, out, world_size=4, dry_run=True).status == "dry run" and not out.exists()
    zero2hf.reshard(source, out, world_size=4)
    assert zero2hf.reshard(source, out, world_size=4).status == "already resharded"
    with pytest.raises(OutputError, match="would be lost"):
        zero2hf.reshard(source, out, world_size=2, stage=3)
    written = zero2hf.reshard(source, out, world_size=2, stage=3, force=True).files
    assert {out / name for name in contents(out)} == written.keys()


@pytest.mark.parametrize(
    ("pattern", "change", "complaint"),
    [
        ("*rank_1_*optim*", lambda c: inner_of(c)["state"][0]["exp_avg_sq"][5].add_(1), "exp_avg_sq of model."),
        (OPTIMIZERS, lambda c: inner_of(c)["state"][0]["step"].add_(1), "'step' of parameter group 0"),
        (OPTIMIZERS, lambda c: inner_of(c)["param_groups"][1].update(lr=1.0), "settings of parameter group 1"),
        ("*rank_2_*optim*", lambda c: inner_of(c)["param_groups"][1].update(lr=1.0), "of another kind"),
        ("*model_states.pt", lambda c: c.update(skipped_steps=1), "'skipped_steps'"),
        ("scheduler.pt", lambda c: c.update(last_epoch=0), "scheduler.pt"),
        ("rng_state_0.pth", None, "lacks rng_state_0.pth"),
    ],
)
def test_verify_compares_all_that_resuming_takes(case, out, capsys, pattern, change, complaint):
    source = case("trainer-z2").checkpoint
    zero2hf.reshard(source, out, world_size=3)
    for path in out.rglob(pattern):
        edit_torch_file(path, change) if change else path.unlink()
    status, printed, _ = run_cli(capsys, "verify", source, out)
    assert status == 1 and complaint in printed


@pytest.mark.parametrize("block", [7, 500])
def test_blocks_of_any_length_give_the_same_files(case, out, tmp_path, monkeypatch, block):
    source = case("z3-scalars").checkpoint
    for stage in (2, 3):
        zero2hf.reshard(source, tmp_path / "expected" / str(stage), world_size=3, stage=stage)
    monkeypatch.setattr("zero2hf.tensors.lazy.BLOCK_ELEMENTS", block)
    monkeypatch.setattr("zero2hf.formats.deepspeed.write.flats._LONGEST_MERGED", block // 5)
    for stage in (2, 3):
        zero2hf.reshard(source, out / str(stage), world_size=3, stage=stage)
    assert contents(out) == contents(tmp_path / "expected")


def test_more_ranks_than_open_files(case, out, tmp_path):
    source, many = case("z3-frozen").checkpoint, tmp_path / "many"
    zero2hf.reshard(source, many, world_size=80)

    def limited():
        resource.setrlimit(resource.RLIMIT_NOFILE, (64, 64))
        zero2hf.reshard(many, out, world_size=70, num_proc=4)

    assert in_fork(limited) == 0
    assert zero2hf.verify(source, out).ok


def test_nodes_with_their_own_disks_give_the_bytes_of_one_process(case, out, tmp_path):
    source = case("trainer-z3").checkpoint
    (source / "rng_state_1.pth").write_bytes(b"the second node's")
    zero2hf.reshard(source, tmp_path / "alone", world_size=4)
    first, second = (node / "checkpoint" for node in scatter(source, tmp_path, 2))
    shutil.move(first / "rng_state_1.pth", second)
    shutil.copy2(first / "trainer_state.json", second)
    nodes = [second.parent, first.parent]
    results = on_each(nodes, lambda rank: zero2hf.reshard(ON_THIS_NODE, out, world_size=4, distributed=True))
    assert [getattr(result, "status", result) for result in results] == ["resharded"] * 2
    zero2hf.reshard(first, tmp_path / "also", world_size=4, also=second)
    assert contents(out) == contents(tmp_path / "also") == contents(tmp_path / "alone")


def test_from_a_bucket_to_a_bucket(case, bucket, tmp_path):
    source = case("trainer-z3").checkpoint
    zero2hf.reshard(source, tmp_path / "local", world_size=4, stage=2)
    uploaded, output = bucket.upload(source, "run/checkpoint-3"), bucket.url("new/checkpoint-3")
    zero2hf.reshard(uploaded, output, world_size=4, stage=2)
    assert bucket.files("new/checkpoint-3") == contents(tmp_path / "local")
    assert zero2hf.verify(uploaded, output).ok
