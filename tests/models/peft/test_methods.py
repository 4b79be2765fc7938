"""Every method in PEFT's registry, against the file that PEFT itself saves."""

import random
import shutil
from pathlib import Path

import pytest
import torch

import zero2hf
from scripts.architecture_sweep.checkpoint import write_step
from tests.live.draws.architectures import ARCHITECTURES
from tests.live.draws.drawing import METHODS, Draw, method_settings, write_inputs
from tests.support import assert_same, tensors_in

pytestmark = pytest.mark.filterwarnings("ignore::UserWarning")


class Defaults(random.Random):
    def random(self):
        return 0.99  # so that no switch is flipped


def saved_step(method, wrapping="named", **changes):
    """A step in the working folder with a randomly changed adapter. PEFT's own save of it is in `real`."""
    settings = method_settings(Defaults(0), method, ARCHITECTURES["llama"]) | {"task_type": "CAUSAL_LM"} | changes
    draw = Draw(0, "llama", 2, "fp32", "engine", method, settings, wrapping)
    write_inputs(draw)
    model = draw.build().eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    model.save_pretrained("real")
    write_step(model, Path("step").absolute(), stage=2)


@pytest.fixture(autouse=True)
def working_folder(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@pytest.mark.parametrize("method", METHODS)
def test_the_file_is_pefts_own(tmp_path, method):
    saved_step(method)
    real = tmp_path / "real/mine"
    shutil.copytree(real, "step/mine", ignore=shutil.ignore_patterns("*.safetensors"))
    expected = tensors_in(real)
    expected = {key: value for key, value in expected.items() if "shira_indices" not in key}  # loading draws them again
    assert_same(tensors_in(zero2hf.convert("step", "out").adapter_dir), expected)


@pytest.mark.parametrize(
    ("method", "changes"),
    [
        ("VBLORA", {"save_only_topk_weights": True}),
        ("SHIRA", {}),
        ("VERA", {"save_projection": False}),
        ("PREFIX_TUNING", {"prefix_projection": True}),
    ],
)
def test_the_trainers_step_needs_no_base(tmp_path, method, changes):
    saved_step(method, "model", **changes)
    shutil.copytree("real", "step", dirs_exist_ok=True)
    shutil.rmtree("base")
    (tmp_path / "step/config.json").unlink()
    result = zero2hf.convert("step", "out", adapter_only=True)
    assert_same(tensors_in(result.adapter_dir), tensors_in(tmp_path / "real"))
