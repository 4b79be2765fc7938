"""Saves of the trainers that are built on megatron-core. Their files around the weights follow their source."""

import dataclasses
import json
import shutil

import pytest
import torch
import transformers
import yaml
from safetensors.torch import load_file
from tokenizers import Tokenizer, models

import zero2hf
from tests.formats.megatron.support import editing, logits_of, saved_args, set_args
from tests.support import assert_same, tensors_in

_SAME_NAMES = (
    *("num_layers", "hidden_size", "ffn_hidden_size", "num_attention_heads", "num_query_groups", "kv_channels"),
    *("normalization", "position_embedding_type", "rotary_base", "seq_length", "vocab_size", "qk_layernorm"),
    *("add_bias_linear", "add_qkv_bias", "make_vocab_size_divisible_by", "tensor_model_parallel_size"),
)


def save_tokenizer(folder, words, added=0):
    vocabulary = {f"w{number}": number for number in range(words)}
    tokenizer = transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(models.WordLevel(vocabulary, "w0")))
    tokenizer.add_tokens([f"<{number}>" for number in range(added)])
    tokenizer.save_pretrained(folder)


def function(name):
    return {"_call_": False, "_target_": name}


def without_args(source):
    """Take the arguments out of a case, and give them as the fields of a model's config."""
    args = saved_args(source.checkpoint)
    torch.save({"global_step": 10}, source.file("common.pt"))
    return {name: args[name] for name in _SAME_NAMES} | {
        "layernorm_epsilon": args.get("layernorm_epsilon") or args["norm_epsilon"],
        "activation_func": function("torch.nn.functional.silu"),
        "gated_linear_unit": True,
        "share_embeddings_and_output_weights": not args["untie_embeddings_and_output_weights"],
        "params_dtype": function("torch.bfloat16"),
        "num_moe_experts": None,
    }


def as_bridge(source, nested=False, **changes):
    fields, folder = without_args(source) | changes, source.file("common.pt").parent
    model = {"_target_": "megatron.bridge.models.gpt_provider.GPTModelProvider", "rope_scaling": False}
    model |= {"transformer": fields} if nested else fields
    (folder / "run_config.yaml").write_text(yaml.dump({"model": model}))
    save_tokenizer(folder / "tokenizer", source.facts["vocab_size"])
    return source.checkpoint


def as_nemo(source):
    config = without_args(source) | {"_target_": "nemo.collections.llm.gpt.model.qwen2.Qwen2Config"}
    config |= {"vocab_size": None, "tensor_model_parallel_size": 1}
    with editing(source.file(".metadata")) as table:
        table.state_dict_metadata = {f"module.{key}": entry for key, entry in table.state_dict_metadata.items()}
        table.storage_data = {
            dataclasses.replace(key, fqn=f"module.{key.fqn}"): at for key, at in table.storage_data.items()
        }
    step = source.root / "run" / "qwen--val_loss=1.5-step=9-last"
    save_tokenizer(step / "context" / "nemo_tokenizer", source.facts["vocab_size"])
    (step / "context" / "model.yaml").write_text(yaml.dump({"config": config}))
    shutil.move(source.file("common.pt").parent, step / "weights")
    return step.parent


def assert_is_the_model(out, source):
    assert_same(tensors_in(out), source.expected("model"))
    probe = load_file(source.root / "expected" / "megatron_logits.safetensors")
    torch.testing.assert_close(logits_of(out, probe["input_ids"]), probe["logits"], atol=1e-4, rtol=0)


@pytest.mark.parametrize("save", [as_bridge, lambda source: as_bridge(source, nested=True), as_nemo])
def test_converts_and_reshards_with_no_options(case, tmp_path, out, save):
    source = case("qwen2_dist_tp2_pp2_tied")
    run = save(source)
    zero2hf.convert(run, out)
    assert_is_the_model(out, source)
    assert len(transformers.PreTrainedTokenizerFast.from_pretrained(out)) == 300
    assert zero2hf.verify(run, out).ok
    zero2hf.reshard(run, tmp_path / "ranks", format="torch", tp=1, pp=1)
    assert_same(dict(zero2hf.iter_weights(tmp_path / "ranks")), tensors_in(out))


def test_llama3_scaling_of_a_provider_class(case, out):
    bands = {"low_freq_factor": 1.0, "high_freq_factor": 4.0}
    zero2hf.convert(as_bridge(case("qwen3_dist_tp2"), scale_factor=32.0, old_context_len=8192, **bands), out)
    config = json.loads((out / "config.json").read_text())
    assert (config.get("rope_parameters") or config["rope_scaling"])["factor"] == 32


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rotary_base": 77}, "rotary_base is 77"),
        ({"transformer_layer_spec": function("my.layers.spec")}, r"my\.layers\.spec"),
        ({"_target_": "my.Provider"}, r"my\.Provider"),
        ({"activation_func": function("torch.nn.functional.relu")}, "swiglu is False"),
    ],
)
def test_a_run_config_outranks_the_base_models(case, out, changes, message):
    source = case("qwen3_dist_tp2")
    with pytest.raises(zero2hf.ModelError, match=message):
        zero2hf.convert(as_bridge(source, **changes), out, config=source.root / "expected" / "model")


def test_a_damaged_run_config(case, out):
    source = case("qwen3_dist_tp2")
    as_bridge(source)
    source.file("run_config.yaml").write_text("model: [")
    with pytest.raises(zero2hf.CheckpointError, match=r"run_config\.yaml is damaged"):
        zero2hf.convert(source.checkpoint, out)


@pytest.mark.parametrize("hint", [None, 297])
def test_the_named_tokenizer_gives_the_vocabulary(case, out, hint):
    source = case("qwen2_dist_tp2_pp2_tied")
    save_tokenizer(source.root / "tokenizers" / "mine", 297, added=3)
    set_args(source, vocab_size=hint, tokenizer_type="HuggingFaceTokenizer", tokenizer_model="tokenizers/mine")
    zero2hf.convert(source.checkpoint, out)
    assert_is_the_model(out, source)
    assert (out / "tokenizer.json").exists()


def test_ms_swift_names_its_model_instead_of_its_shape(case, out):
    source = case("qwen3_dist_tp2")
    with editing(source.file("common.pt")) as state:
        state["args"] = type(state["args"])(model_dir=str(source.root / "expected" / "model"))
    zero2hf.convert(source.checkpoint, out)
    assert_is_the_model(out, source)
