"""megatron-core loads what `reshard` wrote and gives transformers' logits; then `convert` reads what it saves."""

import json

import pytest
import torch

import zero2hf
from tests.formats.megatron.support import MODELS, TOKENS, VOCABULARY, logits_of, save_model
from tests.support import assert_same, tensors_in

PHI3 = {
    "extends": "mistral",
    "model_type": "phi3",
    "architecture": "Phi3ForCausalLM",
    "tensors": {
        "decoder.layers.{layer}.self_attention.linear_qkv.{kind}": ["model.layers.{layer}.self_attn.qkv_proj.{kind}"],
        "decoder.layers.{layer}.mlp.linear_fc1.{kind}": ["model.layers.{layer}.mlp.gate_up_proj.{kind}"],
    },
}


@pytest.fixture
def there_and_back(megatron, tmp_path):
    def check(name, changes=None, family=None, **layout):
        model = save_model(name, tmp_path / "model")
        result = zero2hf.reshard(model, tmp_path / "written", layer_spec="local", family=family, **layout)
        torch.save(TOKENS, tmp_path / "tokens.pt")
        megatron(flags=result.megatron_args, folder=tmp_path, tokens=VOCABULARY, changes=changes or {})
        expected = logits_of(model, TOKENS)
        if "moe_grouped_gemm" not in (changes or {}):
            found = torch.load(tmp_path / "logits.pt")[..., :VOCABULARY]
            torch.testing.assert_close(found, expected, atol=3e-5, rtol=0)

        # With no config: it comes from the arguments.
        for saved in ("torch", "torch_dist", "written"):
            zero2hf.convert(tmp_path / saved, tmp_path / f"from_{saved}", family=family)
            assert_same(tensors_in(tmp_path / f"from_{saved}"), tensors_in(model))
            assert torch.equal(logits_of(tmp_path / f"from_{saved}", TOKENS), expected)
        assert zero2hf.verify(tmp_path / "torch", model, family=family).ok

    return check


@pytest.mark.parametrize("file_format", ["torch_dist", "torch"])
@pytest.mark.parametrize("name", MODELS)
def test_family(there_and_back, name, file_format):
    has_experts = any("experts" in key for key in MODELS[name][1])
    there_and_back(name, format=file_format, tp=2, pp=2, ep=2 if has_experts and file_format == "torch" else 1)


@pytest.mark.parametrize(
    ("name", "file_format"),
    [
        ("gpt2_exact_gelu", "torch_dist"),
        ("llama_biased", "torch"),
        ("llama_one_group", "torch"),
        ("deepseek_plain", "torch_dist"),
    ],
)
def test_variant(there_and_back, name, file_format):
    there_and_back(name, format=file_format, tp=2, padded_vocab_size=152, max_shard_size="20KB")


def test_a_users_family(there_and_back, tmp_path):
    (tmp_path / "phi3.json").write_text(json.dumps(PHI3))
    there_and_back("phi3", family=tmp_path / "phi3.json", format="torch", tp=2)


def test_expert_tp_below_tp(there_and_back):
    there_and_back("qwen2_moe", {"expert_tensor_parallel_size": 1}, tp=2, ep=2)


def test_virtual_stages_and_singleton_shards(there_and_back):
    there_and_back("qwen3_moe", {"virtual_pipeline_model_parallel_size": 2, "singleton_local_shards": True}, pp=2)


def test_grouped_experts(there_and_back):
    there_and_back("mixtral", {"moe_grouped_gemm": True, "moe_use_legacy_grouped_gemm": True}, tp=2, ep=2)
