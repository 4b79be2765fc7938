"""The hooks in real training. `training.py` has the scenarios."""

import json
import os
import subprocess
import sys

import pytest
import torch

import zero2hf
from tests.live.checks import assert_is_live_model, assert_same_logits, assert_same_tokenizer, load_model
from tests.support import run_cli
from tests.training_runs import REPOSITORY


@pytest.fixture(scope="module")
def trained(tmp_path_factory):
    root = tmp_path_factory.mktemp("hooks")
    scenarios = ("trainer", "final", "best", "no_steps", "loop", "accelerate", "lightning")
    subprocess.run([sys.executable, "-m", "tests.hooks.training", root, *scenarios], cwd=REPOSITORY, check=True)

    def folder_of(scenario):
        if (problem := root / scenario / "problem.txt").exists():
            pytest.fail(problem.read_text(), pytrace=False)
        return root / scenario

    threads = torch.get_num_threads()
    torch.set_num_threads(1)  # as in the ranks, for the same logits
    yield folder_of
    torch.set_num_threads(threads)


def reported(folder):
    assert json.loads((folder / "result-1.json").read_text()) == []
    return [(step, error or status) for step, status, error in json.loads((folder / "result-0.json").read_text())]


def test_trainer_runs_ahead_and_deletes_steps(trained):
    folder = trained("trainer")
    assert reported(folder) == [(4, "converted"), (3, "converted"), (2, "converted"), (1, "converted")]
    assert [path.name for path in folder.glob("run/checkpoint-*")] == ["checkpoint-4"]
    assert sorted(os.listdir(folder / "models")) == ["1", "2", "3", "4"]
    assert (folder / "niceness").read_text().split() == ["19"] * 4
    assert_is_live_model(folder / "models/4", folder / "live.pt")
    assert_same_tokenizer(folder / "models/4", folder / "base")
    assert_same_tokenizer(folder / "models/2", folder / "base")
    load_model(folder / "models/2")
    assert not list(folder.glob("run/.zero2hf/held"))


def test_trainer_ends_with_its_final_model_and_the_first_command_runs(trained, capsys, monkeypatch):
    folder = trained("final")
    assert sorted(os.listdir(folder / "run/hf")) == ["checkpoint-2", "checkpoint-3", "global_step3"]
    assert_is_live_model(folder / "run/hf/global_step3", folder / "live.pt")
    assert_same_tokenizer(folder / "run/hf/global_step3", folder / "base")

    monkeypatch.chdir(folder)
    status, _, said = run_cli(capsys, "run", "model")
    assert status == 0 and "Using global_step3" in said
    assert_same_logits(load_model("model").bfloat16(), torch.load("live.pt"))
    assert run_cli(capsys, "verify", "run", "model")[0] == 0
    assert {step.status for step in zero2hf.sweep("run", dtype="fp32").steps} == {"already converted"}


def test_the_best_model_that_trainer_loads_at_its_end_is_the_final_one(trained, out):
    folder = trained("best")
    assert reported(folder) == [(2, "converted"), (4, "converted")]
    assert_is_live_model(folder / "model", folder / "live.pt")
    assert zero2hf.convert(folder / "run", out).checkpoint == folder / "run/best/global_step2"


def test_trainer_that_saves_no_steps(trained, out):
    folder = trained("no_steps")
    assert reported(folder) == [(1, "converted")]
    assert_is_live_model(folder / "models/1", folder / "live.pt")
    assert zero2hf.sweep(folder / "run", out, last=1, dtype="fp32").ok
    assert_is_live_model(out, folder / "live.pt")


def test_a_deepspeed_loop_outlives_a_bad_save_and_waits_as_it_exits(trained):
    folder = trained("loop")
    assert sorted(os.listdir(folder / "run/hf")) == ["global_step1", "global_step3"]
    for step in (1, 3):
        assert_is_live_model(folder / f"run/hf/global_step{step}", folder / f"live-{step}.pt")


def test_accelerate_with_only_the_last(trained):
    folder = trained("accelerate")
    assert reported(folder) == [(3, "converted")]
    assert_is_live_model(folder / "final", folder / "live.pt")


def test_lightning(trained):
    folder = trained("lightning")
    assert reported(folder) == [(4, "converted"), (2, "converted")]
    assert_is_live_model(folder / "run/step=4.ckpt/hf", folder / "live.pt")
    load_model(folder / "run/hf/step=2.ckpt")
