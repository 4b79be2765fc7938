"""Names, ties, fusions, dtypes and shards against real `save_pretrained`. `bin/test` runs these under
transformers 4.57 too, and they are what notices a change in the private APIs of `models/internals.py`."""

import copy
import json

import pytest
import torch
import transformers
from safetensors.torch import load_file

import zero2hf
from scripts.architecture_sweep.checkpoint import write_step
from tests.support import TRANSFORMERS_5, assert_same, load_strictly, names_where, tensors_in

BLOCKS = {"hidden_size": 16, "intermediate_size": 24, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = BLOCKS | {"vocab_size": 50, "num_key_value_heads": 2, "bos_token_id": 1, "eos_token_id": 2}
T5 = {"vocab_size": 50, "d_model": 16, "d_kv": 4, "d_ff": 20, "num_layers": 2, "num_heads": 2}
MODELS = {
    "llama": ("LlamaForCausalLM", DECODER),
    "llama-tied": ("LlamaForCausalLM", DECODER | {"tie_word_embeddings": True}),
    "gpt2": ("GPT2LMHeadModel", {"vocab_size": 50, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 8}),
    "gpt-neox": ("GPTNeoXForCausalLM", BLOCKS | {"vocab_size": 50}),
    "mixtral": ("MixtralForCausalLM", DECODER | {"num_local_experts": 3}),
    "qwen3-moe": (
        "Qwen3MoeForCausalLM",
        DECODER | {"num_experts": 11, "num_experts_per_tok": 2, "moe_intermediate_size": 8},
    ),
    "t5": ("T5ForConditionalGeneration", T5),
    "marian": (
        "MarianMTModel",
        {"vocab_size": 50, "d_model": 16, "pad_token_id": 0, "decoder_start_token_id": 0}
        | {f"{side}_{key}": 2 for side in ("encoder", "decoder") for key in ("layers", "attention_heads", "ffn_dim")},
    ),
    "xlm-roberta": ("XLMRobertaForMaskedLM", BLOCKS | {"vocab_size": 50}),
    "mamba2": (
        "Mamba2ForCausalLM",
        {"vocab_size": 50, "hidden_size": 16, "num_hidden_layers": 1, "num_heads": 4, "head_dim": 8, "n_groups": 1},
    ),
    "sam": (
        "SamModel",
        {"vision_config": BLOCKS | {"mlp_dim": 8, "image_size": 32}, "mask_decoder_config": {"mlp_dim": 8}},
    ),
    "llava": (
        "LlavaForConditionalGeneration",
        {
            "text_config": DECODER | {"model_type": "llama"},
            "vision_config": BLOCKS | {"model_type": "clip_vision_model", "image_size": 8, "patch_size": 4},
        },
    ),
}


def build(name):
    class_name, settings = MODELS[name]
    model_class = getattr(transformers, class_name)
    torch.manual_seed(0)
    model = model_class(model_class.config_class(**copy.deepcopy(settings)))
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(torch.randn_like(parameter))
    return model


if not TRANSFORMERS_5:  # which ties a buffer of SAM's only once it has values, so both its names are written
    del MODELS["sam"]


def weights_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("model*")}


@pytest.mark.parametrize("limit", ["5GB", "7KB"])
@pytest.mark.parametrize("name", MODELS)
def test_files_are_byte_for_byte_those_of_save_pretrained(tmp_path, out, name, limit):
    model = build(name)
    model.save_pretrained(tmp_path / "real", max_shard_size=limit)
    write_step(model, tmp_path / "step", stage=3)
    zero2hf.convert(tmp_path / "step", out, max_shard_size=limit)
    assert weights_files(out) == weights_files(tmp_path / "real")
    for config in (tmp_path / "real").glob("*config.json"):
        assert json.loads((out / config.name).read_text()) == json.loads(config.read_text())


def test_modules_that_transformers_keeps_in_fp32_are_not_cast(tmp_path, out):
    model = build("t5")
    model.save_pretrained(tmp_path / "fp32")
    type(model).from_pretrained(tmp_path / "fp32", dtype=torch.float16).save_pretrained(tmp_path / "real")
    write_step(model, tmp_path / "step", stage=2)
    zero2hf.convert(tmp_path / "step", out, dtype="fp16")
    assert_same(tensors_in(out), tensors_in(tmp_path / "real"))
    assert {tensor.dtype for tensor in tensors_in(out).values()} == {torch.float16, torch.float32}


@pytest.mark.parametrize("name", ["llama-tied", "gpt2", *["t5"] * TRANSFORMERS_5])
def test_a_head_that_training_untied_is_kept_whatever_the_config_says(tmp_path, out, name):
    model = build(name)
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    write_step(model, tmp_path / "step", stage=2)
    zero2hf.convert(tmp_path / "step", out)
    assert_same(load_strictly(out).state_dict(), model.state_dict())


@pytest.mark.parametrize("name", ["mixtral", "llava", "t5", "llama-tied"])
@pytest.mark.parametrize("base_format", ["safetensors", "bin"])
def test_frozen_weights_come_from_a_base_under_its_saved_names(tmp_path, out, name, base_format):
    model = build(name)
    model.save_pretrained(tmp_path / "base", max_shard_size="9KB" if base_format == "safetensors" else "1GB")
    if base_format == "bin":
        torch.save(tensors_in(tmp_path / "base"), tmp_path / "base" / "pytorch_model.bin")
        (tmp_path / "base" / "model.safetensors").unlink()
    frozen = [name for name, _ in model.named_parameters() if "norm" not in name]
    with torch.no_grad():
        for key, parameter in model.named_parameters():
            parameter.requires_grad_(key not in frozen).add_(key not in frozen)
    write_step(model, tmp_path / "step", stage=2)
    without_frozen(tmp_path / "step", model)

    with pytest.raises(zero2hf.ModelError, match="--base"):
        zero2hf.convert(tmp_path / "step", out)
    zero2hf.convert(tmp_path / "step", out, base=tmp_path / "base")
    assert_same(load_strictly(out).state_dict(), model.state_dict())
    assert_same(zero2hf.load_model(tmp_path / "step", base=tmp_path / "base").state_dict(), model.state_dict())


def logits_are_trainings(model, case):
    inputs = load_file(case.root / "expected" / "logits.safetensors")
    expected = inputs.pop("logits")
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=1e-5)


@pytest.mark.parametrize("name", [name for name in names_where() if name.startswith("tf4.57")])
def test_checkpoints_of_transformers_4_give_its_files_under_either_release(case, out, name):
    """Equal to what 4.57 itself saved, so that release loads them too."""
    case = case(name)
    merge = bool(case.facts["adapters"])
    zero2hf.convert(case.checkpoint, out, dtype="fp32", merge_lora=merge, **case.options_with_base)
    expected = case.expected("merged" if merge else "model")
    torch.testing.assert_close(tensors_in(out), expected, rtol=0, atol=1e-6 if merge else 0)
    logits_are_trainings(load_strictly(out), case)
    assert "rope_parameters" not in (out / "config.json").read_text()


@pytest.mark.parametrize("name", ["trainer-z3", "z3-t5", "trainer-z3-bert", "m4-z3-idefics3-dora", "z3-gpt2-tied"])
def test_checkpoints_of_transformers_5_convert_under_either_release(case, out, name):
    case = case(name)
    zero2hf.convert(case.checkpoint, out, dtype="fp32", **case.options)
    assert_same(tensors_in(out), case.expected("model"))
    load_strictly(out)


@pytest.mark.skipif(TRANSFORMERS_5, reason="concerns transformers 4")
def test_transformers_4_gets_the_rope_base_that_5_recorded(case, out):
    case = case("trainer-z3")
    config = case.checkpoint / "config.json"
    config.write_text(config.read_text().replace("10000.0", "500000.0"))
    zero2hf.convert(case.checkpoint, out)
    assert load_strictly(out).config.rope_theta == 500000
    assert json.loads((out / "config.json").read_text())["rope_parameters"]["rope_theta"] == 500000


@pytest.mark.skipif(TRANSFORMERS_5, reason="concerns transformers 4")
@pytest.mark.parametrize("name", ["trainer-z3-qwen3-moe", "trainer-z2-llava"])
def test_transformers_4_refuses_names_that_only_5_knows(case, out, name):
    with pytest.raises(zero2hf.ModelError, match="transformers 5"):
        zero2hf.convert(case(name).checkpoint, out)


def without_frozen(step, model):
    """What `exclude_frozen_parameters` does to a stage 2 checkpoint."""
    path = next(step.rglob("mp_rank*"))
    state = torch.load(path, weights_only=False)
    frozen = {name for name, parameter in model.named_parameters() if not parameter.requires_grad}
    state |= {"frozen_param_shapes": None, "frozen_param_fragments": None, "ds_config": {"train_batch_size": 2}}
    torch.save(state | {"module": {k: v for k, v in state["module"].items() if k not in frozen}}, path)
    return step


@pytest.mark.parametrize("trained", ["lm_head", "embed_tokens"])
def test_a_frozen_side_of_a_broken_tie_comes_from_the_base(tmp_path, out, trained):
    model = build("llama-tied")
    model.save_pretrained(tmp_path / "base")
    model.lm_head.weight = torch.nn.Parameter(model.lm_head.weight.clone())
    for name, parameter in model.named_parameters():
        parameter.requires_grad_(trained in name).data.add_(trained in name)
    write_step(model, tmp_path / "step", stage=2)
    zero2hf.convert(without_frozen(tmp_path / "step", model), out, base=tmp_path / "base")
    assert_same(load_strictly(out).state_dict(), model.state_dict())


@pytest.mark.skipif(not TRANSFORMERS_5, reason="only transformers 5 ties T5 whatever its config says")
def test_a_frozen_t5_keeps_the_head_that_its_base_has_apart(tmp_path, out):
    model = build("t5")
    model.lm_head.weight = torch.nn.Parameter(torch.randn_like(model.lm_head.weight))
    model.save_pretrained(tmp_path / "base")
    for name, parameter in model.named_parameters():
        parameter.requires_grad_("norm" in name)
    write_step(model, tmp_path / "step", stage=2)
    zero2hf.convert(without_frozen(tmp_path / "step", model), out, base=tmp_path / "base")
    assert_same(load_strictly(out).state_dict(), model.state_dict())
