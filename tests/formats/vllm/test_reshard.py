"""`reshard --format vllm`, from every kind of source to the files that vLLM wrote."""

import json
import re

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file, save_file

import zero2hf
from benchmarks.zero_files import ZeroFiles
from tests.formats.megatron import support as megatron
from tests.formats.vllm.support import CASES, model_of
from tests.support import assert_same, cast, edit_json, flip_bit, load_strictly, run_cli, snapshot, unpack
from zero2hf.errors import CheckpointError, ModelError, OutputError, UsageError

WIDE = [name for name in CASES if not name.startswith("tiny_")]


def reshard(source, out, **options):
    return zero2hf.reshard(source, out, format="vllm", quiet=True, **options)


def layout_of(case):
    facts = case.facts
    sizes = {"tp": facts["tp"], "pp": facts["pp"], "ep": facts["tp"] if facts["expert_parallel"] else 1}
    return sizes | {"num_layers_per_pp_rank": facts.get("layers_per_stage")}


def without_size(name):
    return re.sub(r"^model-tp\d+-", "model-", name)


def ranks_in(folder):
    """As vLLM reads them: by the files' names, whatever the parts."""
    tensors = {}
    for path in folder.glob("*.safetensors"):
        rank = without_size(path.name).partition("-part-")[0]
        part = {f"{rank}/{key}": tensor for key, tensor in load_file(path).items()}
        assert not part.keys() & tensors.keys()
        tensors |= part
    assert tensors
    return tensors


def edit_weights(folder, change):
    tensors = load_file(folder / "model.safetensors")
    change(tensors)
    save_file(tensors, folder / "model.safetensors", {"format": "pt"})


@pytest.fixture(scope="module")
def wide_megatron(tmp_path_factory):
    return unpack(megatron.ARCHIVE, tmp_path_factory.mktemp("wide"), "wide_")


@pytest.mark.parametrize("name", [name for name in CASES if "_pp2" in name or name in WIDE])
def test_from_hugging_face(saved, out, name):
    case = saved(name)
    reshard(model_of(case), out, **layout_of(case))
    assert_same(ranks_in(out), ranks_in(case.checkpoint))
    written, usual = ({path.name for path in folder.glob("*.safetensors")} for folder in (out, case.checkpoint))
    assert set(map(without_size, written)) == usual
    assert written.isdisjoint(usual) == (case.facts["tp"] > 1)  # so that vLLM finds none at a size of its own choice


@pytest.mark.parametrize("name", WIDE)
def test_from_megatron(saved, wide_megatron, out, name):
    case = saved(name)
    source = wide_megatron / case.facts["same_weights_as"].removeprefix("megatron/") / "checkpoint"
    reshard(source, out, config=model_of(case), **layout_of(case))
    assert_same(ranks_in(out), ranks_in(case.checkpoint))


@pytest.mark.parametrize("name", ["qwen2_tp4", "qwen3_moe_tp2_ep"])
def test_from_zero(saved, tmp_path, out, name):
    """DeepSpeed never trained the weights that vLLM saved, so these files are imitated."""
    case = saved(name)
    model = load_strictly(model_of(case))
    masters = {key: value.detach().float() for key, value in model.named_parameters()}
    tied = {"lm_head.weight": "model.embed_tokens.weight"} if model.config.tie_word_embeddings else {}
    files = ZeroFiles(tmp_path / "zero" / "global_step10", 3, 3, {key: value.shape for key, value in masters.items()})
    files.create()
    for rank in range(files.ranks):
        files.save_optimizer(rank, files.partition(masters.values(), rank))
        files.save_model(rank, {key: torch.empty(0, dtype=torch.bfloat16) for key in masters}, shared_params=tied)
    reshard(files.tag, out, config=model_of(case), **layout_of(case))
    assert_same(ranks_in(out), ranks_in(case.checkpoint))


@pytest.mark.parametrize(("name", "tp"), [("z3-gpt2-tied", 1), ("z2-mixtral", 2), ("trainer-z3-qwen3-moe", 2)])
def test_from_real_deepspeed_as_from_its_model(case, tmp_path, out, name, tp):
    trained = case(name)
    reshard(trained.checkpoint, out, tp=tp, dtype="fp32", **trained.options)
    reshard(model_of(trained), tmp_path / "expected", tp=tp)
    assert_same(ranks_in(out), ranks_in(tmp_path / "expected"))


def test_parts_are_bounded_and_stale_ones_go(saved, out):
    case = saved("qwen2_tp2")
    reshard(model_of(case), out, tp=2, max_shard_size=50_000)
    assert_same(ranks_in(out), ranks_in(case.checkpoint))
    sizes = [sum(t.nbytes for t in load_file(path).values()) for path in out.glob("model-tp2-rank-1-*")]
    assert len(sizes) > 4 and max(sizes) <= 50_000

    with pytest.raises(OutputError, match="--force"):
        reshard(model_of(case), out, pp=2)
    reshard(model_of(case), out, pp=2, force=True)
    assert_same(ranks_in(out), ranks_in(saved("qwen2_tp1_pp2").checkpoint))


def test_running_again_checks_every_byte(saved, out):
    source = model_of(saved("qwen2_tp2"))
    reshard(source, out, tp=2)
    assert reshard(source, out, tp=2).status == "already resharded"
    flip_bit(out / "model-tp2-rank-1-part-0.safetensors", 100_000)
    with pytest.raises(OutputError, match="--force"):
        reshard(source, out, tp=2)


def test_the_folder_says_how_to_load_it(saved, out, capsys):
    source = model_of(saved("tiny_qwen3_moe_tp4_pp1_ep"))
    (source / "tokenizer.json").write_text("{}")
    sizes = ("--tp", 2, "--ep", 2, "--num-layers-per-pp-rank", 1, 2)
    status, printed, warned = run_cli(capsys, "reshard", source, out, "--format", "vllm", *sizes)
    assert status == 0
    assert yaml.safe_load((out / "vllm_serve.yaml").read_text()) == {
        "load-format": "sharded_state",
        "dtype": "bfloat16",
        "tensor-parallel-size": 2,
        "pipeline-parallel-size": 2,
        "enable-expert-parallel": True,
        "moe-backend": "triton",
        "model-loader-extra-config": '{"pattern": "model-tp2-pp-{pp_rank}-tp-{tp_rank}-part-{part}.safetensors"}',
    }
    assert (out / "model-tp2-pp-1-tp-0-part-0.safetensors").exists()
    assert "VLLM_PP_LAYER_PARTITION=1,2 vllm serve" in (out / "vllm_serve.yaml").read_text()
    assert f"VLLM_PP_LAYER_PARTITION=1,2 vllm serve {out} --load-format sharded_state" in printed
    assert "only with --tensor-parallel-size 2" in warned and "64 wide" in warned
    for name in ("config.json", "generation_config.json", "tokenizer.json"):
        assert json.loads((out / name).read_text()) == json.loads((source / name).read_text())


def test_experts_of_a_kernels_width_need_no_backend(saved, out):
    result = reshard(model_of(saved("tiny_mixtral_tied_tp4_pp1")), out, ep=2)
    assert (result.tp, result.ep) == (2, 2) and "--moe-backend" not in result.vllm_command


@pytest.mark.parametrize("command", [zero2hf.inspect, zero2hf.convert, zero2hf.verify])
def test_other_commands_recognise_the_folder(saved, out, command):
    reshard(model_of(saved("qwen2_tp2")), out, tp=4, pp=2)
    with pytest.raises(CheckpointError, match=r"vLLM's per-rank files, named for TP 4 and PP 2.*vllm_serve.yaml"):
        command(out)


def test_dtype_spares_the_scales_and_the_routers_bias(saved, out):
    case = saved("tiny_deepseek_v3_tp2_pp2")
    reshard(model_of(case), out, dtype="fp16", **layout_of(case))
    expected = ranks_in(case.checkpoint)
    wide = {key: tensor for key, tensor in expected.items() if tensor.dtype == torch.float32}
    assert_same(ranks_in(out), cast(expected, torch.float16) | wide)
    assert transformers.AutoConfig.from_pretrained(out).dtype == torch.float16


def test_a_wider_tensor_is_rounded_only_on_request(saved, out):
    case = saved("qwen2_tp2")
    edit_weights(model_of(case), lambda t: t.update({"model.norm.weight": t["model.norm.weight"].float()}))
    with pytest.raises(ModelError, match=r"would round model\.norm\.weight. Pass --dtype"):
        reshard(model_of(case), out, tp=2)
    reshard(model_of(case), out, tp=2, dtype="bf16")
    assert_same(ranks_in(out), ranks_in(case.checkpoint))


def test_deepseeks_routing_is_spelled_out(saved, out):
    """Without these, vLLM would build a softmax router that has no correction bias."""
    path = model_of(saved("tiny_deepseek_v3_tp2_pp2")) / "config.json"
    whole = json.loads(path.read_text())
    path.write_text(json.dumps({k: v for k, v in whole.items() if k not in ("topk_method", "scoring_func")}))
    reshard(path.parent, out)
    assert json.loads((out / "config.json").read_text()) == whole


def test_a_bias_that_only_vllm_builds_is_zero(saved, out):
    case = saved("tiny_qwen2_moe_tp2_pp2")
    edit_json(model_of(case) / "config.json", qkv_bias=False)
    edit_weights(model_of(case), lambda tensors: [tensors.pop(name) for name in list(tensors) if "_proj.bias" in name])
    reshard(model_of(case), out, **layout_of(case))
    expected = ranks_in(case.checkpoint)
    assert_same(ranks_in(out), expected | {k: torch.zeros_like(t) for k, t in expected.items() if "_proj.bias" in k})


@pytest.mark.parametrize(
    ("name", "options", "message"),
    [
        ("qwen2_tp2", {"tp": 3}, "--tp 3 does not divide the model's num_attention_heads of 4. Use one of: 1, 2, 4."),
        ("qwen2_tp2", {"pp": 3}, "--pp 3 is more than the model's 2 layers. Use 1 to 2."),
        ("qwen2_tp2", {"tp": 2, "ep": 2}, "no experts, so --ep must be 1"),
        ("qwen2_tp2", {"num_layers_per_pp_rank": [1, 2]}, "add up to the model's 2 layers"),
        ("qwen2_tp2", {"num_layers_per_pp_rank": [2, 0]}, "are 1 or more"),
        ("qwen2_tp2", {"pp": 2, "num_layers_per_pp_rank": [2]}, "Give 2 numbers"),
        ("qwen2_tp2", {"padded_vocab_size": 512}, "--padded-vocab-size does not apply"),
        ("qwen2_tp2", {"vpp": 2}, "--vpp does not apply"),
        ("qwen3_moe_tp2", {"tp": 4, "ep": 2}, "Use --ep 1 or --ep 4"),
        ("tiny_mixtral_tp2_pp2", {"tp": 4, "ep": 4}, "more than the model's 3 experts.* Use one of: 1, 2."),
        ("tiny_qwen3_moe_tied_tp1_pp2", {"tp": 4}, "more than the model's 2 experts.* Use one of: 1, 2."),
        ("tiny_qwen3_moe_tp2_pp2", {"pp": 3}, "Stage 1 would have only dense layers"),
    ],
)
def test_layouts_that_do_not_fit(saved, out, name, options, message):
    with pytest.raises(UsageError, match=message):
        reshard(model_of(saved(name)), out, **options)
    assert not out.exists()


_TWELVE_HEADS = {"num_attention_heads": 12, "intermediate_size": 96}


@pytest.mark.parametrize(
    ("name", "changes", "tp", "error", "message"),
    [
        ("llama", _TWELVE_HEADS | {"vocab_size": 192}, 6, UsageError, "num_key_value_heads of 4.*: 1, 2, 4, 12\\."),
        ("llama", _TWELVE_HEADS | {"vocab_size": 100}, 12, UsageError, "padded vocabulary of 128.*: 1, 2, 4\\."),
        ("llama", {"intermediate_size": 84}, 8, UsageError, "intermediate_size of 84.*: 1, 2, 4\\."),
        ("qwen3_moe", {"moe_intermediate_size": 6}, 4, UsageError, "moe_intermediate_size of 6.*: 1, 2\\."),
        ("qwen2", {"head_dim": 4}, 1, ModelError, "takes a head size of 6"),
        ("qwen3", {"attention_bias": True}, 1, ModelError, "no place for model.layers.0.self_attn.o_proj.bias"),
        ("gpt2", {"scale_attn_weights": False}, 1, ModelError, "scale_attn_weights is False"),
        ("deepseek_v3", {"rope_interleave": False}, 1, ModelError, "rope_interleave is False"),
        ("deepseek_v3", {"scoring_func": "softmax"}, 1, ModelError, "scoring_func is 'softmax'"),
        ("olmoe", {"rms_norm_eps": 1e-3}, 1, ModelError, "rms_norm_eps is 0.001"),
        ("gpt_oss", {"layer_types": ["full_attention"] * 2}, 1, ModelError, "window in every other layer"),
        ("phi3", {}, 1, ModelError, "not for 'phi3'"),
    ],
)
def test_models_that_vllm_would_refuse_or_get_wrong(saved, tmp_path, out, name, changes, tp, error, message):
    if name in ("olmoe", "gpt_oss"):
        source = model_of(saved(f"tiny_{name}_tp2_pp2"))
        edit_json(source / "config.json", **changes)
    else:
        source = megatron.save_model(name, tmp_path / "model", **changes)
    with pytest.raises(error, match=message):
        reshard(source, out, tp=tp)
    assert not out.exists()


def test_a_model_is_never_overwritten(saved):
    source = model_of(saved("qwen2_tp2"))
    before = snapshot(source)
    with pytest.raises(OutputError):
        reshard(source, source, tp=2, force=True)
    assert snapshot(source) == before
