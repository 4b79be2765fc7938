import json
import os
import shlex
import shutil
import subprocess
import sys

import pytest
import torch
from safetensors.torch import save_file

import zero2hf
from tests.support import names_where, run_cli


@pytest.mark.parametrize("name", names_where())
def test_the_facts_are_those_of_the_run(corpus_root, name):
    facts = json.loads((corpus_root / name / "case.json").read_text())
    report = zero2hf.inspect(corpus_root / name / "checkpoint")
    assert report.problems == ()
    assert (report.stage, report.step) == (facts["stage"], facts["steps"])
    assert report.release == facts["versions"]["deepspeed"]
    assert report.ranks == (2 if "mics" in name else facts["world_size"])
    assert report.precision == {"bf16": "bfloat16", "fp16": "float16", "fp32": "float32"}[facts["precision"]]
    assert report.adapters == tuple(facts["adapters"])
    assert report.base_left_out == (facts["frozen_only_in_base"] or "qlora" in name)


def test_counts_and_sizes(case, capsys):
    case = case("z2-llama-tied-frozen")
    report, truth = zero2hf.inspect(case.checkpoint), case.truth
    frozen = truth["model.embed_tokens.weight"].numel()
    trained = sum(tensor.numel() for name, tensor in truth.items() if name not in case.facts["frozen"])
    assert (report.trained_parameters, report.frozen_parameters) == (trained, frozen)
    expected = {"masters": 4 * trained, "moments": 8 * trained, "copies": 2 * (trained + frozen)}
    assert report.sizes == pytest.approx(expected, rel=0.01)
    assert report.output_bytes == 2 * (trained + frozen)
    assert "copies include the frozen weights" in run_cli(capsys, "inspect", case.checkpoint)[1]


def test_the_report_and_its_next_command(case, capsys):
    case = case("trainer-z3")
    save_file({"model.norm.weight": torch.empty(0)}, case.checkpoint / "model.safetensors")
    status, printed, _ = run_cli(capsys, "inspect", case.checkpoint, "--tensors")
    assert status == 0
    for part in ("Hugging Face Trainer", "LlamaForCausalLM", "moments   ####", "Hollow", "tied to model.embed_tokens"):
        assert part in printed
    for expected in ("Converted", "hold the same weights"):
        assert expected in run_cli(capsys, *shlex.split(zero2hf.inspect(case.checkpoint).next_command)[1:])[1]


@pytest.mark.parametrize(
    ("name", "option"), [("z3-bf16-w2", "--config"), ("z3-lora", "--adapter-config"), ("z3-exclude-frozen", "--base")]
)
def test_the_next_command_asks_for_what_is_lacking(case, name, option):
    assert option in zero2hf.inspect(case(name).checkpoint).next_command


def test_a_broken_checkpoint_is_still_described(case, capsys):
    case = case("z3-bf16-w12")
    case.optimizer(5).unlink()
    os.truncate(case.optimizer(6), 10)
    status, printed, _ = run_cli(capsys, "inspect", case.checkpoint, "--json")
    report = json.loads(printed)
    assert (status, report["ranks"], report["step"], len(report["problems"])) == (1, 12, 3, 2)


def test_a_run_gets_one_line_for_each_step(case, tmp_path, capsys):
    case = case("trainer-z3")
    steps = [shutil.copytree(case.checkpoint, tmp_path / "run" / f"checkpoint-{number}") for number in (5, 10, 15, 20)]
    zero2hf.convert(steps[0], raw=True)
    zero2hf.strip(steps[1], in_place=True, force=True)
    next(steps[2].rglob("*optim*")).unlink()
    (steps[3] / "trainer_state.json").unlink()
    lines = [line for line in run_cli(capsys, "inspect", tmp_path / "run")[1].splitlines() if "global_step" in line]
    assert len(lines) == 4
    for line, word in zip(lines, ("converted", "stripped", "BROKEN", "unfinished"), strict=True):
        assert word in line


def test_an_export(case):
    report = zero2hf.inspect(case("z2-mixtral").root / "expected" / "model")
    assert (report.kind, report.model_class, report.precision) == ("export", "MixtralForCausalLM", "float32")


def test_inspect_strip_and_help_import_no_torch(corpus_root, out):
    script = f"""
import sys
from zero2hf.cli import main
for name in ("m4-z3-lora", "z0-bf16", "pipeline-z1", "autotp-z2-w4", "xtuner-z2-lora"):
    assert main(["inspect", "--tensors", f"{corpus_root}/{{name}}/checkpoint"]) == 0
assert main(["strip", "{corpus_root}/m4-z3/checkpoint", "{out}"]) == 0
try:
    main(["--help"])
except SystemExit:
    sys.exit(", ".join({{"torch", "transformers", "peft", "deepspeed"}} & set(sys.modules)) or 0)
"""
    done = subprocess.run([sys.executable, "-c", script], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr
