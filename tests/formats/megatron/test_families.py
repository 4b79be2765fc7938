"""What is particular to single families. `test_real_megatron.py` takes the others there and back."""

import pytest
import torch
from safetensors.torch import save_file

import zero2hf
from tests.formats.megatron.support import TOKENS, VOCABULARY, logits_of, save_model
from tests.support import assert_same, cast, tensors_in


def test_nemotron(megatron, tmp_path):
    """megatron-core builds zero-centred norms only with Transformer Engine, so it runs plain ones that hold 1 more."""
    model = save_model("nemotron", tmp_path / "model")
    expected, tensors = logits_of(model, TOKENS), {name: t.clone() for name, t in tensors_in(model).items()}
    assert "--apply-layernorm-1p" in zero2hf.reshard(model, tmp_path / "written", format="torch", tp=2).megatron_args
    zero2hf.convert(tmp_path / "written", tmp_path / "back")
    assert_same(tensors_in(tmp_path / "back"), tensors)
    assert torch.equal(logits_of(tmp_path / "back", TOKENS), expected)

    plain = {name: t + name.endswith("norm.weight") for name, t in cast(tensors, torch.float32).items()}
    save_file(plain, model / "model.safetensors")
    flags = zero2hf.reshard(model, tmp_path / "plain", layer_spec="local", tp=2).megatron_args
    torch.save(TOKENS, tmp_path / "tokens.pt")
    megatron(flags=flags, folder=tmp_path, tokens=VOCABULARY, changes={"layernorm_zero_centered_gamma": False})
    torch.testing.assert_close(torch.load(tmp_path / "logits.pt")[..., :VOCABULARY], expected, atol=3e-5, rtol=0)


@pytest.mark.parametrize("windows", ["ssss", "ffff", "sssf", "fssf"])
def test_gpt_oss_keeps_its_windows(tmp_path, out, windows):
    kinds = [{"s": "sliding_attention", "f": "full_attention"}[letter] for letter in windows]
    model = save_model("gpt_oss", tmp_path / "model", layer_types=kinds)
    zero2hf.reshard(model, tmp_path / "written")
    zero2hf.convert(tmp_path / "written", out)
    assert torch.equal(logits_of(out, TOKENS), logits_of(model, TOKENS))


def test_experts_with_biases_are_not_cut(tmp_path, out):
    model = save_model("gpt_oss", tmp_path / "model")
    assert zero2hf.reshard(model, out, tp=2, dry_run=True).etp == 1
    with pytest.raises(zero2hf.UsageError, match="experts that have biases"):
        zero2hf.reshard(model, out, tp=2, etp=2)


def test_deepseek_v2_ranks_a_group_by_its_best_expert(tmp_path, out):
    with pytest.raises(zero2hf.ModelError, match="ranks a group by its 1 best"):
        zero2hf.reshard(save_model("deepseek_v2", tmp_path / "limited", num_experts_per_tok=4), out)
    greedy = save_model("deepseek_v2", tmp_path / "greedy", num_experts_per_tok=4, topk_method="greedy")
    assert "--moe-router-num-groups" not in zero2hf.reshard(greedy, out).megatron_args
