"""distilgpt2, trained in bf16 at stage 3."""

import shutil

import pytest
import torch

import zero2hf
from tests.live.checks import assert_is_live_model, assert_same_logits, assert_same_tokenizer, load_model


@pytest.fixture
def output(tmp_path):
    yield tmp_path / "out"
    shutil.rmtree(tmp_path)  # hundreds of megabytes


def test_default_conversion_gives_exactly_the_live_logits(trained, output):
    folder = trained("distilgpt2")
    result = zero2hf.convert(folder / "checkpoint", output)
    model = load_model(result.model_dir)
    assert model.dtype == torch.bfloat16
    assert result.adapter_dir is None
    assert_same_logits(model, torch.load(folder / "live.pt"))
    assert_same_tokenizer(result.model_dir, folder / "base")


def test_fp32_conversion_gives_the_masters(trained, output):
    folder = trained("distilgpt2")
    result = zero2hf.convert(folder / "checkpoint", output, dtype="fp32")
    assert_is_live_model(result.model_dir, folder / "live.pt")


def test_training_changed_the_logits(trained):
    folder = trained("distilgpt2")
    with pytest.raises(AssertionError):
        assert_same_logits(load_model(folder / "base", torch.bfloat16), torch.load(folder / "live.pt"))
