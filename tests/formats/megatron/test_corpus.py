"""Checkpoints that megatron-core saved from weights that zero2hf never touched."""

import json
import shutil
import subprocess
import sys
import tarfile

import pytest
import torch
from safetensors.torch import load_file

import zero2hf
from tests.formats.megatron.support import ARCHIVE, editing, logits_of, set_args
from tests.support import assert_same, cast, load_strictly, run_cli, snapshot, tensors_in
from zero2hf.runs.steps import is_finished, step_number, steps_of_run

with tarfile.open(ARCHIVE) as tar:
    ALL = sorted(name for name in tar.getnames() if "/" not in name)


@pytest.mark.parametrize("name", ALL)
def test_converts_by_its_own_arguments(case, out, name):
    source = case(name)
    before = snapshot(source.checkpoint)
    zero2hf.convert(source.checkpoint, out, family="llama" if source.facts["architecture"] == "llama" else None)
    assert_same(tensors_in(out), source.expected("model"))
    probe = load_file(source.root / "expected" / "megatron_logits.safetensors")
    torch.testing.assert_close(logits_of(out, probe["input_ids"]), probe["logits"], atol=1e-4, rtol=0)
    assert zero2hf.verify(source.checkpoint).faults == ()
    assert zero2hf.verify(source.checkpoint, out if "llava" in name else source.root / "expected" / "model").ok
    assert snapshot(source.checkpoint) == before


def test_config_and_tokenizer_come_from_hf_dir(case, out, capsys):
    source = case("llama_dist_tp2_pp2")
    given = source.root / "expected" / "model"
    (given / "tokenizer.json").write_text("{}")
    command = (source.checkpoint, out, "--hf-dir", given, "--max-shard-size", "50KB")
    assert run_cli(capsys, *command)[0] == 0
    assert json.loads((out / "config.json").read_text()) == json.loads((given / "config.json").read_text())
    assert (out / "tokenizer.json").exists() and (out / "model.safetensors.index.json").exists()
    assert_same(load_strictly(out).state_dict(), source.expected("model"))
    assert "Already converted" in run_cli(capsys, *command)[1]


def test_dry_run_shows_the_mapping_and_reads_no_weights(case, out, capsys, monkeypatch):
    source = case("qwen2_torch_tp2_pp2_tied")
    monkeypatch.delattr("zero2hf.engine.reader.Reader.read")
    status, text, _ = run_cli(capsys, source.checkpoint, out, "--dry-run")
    assert status == 0 and not out.exists()
    assert {line.split()[0] for line in text.splitlines() if " <- " in line} == set(source.expected("model"))
    assert "model.layers.3.self_attn.v_proj.bias <- decoder.layers.3.self_attention.linear_qkv.bias" in text


def test_python_api(case):
    source = case("qwen2_dist_tp2_pp2_tied")
    expected = source.expected("model")
    assert_same(dict(zero2hf.iter_weights(source.checkpoint, dtype="fp16")), cast(expected, torch.float16))
    assert torch.equal(zero2hf.load_model(source.checkpoint).lm_head.weight, expected["model.embed_tokens.weight"])
    per_rank = case("llama_torch_tp1_pp1").file("*.pt")
    tensors = {n: t for n, t in torch.load(per_rank, weights_only=False)["model"].items() if t is not None}
    assert_same(dict(zero2hf.open_checkpoint(case("llama_dist_tp2_pp2").checkpoint)), tensors)


def test_inspect_imports_no_torch(case):
    paths = [case(name).checkpoint for name in ("small_llama_dist_tp2_dp2_optimizer", "qwen3_moe_torch_tp2_pp2_ep2")]
    code = (
        "import sys; from zero2hf.cli import main\n"
        "for path in sys.argv[1:]: main(['inspect', path, '--json'])\n"
        "assert not {'torch', 'transformers'} & sys.modules.keys()"
    )
    done = subprocess.run([sys.executable, "-c", code, *paths], capture_output=True, text=True, cwd=ARCHIVE.parents[2])
    assert done.returncode == 0, done.stderr
    llama, qwen = map(json.loads, done.stdout.splitlines())
    assert llama["sizes"]["optimizer"] > llama["sizes"]["weights"] > 0
    assert "--family" not in llama["next_command"]
    assert (qwen["parallelism"], qwen["ranks"], qwen["step"]) == ({"tp": 2, "pp": 2, "ep": 2}, 8, 10)
    assert (qwen["format"], qwen["model_class"]) == ("Megatron torch", "Qwen3MoeForCausalLM")


def test_verify_compares_layouts(case):
    padded_to_384, padded_to_512 = case("qwen2_torch_tp1_pp1_tied"), case("qwen2_dist_tp2_pp2_tied")
    assert zero2hf.verify(padded_to_384.checkpoint, padded_to_512.checkpoint).ok
    with editing(padded_to_384.file("*.pt")) as state:
        state["model"]["decoder.layers.2.mlp.linear_fc1.weight"][-1, 0] += 1
    for other, name in (
        (padded_to_512.checkpoint, "decoder.layers.2.mlp.linear_fc1.weight"),
        (padded_to_512.root / "expected" / "model", "model.layers.2.mlp.up_proj.weight"),
    ):
        assert [each.name for each in zero2hf.verify(other, padded_to_384.checkpoint).differences] == [name]


def test_a_run_goes_by_its_tracker(case):
    run = case("qwen3_dist_tp2").checkpoint
    (run / "iter_0000020").mkdir()
    (run / "iter_0000020" / "__0_0.distcp").touch()
    steps = steps_of_run(run)
    assert [(step_number(step), is_finished(step)) for step in steps] == [(10, True), (20, False)]
    assert zero2hf.convert(run).model_dir == steps[0].default_output == run / "hf" / "iter_0000010"
    assert zero2hf.convert(steps[0].tag).status == "already converted"
    assert steps_of_run(run) == steps
    assert [(step.ok, bool(step.export)) for step in zero2hf.inspect(run).steps] == [(True, True), (False, False)]


@pytest.mark.parametrize("name", ["llama_dist_tp2_pp2", "llama_torch_tp2_pp2"])
def test_sweep(case, capsys, name):
    source = case(name)
    run = source.checkpoint
    for other in ("iter_0000005", "iter_0000020"):
        shutil.copytree(run / "iter_0000010", run / other)
    assert run_cli(capsys, "sweep", run, "--family", "llama")[0] == 0
    assert sorted(path.name for path in (run / "hf").glob("iter_*")) == ["iter_0000005", "iter_0000010"]
    (run / "latest_checkpointed_iteration.txt").write_text("20")
    statuses = sorted(step.status for step in zero2hf.sweep(run, family="llama").steps)
    assert statuses == ["already converted", "already converted", "converted"]
    assert_same(tensors_in(run / "hf" / "iter_0000020"), source.expected("model"))


def test_a_rank_file_stands_for_its_iteration(case):
    source = case("llama_torch_tp2_pp1")
    assert zero2hf.inspect(source.file("*.pt")).path == source.checkpoint / "iter_0000010"


def test_transformer_engines_grouped_experts(case, out):
    source = case("qwen3_moe_torch_tp2_pp2_ep2")
    for path in source.checkpoint.rglob("*.pt"):
        with editing(path) as state:
            for key in [key for key in state["model"] if ".local_experts." in key and key.endswith("weight")]:
                head, _, number, module, _ = key.rsplit(".", 4)
                state["model"][f"{head}.{module}.weight{number}"] = state["model"].pop(key)
    zero2hf.convert(source.checkpoint, out)
    assert_same(tensors_in(out), source.expected("model"))


def test_stages_outrank_a_stale_pp_size(case, out):
    source = case("llama_torch_tp1_pp2")
    set_args(source, pipeline_model_parallel_size=4)
    zero2hf.convert(source.checkpoint, out, family="llama")
    assert_same(tensors_in(out), source.expected("model"))


def test_zero_centred_norms_need_float32(case, out):
    source = case("llama_torch_tp2_pp1_te_names")
    set_args(source, apply_layernorm_1p=True)
    with pytest.raises(zero2hf.ModelError, match=r"zero-centred.*--dtype fp32"):
        zero2hf.convert(source.checkpoint, out, family="llama")
    zero2hf.convert(source.checkpoint, out, family="llama", dtype="fp32")
    assert_same(tensors_in(out), {name: t.float() + ("norm" in name) for name, t in source.expected("model").items()})
