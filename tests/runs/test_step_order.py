"""Which step is the newest, and which ones training may still need."""

import os
import shutil

import pytest

import zero2hf
from tests.support import assert_same, run_cli, tensors_in
from zero2hf.notes import Notes
from zero2hf.runs.locate import locate
from zero2hf.sweeps.handle import StepHandler
from zero2hf.sweeps.step import Step


@pytest.mark.parametrize("pointer", [False, True])
@pytest.mark.parametrize(
    ("older", "newer"),
    [
        ("iter900-epoch1", "iter1200-epoch1"),
        ("epoch0_step1000", "epoch1_step200"),
        ("llama3-900", "llama3-1200"),
        ("step2", "final"),
    ],
)
def test_the_newest_step_whatever_its_name(case, out, older, newer, pointer):
    case = case("z3-two-tags")
    run = case.checkpoint
    (run / "global_step2").rename(run / older)
    (run / "global_step3").rename(run / newer)
    (run / "latest").write_text(newer) if pointer else (run / "latest").unlink()
    assert zero2hf.convert(run, raw=True, dry_run=True).step == 3
    assert zero2hf.sweep(run, out, last=1, raw=True, dtype="fp32").ok
    assert_same(tensors_in(out), case.truth)
    assert [step.status for step in zero2hf.sweep(run, raw=True).steps] == ["converted"] * 2


@pytest.fixture
def steps(case, tmp_path):
    source = case("trainer-z3").checkpoint
    return [shutil.copytree(source, tmp_path / "run" / f"checkpoint-{number}") for number in (1, 2, 3)]


@pytest.mark.parametrize(
    "spoil",
    [
        lambda step: os.truncate(next(step.rglob("*optim*")), 100),
        lambda step: next(step.rglob("*optim*")).unlink(),
        lambda step: zero2hf.strip(step, in_place=True, force=True),
    ],
)
def test_a_newer_step_that_cannot_be_resumed_protects_an_older_one(steps, spoil):
    assert zero2hf.strip(steps[0], in_place=True, dry_run=True).status == "dry run"
    spoil(steps[2])
    with pytest.raises(zero2hf.OutputError, match="may resume"):
        zero2hf.strip(steps[0], in_place=True)


def test_a_link_does_not_get_the_newest_step_of_another_run_stripped(steps, tmp_path):
    view = tmp_path / "view"
    for number in (4, 5):
        shutil.copytree(steps[0], view / f"checkpoint-{number}")
    (view / "checkpoint-3").symlink_to(steps[2])
    with pytest.raises(zero2hf.OutputError, match=f"is a link to {steps[2]}"):
        zero2hf.strip(view / "checkpoint-3", in_place=True)


def test_stripping_into_a_live_folder_leaves_its_latest(case, out):
    case = case("z2-two-tags")
    zero2hf.strip(case.checkpoint, out)
    zero2hf.strip(case.checkpoint, out, tag="global_step2")
    assert (out / "latest").read_text() == "global_step3" and (out / "global_step2").is_dir()


def test_a_shared_output_is_held_while_the_users_command_runs(steps, out, monkeypatch):
    outcomes = []

    def meanwhile(handler, step, *_):
        monkeypatch.undo()
        outcomes.append(handler.handle(Step(step.run, locate(steps[1], None, Notes()))))

    monkeypatch.setattr(StepHandler, "_run_command", meanwhile)
    assert zero2hf.sweep(steps[0].parent, out, last=1, then="true", raw=True, force=True).ok
    assert isinstance(outcomes[0], zero2hf.BusyError)


def test_an_option_of_sbatch_is_not_taken_for_the_run(capsys):
    status, _, said = run_cli(capsys, "slurm", "submit", "--partition", "cpu", "run", "--print")
    assert status == 2 and "after RUN_DIR" in said
