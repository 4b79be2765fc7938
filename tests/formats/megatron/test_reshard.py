"""`reshard` against what megatron-core saved, and how it treats its output folder."""

import json
import os
import pickle

import pytest
import torch
from safetensors.torch import load_file, save_file

import zero2hf
from tests.formats.megatron.support import save_model, saved_tensors
from tests.nodes import on_each
from tests.support import Case, assert_same, edit_json, names_where, run_cli, snapshot, tensors_in

TRACKER = "latest_checkpointed_iteration.txt"


def entries(folder):
    table = pickle.loads(next(folder.rglob(".metadata")).read_bytes()).state_dict_metadata
    return {key: getattr(entry, "size", None) for key, entry in table.items() if not key.startswith("rng_state")}


@pytest.mark.parametrize(
    "name",
    ["llama_torch_tp2_pp1_te_names", "qwen2_torch_tp2_pp2_tied", "qwen2_torch_tp1_pp1_tied", "mixtral_torch_ep2"],
)
def test_rank_files_equal_megatrons(case, out, name):
    source = case(name)
    layout = {key: source.facts[key] for key in ("format", "tp", "pp", "ep")}
    zero2hf.reshard(source.root / "expected" / "model", out, layer_spec=None if "te_" in name else "local", **layout)
    rows = source.facts["vocab_size"]
    assert_same(saved_tensors(out, rows), saved_tensors(source.checkpoint, rows))


def test_transformer_engines_keys(case, out):
    source = case("wide_qwen3_moe_dist_pp2_ep2")
    zero2hf.reshard(source.root / "expected" / "model", out)
    assert entries(source.checkpoint).items() <= entries(out).items()


def test_latent_attention_under_transformer_engine(tmp_path, out):
    model = save_model("deepseek_v3", tmp_path / "model")
    zero2hf.reshard(model, out, format="torch", tp=2)
    state = torch.load(out / "release" / "mp_rank_01" / "model_optim_rng.pt", weights_only=False)["model"]
    for ours, theirs in (
        ("self_attention.linear_kv_down_proj.weight", "self_attn.kv_a_proj_with_mqa.weight"),
        ("self_attention.linear_q_up_proj.layer_norm_weight", "self_attn.q_a_layernorm.weight"),
        ("input_layernorm.weight", "input_layernorm.weight"),
        ("pre_mlp_layernorm.weight", "post_attention_layernorm.weight"),
    ):
        assert torch.equal(state[f"decoder.layers.1.{ours}"], tensors_in(model)[f"model.layers.1.{theirs}"])
    config = json.loads((zero2hf.convert(out).model_dir / "config.json").read_text())
    assert (config["topk_method"], config["scoring_func"]) == ("noaux_tc", "sigmoid")
    assert_same(tensors_in(out / "hf" / "release"), tensors_in(model))


def test_a_megatron_source_gives_the_defaults(case, out):
    source = case("qwen3_moe_torch_tp2_pp2_ep2")
    zero2hf.reshard(source.checkpoint, out)
    assert_same(saved_tensors(out, 256), saved_tensors(source.checkpoint, 256))


def test_from_zero(corpus_root, tmp_path, out):
    def is_plain_llama(name):
        config = corpus_root / name / "expected" / "model" / "config.json"
        return json.loads(config.read_text())["architectures"] == ["LlamaForCausalLM"]

    plain = names_where(lambda facts: facts.get("has_model") and not facts["adapters"])
    source = Case(corpus_root / next(filter(is_plain_llama, plain)))
    zero2hf.reshard(source.checkpoint, out, format="torch", tp=2, dtype="fp32", **source.options)
    assert_same(dict(zero2hf.iter_weights(out, family="llama")), source.expected("model"))
    assert zero2hf.verify(source.checkpoint, out, **source.options).ok


def test_gpt2_under_its_old_names(tmp_path, out):
    model = save_model("gpt2", tmp_path / "model")
    expected = tensors_in(model)
    old = {name.removeprefix("transformer."): tensor.clone() for name, tensor in expected.items()}
    expected["transformer.ln_f.bias"] = old["ln_f.bias"] = old["ln_f.bias"].float() / 3  # bfloat16 cannot hold it
    save_file(old | {"h.0.attn.bias": torch.ones(1, 1, 4, 4)}, tmp_path / "old.safetensors")
    result = zero2hf.reshard(tmp_path / "old.safetensors", out, config=model)
    assert "h.0.attn.bias" in result.warnings[0]
    assert_same(dict(zero2hf.iter_weights(out)), expected)
    (tmp_path / "old.safetensors").replace(model / "model.safetensors")
    assert zero2hf.verify(model, out).ok


@pytest.mark.parametrize(("saved", "written"), [(torch.float32, "bf16"), (torch.float16, "bf16")])
def test_verify_rounds_as_reshard_did(tmp_path, out, saved, written):
    model = save_model("qwen3", tmp_path / "model")
    path = model / "model.safetensors"
    save_file({name: (tensor.float() / 3).to(saved) for name, tensor in load_file(path).items()}, path)
    zero2hf.reshard(model, out, dtype=written)
    assert zero2hf.verify(model, out).ok
    assert not zero2hf.verify(save_model("qwen3", tmp_path / "other"), out).ok


def test_a_model_is_not_hidden_under_a_checkpoint(tmp_path):
    model = save_model("qwen3", tmp_path / "model")
    before = snapshot(model)
    with pytest.raises(zero2hf.OutputError, match=r"model\.safetensors, which this output would hide"):
        zero2hf.reshard(model, model, force=True)
    assert snapshot(model) == before


def test_a_router_that_megatron_does_not_build(tmp_path, out):
    with pytest.raises(zero2hf.ModelError, match="single expert"):
        zero2hf.reshard(save_model("mixtral", tmp_path / "normalised", num_experts_per_tok=1), out)
    plain = save_model("qwen3_moe", tmp_path / "plain", num_experts_per_tok=1, norm_topk_prob=False)
    assert "--moe-router-pre-softmax" in zero2hf.reshard(plain, out).megatron_args


def test_weights_that_transformers_skips_must_be_named(tmp_path, out):
    model = save_model("deepseek_v3", tmp_path / "model")
    mtp = {"model.layers.61.eh_proj.weight": torch.ones(2)}
    save_file({name: tensor.clone() for name, tensor in tensors_in(model).items()} | mtp, model / "model.safetensors")
    with pytest.raises(zero2hf.ModelError, match=r"layers\.61.*--extra"):
        zero2hf.reshard(model, out)
    assert "layers.61" in zero2hf.reshard(model, out, extra="model.layers.61").warnings[0]


def test_command_line(case, out, capsys):
    model = case("qwen3_dist_tp2").root / "expected" / "model"
    status, text, _ = run_cli(capsys, "reshard", model, out, "--dry-run")
    assert status == 0 and not out.exists()
    assert "linear_fc1.weight <- model.layers.1.mlp.gate_proj.weight, model.layers.1.mlp.up_proj.weight" in text
    command = ("reshard", model, out, "--tp", 2, "--dtype", "fp32", "--max-shard-size", "50KB")
    result = json.loads(run_cli(capsys, *command, "--json")[1])
    assert result["files"] == {str(path): path.stat().st_size for path in (out / "release").iterdir()}
    assert max(size for path, size in result["files"].items() if path.endswith(".distcp")) <= 50_000
    assert zero2hf.inspect(out).precision == "float32"
    text = run_cli(capsys, *command)[1]
    assert "Already resharded" in text and "--qk-layernorm" in text and f"--load {out}" in text


@pytest.mark.parametrize("file_format", ["torch_dist", "torch"])
def test_distributed_gives_the_bytes_of_one_process(case, tmp_path, out, file_format):
    source = case("qwen3_dist_tp2")
    model, options = source.root / "expected" / "model", {"format": file_format, "tp": 2, "max_shard_size": "30KB"}

    def there_and_back(rank):
        written = zero2hf.reshard(model, out, distributed=True, **options)
        return written.status, zero2hf.convert(out, tmp_path / "back", distributed=True, max_shard_size="30KB").status

    assert on_each([tmp_path] * 2, there_and_back) == [("resharded", "converted")] * 2
    assert zero2hf.reshard(model, out, **options).status == "already resharded"
    assert_same(tensors_in(tmp_path / "back"), source.expected("model"))


def test_another_checkpoint_takes_force(case, out):
    model = case("qwen3_dist_tp2").root / "expected" / "model"
    zero2hf.reshard(model, out)
    before = snapshot(out)
    with pytest.raises(zero2hf.OutputError, match="--force"):
        zero2hf.reshard(model, out, format="torch")
    with pytest.raises(zero2hf.OutputError, match="is an input"):
        zero2hf.reshard(out, out, format="torch", force=True)
    assert snapshot(out) == before
    zero2hf.reshard(model, out, format="torch", force=True)
    assert (sorted(os.listdir(out)), os.listdir(out / "release")) == ([TRACKER, "release"], ["mp_rank_00"])


def test_the_tracker_is_absent_until_all_else_is_in_place(case, out, monkeypatch):
    model = case("qwen3_dist_tp2").root / "expected" / "model"
    zero2hf.reshard(model, out)
    moves, replace = [], os.replace

    def watched(source, target):
        moves.append((target.name, (out / TRACKER).exists()))
        replace(source, target)

    monkeypatch.setattr(os, "replace", watched)
    zero2hf.reshard(model, out, tp=2, force=True)
    arrivals = [move for move in moves if not move[0].startswith(".replaced")]
    assert len(arrivals) > 2 and arrivals[-1][0] == TRACKER and not any(tracked for _, tracked in arrivals)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"tp": 3}, "--tp 3 does not divide the model's num_attention_heads of 8. Use one of: 1, 2, 4"),
        ({"pp": 3}, "--pp 3 does not divide the model's num_layers of 2. Use one of: 1, 2"),
        ({"ep": 3}, "--ep 3 does not divide the model's num_experts of 4"),
        ({"tp": 0}, "--tp cannot be 0"),
        ({"padded_vocab_size": 200}, "at least the model's 256"),
        ({"padded_vocab_size": 257, "tp": 2}, "multiple of --tp 2"),
        ({"format": "zarr"}, "--format cannot be 'zarr'"),
        ({"format": "modelscope"}, "GPT-2 with a tied output"),
        ({"family": "llama"}, "--family is for 'llama'"),
    ],
)
def test_refused_options(case, out, options, message):
    with pytest.raises(zero2hf.Error, match=message):
        zero2hf.reshard(case("mixtral_dist_ep2").root / "expected" / "model", out, **options)
    assert not out.exists()


@pytest.mark.parametrize(
    ("name", "changes", "message"),
    [
        ("qwen3", {"rope_parameters": {"rope_type": "yarn", "factor": 4.0, "rope_theta": 1e4}}, "RoPE scaling"),
        ("qwen3", {"tie_word_embeddings": True}, "ties .* but they differ"),
        ("llama", {"num_hidden_layers": 3}, r"model\.layers\.3\..* has no place"),
        ("llama", {"num_hidden_layers": 5}, r"nothing for model\.layers\.4\."),
        ("deepseek_v3", {"num_experts_per_tok": 2}, "ranks a group"),
        ("deepseek_v3", {"rms_norm_eps": 1e-5}, "epsilon of 1e-05, and transformers 1e-06"),
    ],
)
def test_refused_configs(tmp_path, out, name, changes, message):
    edit_json(save_model(name, tmp_path / "model") / "config.json", **changes)
    with pytest.raises(zero2hf.ModelError, match=message):
        zero2hf.reshard(tmp_path / "model", out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda t: t | {"lm_head.weight": t["lm_head.weight"] / 0}, "output_layer.weight"),
        (lambda t: t | {"score.weight": torch.ones(2)}, "score.weight"),
        (lambda t: {name.replace("experts.3", "experts.4"): value for name, value in t.items()}, "an expert 4"),
    ],
)
def test_refused_weights(case, out, change, message):
    path = case("mixtral_dist_ep2").root / "expected" / "model" / "model.safetensors"
    save_file(change({name: tensor.clone() for name, tensor in load_file(path).items()}), path)
    with pytest.raises(zero2hf.Error, match=message):
        zero2hf.reshard(path.parent, out)
    assert not out.exists()


def test_transformer_engines_rank_files_are_grouped(case, out):
    model = case("mixtral_dist_ep2").root / "expected" / "model"
    assert "--moe-grouped-gemm" in zero2hf.reshard(model, out, format="torch", ep=2).megatron_args
    found = saved_tensors(out)["mp_rank_00_001/model/decoder.layers.0.mlp.experts.linear_fc2.weight1"]
    assert torch.equal(found, tensors_in(model)["model.layers.0.block_sparse_moe.experts.3.w2.weight"])
    again = zero2hf.reshard(out, out.with_name("again"), experts="sequential")
    assert "--moe-grouped-gemm" not in again.megatron_args and zero2hf.verify(model, again.output_dir).ok


@pytest.mark.parametrize("dtype", ["bf16", "fp16", "fp32"])
def test_padding_takes_no_probability(tmp_path, out, dtype):
    model = save_model("gpt2", tmp_path / "model", vocab_size=1100)
    tensors = {name: tensor.clone() for name, tensor in tensors_in(model).items()}
    tensors["transformer.wte.weight"][:, 0] = 1
    save_file(tensors, model / "model.safetensors")
    hidden = torch.randn(16, 48, generator=torch.Generator().manual_seed(0)) * 4
    hidden[:, 0] = -60  # as in the released GPT-2, all logits lie far below 0

    zero2hf.reshard(model, out, dtype=dtype)
    wider = zero2hf.reshard(out, tmp_path / "wider", tp=4, vocab_size=1152, padded_vocab_size=1200)
    assert " --padded-vocab-size 1200 " in " ".join(wider.megatron_args)
    logits = hidden @ saved_tensors(wider.output_dir)["embedding.word_embeddings.weight"].float().T
    assert logits.shape[1] == 1200 and logits.softmax(1)[:, 1100:].sum(1).max() < 1e-3
