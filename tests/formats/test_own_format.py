"""A format that the package has never heard of gets every command from one class and one row in the registry."""

import json
import shutil

import pytest
import torch
import transformers
from safetensors.torch import save_file

import zero2hf
from tests.support import assert_same, cast, load_strictly, run_cli, tensors_in
from zero2hf import formats
from zero2hf.containers.safetensors_file import read_safetensors
from zero2hf.core.checkpoint import Checkpoint, Role, Weight
from zero2hf.filesystems.files import is_file, read_json, source_file
from zero2hf.formats.base import Source
from zero2hf.tensors import BFLOAT16, join


class HalvesSource(Source):
    """Two files, each with half the rows of every tensor, and a JSON file with the step."""

    @classmethod
    def detect(cls, folder):
        return is_file(folder / "halves.json")

    def read(self):
        paths = [self.location.tag / f"half-{rank}.safetensors" for rank in range(2)]
        upper, lower = map(read_safetensors, paths)
        weights = {name: Weight(join([upper[name], lower[name]]), Role.TRAINED, BFLOAT16) for name in upper}
        step = read_json(self.location.tag / "halves.json")["step"]
        return Checkpoint(self.location, weights, BFLOAT16, step, files=list(map(source_file, paths)))


@pytest.fixture
def saved(tmp_path, monkeypatch):
    """The state dicts of the steps in `tmp_path / "run"`."""
    monkeypatch.setitem(formats.SOURCES, "halves", f"{__name__}:HalvesSource")
    sizes = {"vocab_size": 64, "hidden_size": 32, "intermediate_size": 64, "num_attention_heads": 4}
    config = transformers.LlamaConfig(num_hidden_layers=2, architectures=["LlamaForCausalLM"], **sizes)
    config.save_pretrained(tmp_path / "run")
    states = {}
    for step in (9, 10):
        folder = tmp_path / "run" / f"step{step}"
        folder.mkdir()
        states[step] = transformers.LlamaForCausalLM(config).state_dict()
        for rank in range(2):
            halves = {name: tensor.chunk(2)[rank].clone() for name, tensor in states[step].items()}
            save_file(halves, folder / f"half-{rank}.safetensors")
        (folder / "halves.json").write_text(json.dumps({"step": step}))
    return {step: cast(state, torch.bfloat16) for step, state in states.items()}


def test_convert_and_verify(saved, tmp_path, out):
    assert zero2hf.convert(tmp_path / "run", out).step == 10
    assert_same(load_strictly(out).state_dict(), saved[10])
    assert zero2hf.verify(tmp_path / "run").ok and zero2hf.verify(tmp_path / "run/step10", out).ok
    assert len(zero2hf.verify(tmp_path / "run/step9", out).differences) > 10


def test_inspect(saved, tmp_path, capsys):
    report = zero2hf.inspect(tmp_path / "run/step9")
    assert (report.ok, report.step, report.format, report.model_class) == (True, 9, "halves", "LlamaForCausalLM")
    assert report.trained_parameters == sum(tensor.numel() for tensor in saved[9].values())
    (tmp_path / "run/step9/half-1.safetensors").unlink()
    lines = [line for line in run_cli(capsys, "inspect", tmp_path / "run")[1].splitlines() if line.startswith("  step")]
    assert ["BROKEN" in line for line in lines] == [True, False]


def test_sweep(saved, tmp_path):
    result = zero2hf.sweep(tmp_path / "run")
    assert result.ok and [step.step for step in result.steps] == [10, 9]
    for step in result.steps:
        assert_same(tensors_in(step.output_dir), saved[step.step])


def test_reshard_for_vllm(saved, tmp_path, out):
    zero2hf.reshard(tmp_path / "run", out, format="vllm", tp=2)
    model = shutil.copytree(tmp_path / "run", tmp_path / "model", ignore=shutil.ignore_patterns("step*"))
    save_file(saved[10], model / "model.safetensors", metadata={"format": "pt"})
    expected = zero2hf.reshard(model, tmp_path / "expected", format="vllm", tp=2).files
    ranks = [path for path in expected if path.suffix == ".safetensors"]
    assert len(ranks) == 2 and all(path.read_bytes() == (out / path.name).read_bytes() for path in ranks)
