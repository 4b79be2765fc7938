"""Against what Megatron-LM's own parser, builder, saver and loader did. scripts/megatron_sweep records it."""

import dataclasses
import inspect
import json
import math
import shutil
import tarfile
from importlib.metadata import version

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file
from tokenizers import Tokenizer, models

import zero2hf
from tests.formats.megatron.support import ARCHIVE, editing, logits_of, save_model, saved_args, saved_tensors
from tests.support import assert_same, edit_json, tensors_in, unpack
from zero2hf.formats.megatron.families.inventory import kind_of, unknown_settings

RECORDS = ARCHIVE.with_name("megatron_lm.tar.xz")
with tarfile.open(RECORDS) as archive:
    SWEEP = json.load(archive.extractfile("./sweep.json"))
FLAGS = {flag for flags in SWEEP["flags"].values() for flag in flags}
TOKENS = 100
ABSENT = object()
RECORD_AGAIN = "Run python -m scripts.megatron_sweep CHECKOUT --record."


def names_of(direction, verdict):
    keys = (key.split("/") for key, found in SWEEP["verdicts"].items() if found == verdict)
    return [name for folder, name in keys if folder == direction]


@pytest.fixture(scope="module")
def records(tmp_path_factory):
    return unpack(RECORDS, tmp_path_factory.mktemp("megatron_lm"))


@pytest.fixture
def saved(records, tmp_path):
    """A copy of a recorded checkpoint, with other arguments."""

    def copy(name, **changes):
        checkpoint = shutil.copytree(records / "to_hf" / name, tmp_path / name) / "checkpoint"
        for path in checkpoint.rglob("*.pt") if changes else ():
            with editing(path) as state:
                args = vars(state["args"]) | changes
                state["args"].__dict__ = {name: value for name, value in args.items() if value is not ABSENT}
        return checkpoint

    return copy


def assert_same_logits(model, checkpoint):
    recorded = load_file(checkpoint.with_name("logits.safetensors"))
    found = logits_of(model, recorded["tokens"])[:, -recorded["logits"].shape[1] :, :TOKENS]
    torch.testing.assert_close(found, recorded["logits"], atol=2e-4, rtol=0)


def config_of(model):
    return json.loads((model / "config.json").read_text())


@pytest.mark.parametrize("name", names_of("to_hf", "same"))
def test_logits_are_the_trainers(saved, out, name):
    checkpoint = saved(name)
    zero2hf.convert(checkpoint, out, vocab_size=TOKENS)
    assert_same_logits(out, checkpoint)


@pytest.mark.parametrize("name", names_of("to_hf", "refused"))
def test_another_function_is_refused(saved, out, name):
    with pytest.raises(zero2hf.ModelError, match=r"fit no family|do not fit|would not compute"):
        zero2hf.convert(saved(name), out, vocab_size=TOKENS)
    assert not out.exists()


@pytest.mark.parametrize("name", names_of("to_megatron", "same"))
def test_flags_are_those_that_built_the_model(records, tmp_path, out, name):
    case = json.loads((records / "to_megatron" / name / "case.json").read_text())
    model = save_model(case["model"], tmp_path / "model", **case["changes"])
    flags = zero2hf.reshard(model, out, layer_spec="local", dry_run=True, **case["options"]).megatron_args
    found, recorded = (set(f" {' '.join(words)}".split(" --")) for words in (flags[:-2], case["flags"]))
    assert found == recorded, RECORD_AGAIN


@pytest.mark.parametrize(
    ("name", "setting"),
    [
        ("llama32", "rope_scaling_factor"),
        ("llama_linear", "rotary_seq_len_interpolation_factor"),
        ("qwen3_yarn", "rope_scaling"),
        ("deepseek_beta", "beta_fast"),
    ],
)
def test_what_no_flag_builds_must_be_accepted(records, tmp_path, out, name, setting):
    case = json.loads((records / "to_megatron" / name / "case.json").read_text())
    model = save_model(case["model"], tmp_path / "model", **case["changes"])
    with pytest.raises(zero2hf.ModelError, match=f"pass --accept-difference {setting}\\.$"):
        zero2hf.reshard(model, out)
    result = zero2hf.reshard(model, out, accept_difference=setting.replace("_", "-"))
    assert setting in result.warnings[0] and saved_args(out)["accepted_differences"] == [setting]
    assert {word for word in result.megatron_args if word.startswith("--")} <= FLAGS
    zero2hf.convert(out, tmp_path / "back")  # nothing was trained, so it is still the same model
    tokens = torch.arange(64)[None]
    assert torch.equal(logits_of(tmp_path / "back", tokens), logits_of(model, tokens))


def test_every_argument_that_reaches_the_model_is_known():
    from megatron.core.models.gpt import GPTModel
    from megatron.core.transformer import MLATransformerConfig

    assert SWEEP["release"] == version("megatron-core"), RECORD_AGAIN
    fields = [field.name for field in dataclasses.fields(MLATransformerConfig)]
    assert [name for name in (*fields, *SWEEP["read"]) if not kind_of(name)] == []
    assert list(unknown_settings(dict.fromkeys(SWEEP["flags"], True))) == []
    assert set(inspect.signature(GPTModel.__init__).parameters) == {
        *("self", "config", "transformer_layer_spec", "mtp_block_spec", "vocab_size", "max_sequence_length"),
        *("pre_process", "post_process", "vp_stage", "pg_collection", "parallel_output", "fp16_lm_cross_entropy"),
        *("scatter_embedding_sequence_parallel", "share_embeddings_and_output_weights", "position_embedding_type"),
        *("rotary_percent", "rotary_base", "rope_scaling", "rope_scaling_factor", "seq_len_interpolation_factor"),
    }


@pytest.mark.parametrize(
    ("name", "flags"),
    [
        ("llama_clamped", ("--no-bias-swiglu-fusion", "--activation-func-clamp-value 0.5", "--hidden-dropout 0.1")),
        ("mixtral_sinkhorn", ("--moe-router-load-balancing-type sinkhorn", "--padded-vocab-size 128")),
        ("deepseek_yarn", ("--mscale-all-dim 0.7", "--kv-channels 8")),
    ],
)
def test_flags_of_a_trained_model(saved, out, name, flags):
    printed = zero2hf.reshard(saved(name), out, dry_run=True).megatron_args
    assert all(f" {flag} " in f" {' '.join(printed)} " for flag in flags)
    assert {word for word in printed if word.startswith("--")} <= FLAGS


def test_a_config_with_the_ignored_factor(saved, out, tmp_path):
    checkpoint = saved("llama3_factor_ignored")
    base = zero2hf.convert(checkpoint, tmp_path / "base", vocab_size=TOKENS).model_dir
    edit_json(base / "config.json", rope_parameters=config_of(base)["rope_parameters"] | {"factor": 32.0})
    with pytest.raises(zero2hf.ModelError, match=r"saved a rope_scaling_factor of 32\.0, but builds its RoPE with 8"):
        zero2hf.convert(checkpoint, out, config=base)
    zero2hf.convert(checkpoint, out, config=base, accept_difference="rope_scaling_factor")
    assert config_of(out)["rope_parameters"]["factor"] == 32
    manifest = json.loads(next(out.glob("*zero2hf*.json")).read_text())
    assert manifest["options"]["accept_difference"] == ["rope_scaling_factor"]
    assert not zero2hf.verify(checkpoint, out).ok  # the manifest records a difference, and excuses none
    assert zero2hf.verify(checkpoint, out, accept_difference="rope_scaling_factor").ok


_LLAMA3 = {"factor": 8.0, "low_freq_factor": 1.0, "high_freq_factor": 4.0, "original_max_position_embeddings": 8192}
_YARN = {"type": "yarn", "factor": 4.0, "original_max_position_embeddings": 4096}
_SLOPE = 0.1 * math.log(4)
# Before 0.14 the softmax took `mscale`. This gives the sines the amplitude that the recorded ones have.
_ALL_DIM = ((1 + 0.7 * _SLOPE) ** 2 / (1 + _SLOPE) - 1) / _SLOPE
_BEFORE_014 = {"cache_mla_latents": ABSENT, "rope_type": ABSENT, "max_position_embeddings": 4096}


@pytest.mark.parametrize(
    ("name", "changes"),
    [
        ("llama3", {"use_rope_scaling": False, "rope_scaling": _LLAMA3 | {"rope_type": "llama3"}}),
        ("llama", {"rotary_seq_len_interpolation_factor": 1, "patch_tokenizer_type": "Qwen2Tokenizer"}),
        ("deepseek_yarn", {"mscale_all_dim": 0.0, "rope_scaling": _YARN | {"mscale": 1.0, "mscale_all_dim": 0.7}}),
        ("deepseek_yarn", _BEFORE_014 | {"mscale": 0.7, "mscale_all_dim": _ALL_DIM}),
    ],
)
def test_the_same_rope_as_others_spell_it(saved, out, name, changes):
    checkpoint = saved(name, **changes)
    zero2hf.convert(checkpoint, out, vocab_size=TOKENS)
    assert_same_logits(out, checkpoint)


@pytest.mark.parametrize(
    ("name", "changes", "expected"),
    [
        ("llama3_factor_ignored", {"rope_scaling": None}, {"factor": 32.0}),  # ms-swift
        ("qwen3", {"rope_scaling": _YARN}, {"rope_type": "yarn", "factor": 4.0}),
        ("llama_interpolation_ignored", {"yarn_beta_fast": None}, {"rope_type": "linear", "factor": 4.0}),  # 0.19
        ("deepseek_yarn", {"cache_mla_latents": ABSENT}, {"original_max_position_embeddings": 16384}),
    ],
)
def test_what_other_trainers_pass_on(saved, out, name, changes, expected):
    zero2hf.convert(saved(name, **changes), out, vocab_size=TOKENS)
    assert config_of(out)["rope_parameters"].items() >= expected.items()


@pytest.mark.parametrize("hint", [None, 90])
def test_added_tokens_are_no_padding(saved, tmp_path, out, hint):
    checkpoint = saved("qwen2", tokenizer_type="HuggingFaceTokenizer", tokenizer_model="words", vocab_size=hint)
    words = Tokenizer(models.WordLevel({f"t{number}": number for number in range(90)}, unk_token="t0"))
    words.add_tokens([f"added{number}" for number in range(13)])
    transformers.PreTrainedTokenizerFast(tokenizer_object=words).save_pretrained(tmp_path / "words")
    with pytest.raises(zero2hf.ModelError, match=r"by the tokenizer in .*words, .* at least 103 tokens"):
        zero2hf.convert(checkpoint, out, vocab_size=TOKENS)
    zero2hf.convert(checkpoint, out)
    assert config_of(out)["vocab_size"] == 103 and (out / "tokenizer.json").exists()


@pytest.mark.parametrize("name", ["deepseek_mtp", "glm4_moe_mtp"])
def test_transformers_drafts_with_the_mtp_layer(saved, out, name):
    from transformers.modeling_layers import MtpModel

    checkpoint = saved(name)
    zero2hf.convert(checkpoint, out, vocab_size=TOKENS)
    assert zero2hf.verify(checkpoint, out).ok
    model = transformers.AutoModelForCausalLM.from_pretrained(out, dtype=torch.float32)
    model._keys_to_ignore_on_load_unexpected = [
        r"model\.layers\.2.*"
    ]  # it looks for the number that the layer has in the released model
    recorded = load_file(checkpoint.with_name("logits.safetensors"))
    tokens = recorded["tokens"]
    with torch.no_grad():
        hidden = model.model(tokens).last_hidden_state[:, :-1]
        positions = torch.arange(1, tokens.shape[1])[None]
        drafted = MtpModel.from_pretrained(model).forward_layer(0, hidden, positions, None, input_ids=tokens[:, 1:])
    torch.testing.assert_close(drafted[:, -len(recorded["mtp"]) :], recorded["mtp"][None], atol=2e-4, rtol=0)


def test_mtp_layers_go_back_or_beside(saved, tmp_path, out):
    checkpoint, model = saved("deepseek_mtp"), tmp_path / "model"
    zero2hf.convert(checkpoint, model, vocab_size=TOKENS)
    assert "--mtp-num-layers" in zero2hf.reshard(model, out, layer_spec="local").megatron_args
    assert_same(saved_tensors(out, TOKENS), saved_tensors(checkpoint, TOKENS))
    assert zero2hf.verify(model, out).ok

    zero2hf.convert(checkpoint, tmp_path / "beside", vocab_size=TOKENS, extra="mtp.*")
    assert zero2hf.verify(checkpoint, tmp_path / "beside").ok
    promised = [transformers.AutoConfig.from_pretrained(tmp_path / name).num_mtp_layers for name in ("model", "beside")]
    assert promised == [1, 0]

    tensors = {name: tensor.clone() for name, tensor in tensors_in(model).items()}
    del tensors["model.layers.2.self_attn.o_proj.weight"]
    save_file(tensors, model / "model.safetensors")
    (model / "zero2hf.json").unlink()  # or its checksums would give the edit away first
    with pytest.raises(zero2hf.ModelError, match=r"linear_proj\.weight' is missing.*--extra 'model\.layers\.2\.\*'"):
        zero2hf.reshard(model, tmp_path / "lacking")
    without = zero2hf.reshard(model, tmp_path / "without", extra="model.layers.2.*")
    assert "--mtp-num-layers" not in without.megatron_args


@pytest.mark.parametrize(
    ("experts", "name"), [("grouped", "mixtral_grouped_per_rank"), ("sequential", "mixtral_per_rank")]
)
def test_experts_in_the_form_that_the_trainer_saves(saved, out, experts, name):
    checkpoint = saved(name)
    model = zero2hf.convert(checkpoint, vocab_size=TOKENS).model_dir
    result = zero2hf.reshard(model, out, format="torch", layer_spec="local", experts=experts)
    assert ("--moe-grouped-gemm" in result.megatron_args) == (experts == "grouped")
    assert_same(saved_tensors(out, TOKENS), saved_tensors(checkpoint, TOKENS))
