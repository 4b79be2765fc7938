"""`strip`: the moments go, and everything else stays usable by this tool and by DeepSpeed."""

import argparse
import collections
import json
import os
import shutil
import stat
import subprocess
import sys
import zipfile
from pathlib import Path
from types import SimpleNamespace

import numpy
import pytest
import torch

import zero2hf
from tests.support import assert_same, edit_torch_file, flip_bit, master_span, member_span, snapshot
from zero2hf import CheckpointError, OutputError, UsageError

LAYOUTS = (
    *("z1-bf16-w3-groups", "z2-bf16-w2", "z3-bf16-w2", "z3-frozen", "z3-subgroups", "z2-fp16", "z1-bf16-optimizer"),
    *("z2-elastic", "z2-non-zip", "z3-non-zip", "moe-z2-w4", "autoep-z3-w4", "autotp-z2-w4", "pipeline-z1", "z3-nvme"),
    *("ds0.6.5-z2", "ds0.8.3-z3", "m4-z3-lora", "trainer-z2", "lightning-z3"),
)
RESUMED = ("z1-bf16-w2", "z2-bf16-w2", "z3-bf16-w2", "z1-bf16-optimizer", "z2-elastic")


def weights(folder):
    return dict(zero2hf.open_checkpoint(folder))


def contents(folder):
    return {path.relative_to(folder): data for path, data in snapshot(folder).items()}


def load(path):
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    return torch.load(path, weights_only=False)


@pytest.mark.parametrize("name", LAYOUTS)
def test_the_moments_go_and_all_else_stays(case, out, name):
    case = case(name)
    expected, before = weights(case.checkpoint), contents(case.checkpoint)
    result = zero2hf.strip(case.checkpoint, out)
    after = contents(out)
    assert contents(case.checkpoint) == before
    assert after.keys() == {path for path in before if not path.name.startswith("exp_avg")}
    assert all("optim_states" in path.name for path in after if after[path] != before[path])
    assert any(b"exp_avg" in data for data in before.values() if data)
    assert not any(b"exp_avg" in data for path, data in after.items() if "optim_states" in path.name)
    saved = sum(len(data) for data in before.values() if data) - sum(len(data) for data in after.values() if data)
    assert result.bytes_before - result.bytes_after == saved
    assert_same(weights(out), expected)
    assert zero2hf.strip(case.checkpoint, out).status == "already stripped"

    assert zero2hf.strip(case.checkpoint, in_place=True, force=True).status == "stripped"
    assert contents(case.checkpoint) == after
    assert zero2hf.strip(case.checkpoint, in_place=True).status == "already stripped"


@pytest.mark.parametrize("name", ["z1-bf16-w2", "z2-bf16-w1", "z3-bf16-w1"])
def test_an_optimizer_file_shrinks_to_about_a_third(case, out, name):
    case = case(name)
    zero2hf.strip(case.checkpoint, out)
    original, stripped = case.optimizer(0), out / case.optimizer(0).relative_to(case.checkpoint)
    assert 0.3 < stripped.stat().st_size / original.stat().st_size < 0.42
    with zipfile.ZipFile(stripped) as archive:
        assert archive.testzip() is None
        assert {name.partition("/")[0] for name in archive.namelist()} == {original.stem}


@pytest.mark.parametrize("name", ["z1-bf16-w3-groups", "z2-bf16-w2", "z2-elastic", "z3-frozen", "z3-subgroups"])
def test_deepspeeds_converter_gives_the_true_weights(case, out, monkeypatch, name):
    monkeypatch.setenv("DS_ACCELERATOR", "cpu")
    stock = pytest.importorskip("deepspeed.utils.zero_to_fp32")
    case = case(name)
    zero2hf.strip(case.checkpoint, out)
    assert_same(stock.get_fp32_state_dict_from_zero_checkpoint(str(out)), case.truth)


def test_deepspeed_resumes_with_the_exact_masters(case):
    pytest.importorskip("deepspeed")
    cases = [case(name) for name in RESUMED]
    for each in cases:
        zero2hf.strip(each.checkpoint, in_place=True, force=True)
    command = [sys.executable, "-m", "tests.formats.deepspeed.resume_stripped", *(each.root for each in cases)]
    run = subprocess.run(command, cwd=Path(__file__).parents[3], capture_output=True, text=True)
    assert run.returncode == 0, run.stderr
    for each in cases:
        assert_same(torch.load(each.root / "resumed.pt", weights_only=True), each.truth)


@pytest.mark.parametrize("container", [{}, {"_use_new_zipfile_serialization": False}], ids=["zip", "legacy"])
@pytest.mark.parametrize("protocol", [2, 5])
def test_unknown_objects_survive(case, container, protocol):
    case = case("z2-bf16-w2")
    state = load(case.optimizer(0))
    moment = state["optimizer_state_dict"]["base_optimizer_state"]["state"][0]["exp_avg"]
    extra = argparse.Namespace(array=numpy.arange(3), ema=torch.nn.Linear(2, 2), view=moment[3:9:2], seen={b"\xff"})
    extra.itself, extra.wide = extra, torch.ones(2, dtype=torch.complex128)
    torch.save(state | {"extra": extra}, case.optimizer(0), pickle_protocol=protocol, **container)
    zero2hf.strip(case.checkpoint, in_place=True, force=True)
    stripped = load(case.optimizer(0))
    found = stripped.pop("extra")
    assert (found.itself is found, found.array.tolist(), found.seen) == (True, [0, 1, 2], {b"\xff"})
    assert torch.equal(found.ema.weight, extra.ema.weight) and torch.equal(found.wide, extra.wide)
    assert torch.equal(found.view, extra.view)
    assert list(stripped) == list(state) and stripped["ds_config"] == state["ds_config"]
    assert list(stripped["optimizer_state_dict"]) == list(state["optimizer_state_dict"])


@pytest.mark.parametrize("kind", [collections.OrderedDict, lambda entries: collections.defaultdict(dict, entries)])
def test_the_emptied_container_keeps_its_type_and_counts_as_stripped(case, kind):
    case = case("z2-bf16-w1")

    def retype(state):
        optimizer = state["optimizer_state_dict"]
        optimizer["base_optimizer_state"] = kind(optimizer["base_optimizer_state"])

    edit_torch_file(case.optimizer(0), retype)
    zero2hf.strip(case.checkpoint, in_place=True, force=True)
    emptied = load(case.optimizer(0))["optimizer_state_dict"]["base_optimizer_state"]
    assert (type(emptied), emptied) == (type(kind({})), {})
    assert zero2hf.strip(case.checkpoint, in_place=True).status == "already stripped"


def test_in_place_keeps_modes_groups_and_links(case, tmp_path):
    case = case("z3-bf16-w2")
    first, second, elsewhere = case.optimizer(0), case.optimizer(1), tmp_path / "elsewhere.pt"
    second.rename(elsewhere)
    second.symlink_to(elsewhere)
    group = 4321 if os.geteuid() == 0 else max(os.getgroups(), default=os.getegid())
    os.chown(first, -1, group)
    first.chmod(0o440)
    elsewhere.chmod(0o664)
    size = elsewhere.stat().st_size
    zero2hf.strip(case.checkpoint, in_place=True, force=True)
    assert (stat.S_IMODE(first.stat().st_mode), first.stat().st_gid) == (0o440, group)
    assert second.is_symlink() and elsewhere.stat().st_size < size and stat.S_IMODE(elsewhere.stat().st_mode) == 0o664


def test_in_place_needs_room_for_one_file_only(case, out, monkeypatch):
    case = case("z2-bf16-w3-groups")
    zero2hf.strip(case.checkpoint, out)
    one_file = max(path.stat().st_size for path in out.rglob("*optim_states.pt"))
    before, peaks, sync = snapshot(case.checkpoint), [], os.fsync

    def used():
        return sum(path.stat().st_size for path in case.checkpoint.rglob("*") if path.is_file())

    capacity = used() + one_file // 2
    monkeypatch.setattr(shutil, "disk_usage", lambda _: SimpleNamespace(total=capacity, free=capacity - used()))
    monkeypatch.setattr(os, "fsync", lambda descriptor: (peaks.append(used()), sync(descriptor)))
    with pytest.raises(OutputError, match="is free"):
        zero2hf.strip(case.checkpoint, in_place=True, force=True)
    assert snapshot(case.checkpoint) == before
    capacity = used() + one_file
    zero2hf.strip(case.checkpoint, in_place=True, force=True)
    assert max(peaks) <= capacity and contents(case.checkpoint) == contents(out)


@pytest.fixture
def run(case, tmp_path):
    """Four steps of a Trainer's run, of which the second is the best."""
    source, run = case("trainer-z2").checkpoint, tmp_path / "run"
    for step in (8, 9, 10, 11):
        state = shutil.copytree(source, run / f"checkpoint-{step}") / "trainer_state.json"
        state.write_text(json.dumps({"best_model_checkpoint": f"/moved/since/checkpoint-{min(step, 9)}"}))
    return run


@pytest.mark.parametrize(("step", "reason"), [(9, "best_model_checkpoint"), (10, "newest 2"), (11, "newest 2")])
def test_in_place_spares_what_training_may_load(run, step, reason):
    before = snapshot(run)
    with pytest.raises(OutputError, match=reason):
        zero2hf.strip(run / f"checkpoint-{step}", in_place=True)
    assert snapshot(run) == before
    assert zero2hf.strip(run / f"checkpoint-{step}", in_place=True, force=True).status == "stripped"


def test_in_place_strips_an_older_step_and_no_other(run):
    before = snapshot(run)
    assert zero2hf.strip(run / "checkpoint-8", in_place=True, dry_run=True).status == "dry run"
    assert snapshot(run) == before
    zero2hf.strip(run / "checkpoint-8", in_place=True)
    assert {path.parent.parent.name for path, data in snapshot(run).items() if data != before[path]} == {"checkpoint-8"}


def test_an_unfinished_step_is_not_one_of_the_newest_two(run):
    for step in (10, 11):
        (run / f"checkpoint-{step}" / "trainer_state.json").unlink()
    with pytest.raises(OutputError, match="newest 2"):
        zero2hf.strip(run / "checkpoint-8", in_place=True)


def from_another_step(path):
    shutil.copy(path.parent.with_name("global_step2") / path.name, path)


def largest_storage(path):
    with zipfile.ZipFile(path) as archive:
        name = max((info.file_size, info.filename) for info in archive.infolist() if "/data/" in info.filename)[1]
    return member_span(path, name.partition("/")[2])[0]


LAST_OPTIMIZER = "global_step3/*rank_1_mp_rank_00_optim_states.pt"
DAMAGE = {
    "bit in a master": (LAST_OPTIMIZER, lambda path: flip_bit(path, master_span(path)[0])),
    "truncated": (LAST_OPTIMIZER, lambda path: os.truncate(path, path.stat().st_size // 2)),
    "missing": (LAST_OPTIMIZER, Path.unlink),
    "another step": (LAST_OPTIMIZER, from_another_step),
    "bit in a model file": ("global_step3/*model_states.pt", lambda path: flip_bit(path, largest_storage(path))),
}


@pytest.mark.parametrize("in_place", [False, True], ids=["copy", "in place"])
@pytest.mark.parametrize(
    ("name", "damage"),
    [*(("z2-two-tags", damage) for damage in DAMAGE), *(("z3-two-tags", damage) for damage in list(DAMAGE)[:4])],
)
def test_a_damaged_source_is_refused_and_no_rank_loses_its_moments(case, out, name, damage, in_place):
    case, (pattern, harm) = case(name), DAMAGE[damage]
    harm(victim := case.file(pattern))
    before = snapshot(case.checkpoint)
    with pytest.raises(CheckpointError, match=victim.name):
        zero2hf.strip(case.checkpoint, None if in_place else out, in_place=in_place, force=True)
    assert snapshot(case.checkpoint) == before and not out.exists()


@pytest.mark.parametrize("name", ["z0-bf16", "z2-universal"])
def test_a_layout_without_zero_optimizer_files_is_refused(case, out, name):
    with pytest.raises(CheckpointError, match="stages 1 to 3"):
        zero2hf.strip(case(name).checkpoint, out)


def test_another_save_is_replaced_only_by_force_and_wholly(case, out, tmp_path):
    ours, theirs = case("z2-bf16-w2"), case("z3-bf16-w3-groups")
    zero2hf.strip(theirs.checkpoint, out)
    with pytest.raises(OutputError, match="--force"):
        zero2hf.strip(ours.checkpoint, out)
    zero2hf.strip(ours.checkpoint, out, force=True)
    zero2hf.strip(ours.checkpoint, tmp_path / "fresh")
    assert contents(out) == contents(tmp_path / "fresh")


@pytest.mark.parametrize("linked", [False, True])
def test_a_copy_never_overwrites_its_source(case, tmp_path, linked):
    case, source = case("z2-bf16-w2"), tmp_path / "links"
    shutil.copytree(case.checkpoint, source, copy_function=os.symlink)
    before = snapshot(case.checkpoint)
    with pytest.raises(UsageError, match="--in-place"):
        zero2hf.strip(source if linked else case.checkpoint, case.checkpoint, force=True)
    assert snapshot(case.checkpoint) == before
