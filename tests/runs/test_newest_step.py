"""No older step passes for the newest, under any trainer."""

import os
import shutil

import pytest

import zero2hf
from tests.formats.megatron.support import ARCHIVE
from tests.support import unpack
from tests.training_runs import RAW, RAW_FLAGS, backdate, obey_permissions, run_in_fork, statuses

# The corpus case, the part of it that is a step, the names of three steps, and what the run's pointer holds.
LAYOUTS = {
    "Trainer": ("trainer-z3", ".", ["checkpoint-1", "checkpoint-2", "checkpoint-3"], None),
    "DeepSpeed": ("z2-bf16-w2", "global_step3", ["global_step1", "global_step2", "global_step3"], "global_step3"),
    "Megatron": ("llama_torch_tp2_pp1", "iter_*", ["iter_0000001", "iter_0000002", "iter_0000003"], "3"),
    "Lightning": ("lightning-z2", ".", ["epoch=0-step=1.ckpt", "epoch=1-step=2.ckpt", "epoch=2-step=9.ckpt"], None),
    "Lightning without steps": ("lightning-z2", ".", ["loss=0.5.ckpt", "best.ckpt", "last.ckpt"], None),
    "m4": ("m4-z3", ".", ["opt_step-1", "opt_step-2", "opt_step-3"], None),
}


@pytest.fixture(scope="module")
def megatron_root(tmp_path_factory):
    return unpack(ARCHIVE, tmp_path_factory.mktemp("megatron"), "llama_torch_tp2_pp1/")


@pytest.fixture(params=LAYOUTS)
def steps(request, corpus_root, megatron_root, tmp_path):
    name, part, names, pointed = LAYOUTS[request.param]
    is_megatron, run = request.param == "Megatron", tmp_path / "run"
    source = (megatron_root if is_megatron else corpus_root) / name / "checkpoint"
    source = source if part == "." else next(source.glob(part))
    for name in names:
        shutil.copytree(source, run / name, copy_function=shutil.copy)
        if request.param == "m4":
            (run / name / "finished-saving").touch()
        if pointed:
            (run / ("latest_checkpointed_iteration.txt" if is_megatron else "latest")).write_text(pointed)
        backdate(run, 10)
    return [run / name for name in names]


def truncate(step):
    for path in step.rglob("*.pt"):
        os.truncate(path, 500)


def dangle(step):
    for path in list(step.rglob("*.pt")):
        path.unlink()
        path.symlink_to(step.parent / "unmounted" / path.name)


def unmount(step):
    shutil.rmtree(step)
    step.symlink_to(step.parent / "unmounted")


def purge(step):
    for path in list(step.rglob("*.pt")):
        path.unlink()


def remove_folders(step):
    for folder in {path.parent for pattern in ("*_states.pt", "model_optim_rng.pt") for path in step.rglob(pattern)}:
        shutil.rmtree(folder)


def forbid(step):
    step.chmod(0)


def forbid_inside(step):
    for path in step.iterdir():
        path.chmod(0)


@pytest.mark.parametrize("mishap", [truncate, dangle, unmount, purge, remove_folders, forbid, forbid_inside])
def test_a_newest_step_that_cannot_be_read_fails(steps, mishap, out):
    mishap(steps[-1])
    run = steps[0].parent
    for words in (("sweep", run, "--last=1", "--output", out), ("convert", run, out)):
        status, report = run_in_fork(*words, *RAW_FLAGS, first=obey_permissions)
        assert status == 1 and steps[-1].name in str(report) and "is a bug" not in str(report), report
        assert not out.exists()


@pytest.mark.parametrize("mishap", [purge, remove_folders])
def test_purged_steps_and_exports_in_the_run_do_no_harm(steps, mishap, out):
    run = steps[0].parent
    mishap(steps[0])
    if steps[1].name == "best.ckpt":  # in the corpus, both have the same count of steps
        mishap(steps[1])
    assert zero2hf.sweep(run, run / "models/{name}", **RAW).ok
    shutil.copytree(run / "models", run / "copies", ignore=shutil.ignore_patterns("zero2hf.json"))
    (run / "eval/checkpoint-9").mkdir(parents=True)

    result = zero2hf.sweep(run, run / "models/{name}", **RAW)
    assert result.ok and {step.status for step in result.steps} == {"already converted"}
    assert result.steps[0].checkpoint.is_relative_to(steps[-1])
    assert zero2hf.convert(run, out, **RAW).checkpoint.is_relative_to(steps[-1])


def test_an_old_step_that_is_unreadable_is_not_passed_over_in_silence(run, out):
    forbid(run.save(1, 2).step(1))
    status, report = run_in_fork("sweep", run.folder, *RAW_FLAGS, first=obey_permissions)
    assert status == 1 and [step["status"] for step in report["steps"]] == ["converted", "failed"]
    assert run_in_fork(run.folder, out, *RAW_FLAGS, first=obey_permissions)[0] == 0
    run.assert_exported(2, out)


def test_a_later_attempt_without_ranks_is_not_passed_over(run, out):
    """ms-swift gives each attempt a folder."""
    root = run.folder
    for attempt in ("v0", "v1"):
        run.folder = root / attempt
        run.save(1)
        backdate(root)
    purge(root / "v1")
    assert statuses(zero2hf.sweep(root, **RAW)) == [(1, "failed"), (1, "converted")]
    with pytest.raises(zero2hf.CheckpointError, match="several"):
        zero2hf.convert(root, out, **RAW)
    backdate(root / "v1", 7200)
    assert statuses(zero2hf.sweep(root, **RAW)) == [(1, "already converted")]


def test_a_step_that_was_saved_twice_is_the_tag_that_latest_names(run, out):
    run.save(1, 2)
    shutil.move(run.step(1) / "global_step1", run.step(2) / "global_step7")
    assert statuses(zero2hf.sweep(run.folder, **RAW)) == [(2, "converted")]
    run.assert_exported(2)
    zero2hf.convert(run.folder, out, **RAW)
    run.assert_exported(2, out)


def test_with_no_finished_step_a_sweep_says_to_try_later(run):
    run.save(1, finished=False)
    status, report = run_in_fork("sweep", run.folder, *RAW_FLAGS)
    assert (status, report["ok"], report["steps"][0]["status"]) == (75, False, "saving")
