"""Each trainer's checkpoint converts with no hint but, where the trainer saves none, the config."""

import pytest
import torch

import zero2hf
from tests.live.checks import (
    assert_is_live_adapter,
    assert_is_live_model,
    assert_same_logits,
    assert_same_tokenizer,
    load_model,
)

LAST_STEP = "run/checkpoint-4"


@pytest.mark.parametrize("source", [LAST_STEP, "run"])
@pytest.mark.parametrize("scenario", ["trainer", "dpo"])
def test_full_training(trained, tmp_path, scenario, source):
    folder = trained(scenario)
    result = zero2hf.convert(folder / source, tmp_path / "out", dtype="fp32")
    assert result.adapter_dir is None
    assert_is_live_model(result.model_dir, folder / "live.pt")
    assert_same_tokenizer(result.model_dir, folder / "base")


@pytest.mark.parametrize("scenario", ["trainer", "dpo"])
def test_default_dtype_is_that_of_training(trained, tmp_path, scenario):
    folder = trained(scenario)
    model = load_model(zero2hf.convert(folder / LAST_STEP, tmp_path / "out").model_dir)
    assert model.dtype == torch.bfloat16
    assert_same_logits(model.bfloat16(), torch.load(folder / "live.pt"))


@pytest.mark.parametrize("scenario", ["sft_lora", "dpo_lora"])
def test_trl_with_lora_gives_the_adapter_alone(trained, tmp_path, scenario):
    folder = trained(scenario)
    result = zero2hf.convert(folder / LAST_STEP, tmp_path / "out")
    assert result.model_dir is None
    assert_is_live_adapter(result.adapter_dir, folder / "base", folder / "live.pt")


def test_accelerate(trained, tmp_path):
    folder = trained("one_model")
    result = zero2hf.convert(folder / "state", tmp_path / "out", dtype="fp32", config=folder / "base")
    assert_is_live_model(result.model_dir, folder / "pytorch_model.pt")
    assert_same_tokenizer(result.model_dir, folder / "base")


@pytest.mark.parametrize("tag", ["pytorch_model", "pytorch_model_1"])
def test_accelerate_with_two_models(trained, tmp_path, tag):
    folder = trained("two_models")
    options = {"dtype": "fp32", "config": folder / "base", "tag": tag}
    result = zero2hf.convert(folder / "state", tmp_path / "out", **options)
    assert_is_live_model(result.model_dir, folder / f"{tag}.pt")


def test_lightning(trained, tmp_path):
    folder = trained("lightning")
    result = zero2hf.convert(folder / "last.ckpt", tmp_path / "out", dtype="fp32", config=folder / "base")
    assert_is_live_model(result.model_dir, folder / "live.pt")
