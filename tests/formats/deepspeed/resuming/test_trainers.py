"""Whole steps of the Trainer, accelerate and Lightning, resumed by each."""

import json

import pytest

import zero2hf
from tests.support import run_cli, snapshot

STEP = "checkpoint-3"


def recorded(folder, name, rank=0):
    return json.loads((folder / f"{name}-{rank}.json").read_text())


@pytest.fixture(scope="module")
def folder(launch, tmp_path_factory):
    """Holds the Trainer's uninterrupted run: on 3 processes at stage 3, with a global batch of 6."""
    folder = tmp_path_factory.mktemp("trainer")
    launch("trainers.trainer", 3, folder, "whole", 3, 2, 1)
    return folder


def test_the_trainer_goes_from_3_processes_to_2_and_continues_its_loss_curve(launch, folder, capsys):
    source, output = folder / "whole" / STEP, folder / "on-two" / STEP
    before = snapshot(source)
    status, printed, _ = run_cli(capsys, "reshard", source, output, "--world-size", 2)
    assert status == 0 and "global batch of 6 with:\n  micro-batch 1, gradient accumulation 3" in printed
    assert snapshot(source) == before
    assert {path.name for path in source.iterdir()} ^ {path.name for path in output.iterdir()} == {"rng_state_2.pth"}
    assert zero2hf.verify(source, output).ok

    launch("trainers.trainer", 2, folder, "on-two", 3, 1, 3, True)
    whole, resumed = recorded(folder, "whole"), recorded(folder, "on-two")
    assert resumed["losses"] == pytest.approx(whole["losses"], abs=2e-4)
    assert resumed["rates"] == whole["rates"][3:]


@pytest.mark.parametrize(("world", "stage"), [(3, 3), (1, 2)], ids=["as saved", "resharded"])
def test_the_recipe_resumes_a_stripped_step_with_a_fresh_optimizer(launch, folder, tmp_path, world, stage):
    zero2hf.strip(folder / "whole" / STEP, source := tmp_path / "stripped")
    if world != 3:
        result = zero2hf.reshard(source, source := tmp_path / "resharded", world_size=world, stage=stage)
        assert "load_optimizer_states=False" in result.warnings[0]

    launch("trainers.trainer", world, tmp_path, "fresh", stage, 2, 3 // world, str(source), False, True)
    whole, resumed = recorded(folder, "whole"), recorded(tmp_path, "fresh")
    assert resumed["losses"][:4] == pytest.approx(whole["losses"][:4], abs=2e-4)  # the same weights and batch
    assert resumed["losses"][4] != pytest.approx(whole["losses"][4], abs=2e-4)  # and then another update
    assert resumed["rates"] == whole["rates"][3:]


def test_the_trainer_resumes_lora_at_another_stage(launch, tmp_path):
    launch("trainers.trainer", 1, tmp_path, "whole", 2, 2, 2, None, True)
    zero2hf.reshard(tmp_path / "whole" / STEP, tmp_path / "resumed" / STEP, world_size=2, stage=3)
    launch("trainers.trainer", 2, tmp_path, "resumed", 3, 2, 1, True, True)
    assert recorded(tmp_path, "resumed")["losses"] == pytest.approx(recorded(tmp_path, "whole")["losses"], abs=2e-4)


def test_accelerate_loads_both_models_and_a_random_state_on_every_rank(launch, tmp_path):
    launch("trainers.two_models", 2, tmp_path, "saved")
    zero2hf.reshard(tmp_path / "saved", tmp_path / "resharded", world_size=3)
    launch("trainers.two_models", 3, tmp_path, "resumed", "resharded")
    assert recorded(tmp_path, "saved", 0)["random"] != recorded(tmp_path, "saved", 1)["random"]
    for rank in range(3):
        assert recorded(tmp_path, "resumed", rank) == recorded(tmp_path, "saved", rank % 2)


def test_lightning_ends_with_the_same_weights(launch, tmp_path):
    launch("trainers.lightning", 2, tmp_path, "whole", 2)
    zero2hf.reshard(tmp_path / "whole" / "step=2.ckpt", tmp_path / "resharded.ckpt", world_size=1, stage=3)
    launch("trainers.lightning", 1, tmp_path, "resumed", 3, "resharded.ckpt")
    for name, values in recorded(tmp_path, "whole")["masters"].items():
        assert recorded(tmp_path, "resumed")["masters"][name] == pytest.approx(values, abs=1e-5)
