"""torchtitan's names, judged by the logits of its architecture as written out here, with its own rotary embedding."""

import pytest
import torch
import torch.distributed.checkpoint as dcp
import transformers
from torch.nn import functional

import zero2hf
from tests.support import edit_json, load_strictly

WIDTH, HEADS, GROUPS, HEAD, INNER, EXPERTS, TOKENS = 16, 4, 2, 8, 12, 3, 11
SIZES = {
    "vocab_size": TOKENS,
    "hidden_size": WIDTH,
    "intermediate_size": INNER,
    "num_hidden_layers": 1,
    "rms_norm_eps": 1e-5,
}
SIZES |= {"num_attention_heads": HEADS, "num_key_value_heads": GROUPS, "head_dim": HEAD}
MOE = {"moe_intermediate_size": INNER, "num_experts": EXPERTS, "num_experts_per_tok": 2, "norm_topk_prob": True}
CONFIGS = {
    "llama": lambda: transformers.LlamaConfig(**SIZES, architectures=["LlamaForCausalLM"]),
    "qwen3": lambda: transformers.Qwen3Config(**SIZES, architectures=["Qwen3ForCausalLM"]),
    "qwen3_moe": lambda: transformers.Qwen3MoeConfig(**SIZES, **MOE, architectures=["Qwen3MoeForCausalLM"]),
}
RENAMED_IN_0_3 = {
    **{f"attention.w{letter}": f"attention.qkv_linear.w{letter}" for letter in "qkv"},
    **{f"experts.w{n}": f"routed_experts.inner_experts.w{n}_{axes}" for n, axes in enumerate(("EFD", "EDF", "EFD"), 1)},
    "expert_bias": "expert_bias_E",
    "output.": "lm_head.",
}


def new_state(family):
    shapes = {"attention.wq": (HEADS * HEAD, WIDTH), "attention.wo": (WIDTH, HEADS * HEAD)}
    shapes |= dict.fromkeys(("attention.wk", "attention.wv"), (GROUPS * HEAD, WIDTH))
    shapes |= dict.fromkeys(("attention_norm", "ffn_norm"), (WIDTH,))
    shapes |= dict.fromkeys(("attention.q_norm", "attention.k_norm") if family != "llama" else (), (HEAD,))
    mlp = {"w1": (INNER, WIDTH), "w2": (WIDTH, INNER), "w3": (INNER, WIDTH)}
    torch.manual_seed(0)
    state = {name: torch.randn(TOKENS, WIDTH) for name in ("tok_embeddings.weight", "output.weight")}
    if family == "qwen3_moe":
        shapes["moe.router.gate"] = (EXPERTS, WIDTH)
        state |= {f"layers.0.moe.experts.{name}": torch.randn(EXPERTS, *shape) / 3 for name, shape in mlp.items()}
        state["layers.0.moe.expert_bias"] = torch.zeros(EXPERTS)
    else:
        shapes |= {f"feed_forward.{name}": shape for name, shape in mlp.items()}
    state |= {f"layers.0.{name}.weight": torch.randn(shape) / 2 for name, shape in shapes.items()}
    return state | {"norm.weight": torch.randn(WIDTH)}


def logits_of(state, tokens, family):
    def weight(name):
        return state[f"layers.0.{name}.weight"]

    def norm(x, scale):
        return functional.rms_norm(x, scale.shape, scale, 1e-5)

    def rotated(x):
        angles = torch.outer(torch.arange(len(tokens)), 10000 ** (-torch.arange(0, HEAD, 2) / HEAD))
        turns = torch.polar(torch.ones_like(angles), angles)
        if family == "llama":
            return torch.view_as_real(torch.complex(x[..., ::2], x[..., 1::2]) * turns).flatten(-2)
        turned = torch.complex(*x.chunk(2, -1)) * turns
        return torch.cat([turned.real, turned.imag], -1)

    def mlp(x, w1, w2, w3):
        return (functional.silu(x @ w1.T) * (x @ w3.T)) @ w2.T

    x = state["tok_embeddings.weight"][tokens]
    h = norm(x, weight("attention_norm"))
    q, k, v = ((h @ weight(f"attention.w{n}").T).view(len(tokens), -1, HEAD).transpose(0, 1) for n in "qkv")
    if family != "llama":
        q, k = norm(q, weight("attention.q_norm")), norm(k, weight("attention.k_norm"))
    mixed = functional.scaled_dot_product_attention(rotated(q), rotated(k), v, is_causal=True, enable_gqa=True)
    x = x + mixed.transpose(0, 1).flatten(1) @ weight("attention.wo").T
    h = norm(x, weight("ffn_norm"))
    if family == "qwen3_moe":
        scores, chosen = (h @ weight("moe.router.gate").T).softmax(-1).topk(2)
        shares = torch.zeros(len(tokens), EXPERTS).scatter(1, chosen, scores / scores.sum(-1, keepdim=True))
        for expert in range(EXPERTS):
            x = x + shares[:, [expert]] * mlp(h, *(state[f"layers.0.moe.experts.w{n}"][expert] for n in "123"))
    else:
        x = x + mlp(h, *(weight(f"feed_forward.w{n}") for n in "123"))
    return norm(x, state["norm.weight"]) @ state["output.weight"].T


def save(state, family, folder):
    CONFIGS[family]().save_pretrained(folder / "base")
    loop = {"train_state": {"step": 7}, "dataloader": {"dp_rank_0": torch.ones(2)}}
    optimizer = {"state.norm.weight.exp_avg": torch.ones(WIDTH), "param_groups.norm.weight.lr": 0.1}
    dcp.save(state | loop | {"optimizer": optimizer}, checkpoint_id=folder / "run" / "step-7", no_dist=True)


@pytest.mark.parametrize("renames", [{}, RENAMED_IN_0_3], ids=["0.2", "0.3"])
@pytest.mark.parametrize("family", CONFIGS)
def test_the_export_computes_what_torchtitan_does(tmp_path, out, family, renames):
    state = saved = new_state(family)
    for old, new in renames.items():
        saved = {name.replace(old, new): tensor for name, tensor in saved.items()}
    save(saved, family, tmp_path)
    result = zero2hf.convert(tmp_path / "run", out, config=tmp_path / "base")
    assert result.step == 7 and not result.extra_tensors
    tokens = torch.tensor([3, 1, 4, 1, 5, 9, 2])
    found = load_strictly(out)(tokens[None]).logits[0]
    torch.testing.assert_close(found, logits_of(state, tokens, family), atol=1e-4, rtol=1e-4)
    assert zero2hf.verify(tmp_path / "run" / "step-7", out).ok
    assert zero2hf.open_checkpoint(tmp_path / "run").keys() == saved.keys()
    assert zero2hf.inspect(tmp_path / "run" / "step-7").trainer == "torchtitan"


def test_an_expert_bias_that_training_moved_is_refused(tmp_path, out):
    save(new_state("qwen3_moe") | {"layers.0.moe.expert_bias": torch.tensor([0, 1e-3, 0])}, "qwen3_moe", tmp_path)
    with pytest.raises(zero2hf.ModelError, match=r"layers\.0\.moe\.expert_bias is not zero"):
        zero2hf.convert(tmp_path / "run", out, config=tmp_path / "base")
    assert not out.exists()


@pytest.mark.parametrize("model_type", ["qwen3", "qwen2"])
def test_the_config_of_another_family_is_refused(tmp_path, out, model_type):
    save(new_state("llama"), "llama", tmp_path)
    edit_json(tmp_path / "base" / "config.json", model_type=model_type, architectures=None)
    with pytest.raises(zero2hf.ModelError):
        zero2hf.convert(tmp_path / "run", out, config=tmp_path / "base")
    assert not out.exists()
