"""Each fault is named, and nothing is written."""

import json
import os
import shutil

import pytest
import torch
from safetensors.torch import load_file

import zero2hf
from tests.formats.megatron.support import editing, set_args
from tests.support import assert_same, bits, edit_json, flip_bit, run_cli, tensors_in

FC2 = "decoder.layers.mlp.linear_fc2.weight"


@pytest.fixture
def refused(out):
    def check(source, message, **options):
        with pytest.raises(zero2hf.Error, match=message):
            zero2hf.convert(source.checkpoint, out, **options)
        assert not out.exists()

    return check


@pytest.mark.parametrize(
    ("name", "pattern", "message"),
    [
        ("llama_torch_tp2_pp2", "mp_rank_01_000", "lacks mp_rank_01_000/model_optim_rng.pt"),
        ("llama_torch_tp2_pp2", "mp_rank_0?_001", "lacks mp_rank_00_001/.*, mp_rank_01_001/"),
        ("llama_torch_tp1_pp3_uneven", "mp_rank_00_001", "lacks mp_rank_00_001/"),
        ("llama_torch_tp2_pp1", "mp_rank_01", "lacks mp_rank_01/"),
        ("llama_torch_tp2_pp1", "mp_rank_00/*.pt", "lacks mp_rank_00/"),
        ("mixtral_torch_ep2", "mp_rank_00_001", "lacks mp_rank_00_001/"),
        ("llama_dist_tp2_pp2", "__2_0.distcp", "lacks __2_0.distcp"),
        ("llama_dist_tp2_pp2", ".metadata", r"lacks \.metadata"),
        ("llama_dist_tp2_pp2", "common.pt", "lacks common.pt"),
        ("llama_dist_tp2_pp2_mcore021", "metadata.json", "lacks metadata.json"),
    ],
)
def test_missing_file(case, refused, name, pattern, message):
    source = case(name)
    for path in list(source.checkpoint.rglob(pattern)):
        shutil.rmtree(path) if path.is_dir() else path.unlink()
    refused(source, message)
    assert not zero2hf.inspect(source.checkpoint).ok and not zero2hf.verify(source.checkpoint).ok


def test_truncated_file(case, refused):
    source = case("qwen3_dist_tp2")
    os.truncate(source.file("__1_0.distcp"), 1000)
    refused(source, "__1_0.distcp is damaged.*truncated")


def test_flipped_bit(case, refused):
    source = case("qwen3_dist_tp2")
    row = bits(source.expected("model")["lm_head.weight"][3])
    path = next(path for path in source.checkpoint.rglob("*.distcp") if row in path.read_bytes())
    flip_bit(path, path.read_bytes().index(row))
    refused(source, f"{path.name}.*CRC")
    assert path.name in zero2hf.verify(source.checkpoint).faults[0]


def test_verify_reads_the_optimizer(case):
    source = case("small_llama_dist_tp2_dp2_optimizer")
    with editing(source.file(".metadata")) as table:
        place = max((p for i, p in table.storage_data.items() if "exp_avg" in i.fqn), key=lambda place: place.length)
    flip_bit(source.file(place.relative_path), place.offset + place.length // 2)
    assert place.relative_path in zero2hf.verify(source.checkpoint).faults[0]


@pytest.mark.parametrize(
    ("change", "message"),
    [
        (lambda chunks: chunks.pop(), "leave a gap"),
        (lambda chunks: chunks.clear(), "leave a gap"),
        (lambda chunks: chunks.append(chunks[0]), "overlap"),
        (lambda chunks: setattr(chunks[0], "sizes", torch.Size([2, 48, 40])), "overlap"),
    ],
)
def test_chunks_must_cover_the_tensor(case, refused, change, message):
    source = case("llama_dist_tp2_pp2")
    with editing(source.file(".metadata")) as table:
        table.state_dict_metadata[FC2].chunks.sort(key=lambda chunk: chunk.offsets)
        change(table.state_dict_metadata[FC2].chunks)
    refused(source, f"chunks of {FC2} {message}")


@pytest.mark.parametrize(
    ("name", "rank", "tensor"),
    [
        ("qwen2_torch_tp2_pp2_tied", "01_000", "decoder.layers.0.input_layernorm.weight"),
        ("qwen2_torch_tp2_pp2_tied", "01_001", "output_layer.weight"),
        ("mixtral_torch_ep2", "00_001", "decoder.layers.1.self_attention.linear_proj.weight"),
    ],
)
def test_copies_must_agree(case, refused, name, rank, tensor):
    source = case(name)
    with editing(source.file(f"mp_rank_{rank}/*.pt")) as state:
        state["model"][tensor].view(-1)[-1] += 1
    refused(source, f"{tensor} in .* differs from the copy")
    assert not zero2hf.verify(source.checkpoint).ok


def test_ranks_of_different_saves(case, refused):
    source = case("llama_torch_tp1_pp2")
    with editing(source.file("mp_rank_00_001/*.pt")) as state:
        state["iteration"] = 20
    refused(source, "mp_rank_00_001.* is of iteration 20")
    shutil.copytree(source.file("mp_rank_00_000"), source.checkpoint / "iter_0000010" / "mp_rank_01_000")
    refused(source, "mp_rank_01_000, which is no rank")


def test_unknown_tensor(case, refused, out):
    source, sliced = case("qwen2_torch_tp1_pp1_tied"), case("qwen2_torch_tp2_pp2_tied")
    for path in (source.file("*.pt"), *sliced.checkpoint.rglob("*_001/*.pt")):
        with editing(path) as state:
            state["model"]["value_head.weight"] = torch.ones(2, 48)
    with pytest.raises(zero2hf.ModelError, match=r"No rule says how value_head\.weight in"):
        zero2hf.reshard(sliced.checkpoint, out, tp=1)
    assert zero2hf.reshard(sliced.checkpoint, out, tp=1, extra="value_head.weight", dry_run=True).tp == 1
    apart = zero2hf.convert(sliced.checkpoint, out, extra="value_head.*", dry_run=True).extra_tensors
    assert apart == ("value_head.weight.tp_rank_0", "value_head.weight.tp_rank_1")
    refused(sliced, r"how value_head\.weight .* is cut .*--extra", raw=True)
    refused(source, "value_head.weight, which the family qwen2 does not know")
    zero2hf.convert(source.checkpoint, out, extra="value_head.*")
    assert_same(load_file(out / "extra_tensors.safetensors"), {"value_head.weight": torch.ones(2, 48)})


def test_unsharded_tensor(case, refused):
    source = case("qwen3_dist_tp2")
    with editing(source.file("common.pt")) as state:
        state["model"] = {"scale": torch.ones(2)}
    refused(source, "common.pt holds tensors of the model")


def test_missing_tensor(case, refused):
    source = case("qwen3_dist_tp2")
    with editing(source.file(".metadata")) as table:
        del table.state_dict_metadata["output_layer.weight"]
    refused(source, "nothing for lm_head.weight")


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 1e4}}, "rotary_base is 500000, not 10000"),
        ({"rms_norm_eps": 1e-6}, "layernorm_epsilon is 1e-05, not 1e-06"),
        ({"num_attention_heads": 4, "num_key_value_heads": 2, "head_dim": 12}, "num_attention_heads is 8, not 4"),
        ({"tie_word_embeddings": True}, "untie_embeddings_and_output_weights is True"),
        ({"intermediate_size": 96}, r"down_proj.weight has the shape \[48, 80\]"),
        ({"vocab_size": 300}, "256 rows, too few"),
        ({"vocab_size": 250}, "at least 256 tokens"),
        ({"hidden_act": "gelu"}, "hidden_act is 'gelu'"),
        ({"model_type": "qwen2"}, "add_qkv_bias is False"),
        ({"model_type": "mistral", "sliding_window": 8}, "window_size is None"),
        ({"model_type": "falcon"}, "no Megatron family"),
    ],
)
def test_config_that_does_not_fit(case, refused, changes, message):
    source = case("llama_dist_tp2_pp2")
    set_args(source, window_size=None)
    edit_json(source.root / "expected" / "model" / "config.json", **changes)
    refused(source, message, config=source.root / "expected" / "model")


@pytest.mark.parametrize(
    "changes",
    [
        {"rotary_interleaved": True},
        {"rotary_percent": 0.5},
        {"moe_router_pre_softmax": True},
        {"moe_router_force_load_balancing": True},
    ],
)
def test_arguments_that_the_family_cannot_express(case, refused, changes):
    source = case("mixtral_dist_ep2")
    set_args(source, **changes)
    for options in ({}, {"family": "mixtral"}, {"config": source.root / "expected" / "model"}):
        refused(source, f"{next(iter(changes))} is", **options)


@pytest.mark.parametrize("kind", ["sinkhorn", ["sinkhorn"]])
def test_sinkhorn_routing_is_another_model(case, refused, kind):
    source = case("mixtral_dist_ep2")
    set_args(source, moe_router_load_balancing_type=kind)
    refused(source, "for mixtral, .*'sinkhorn'")
    refused(source, "'sinkhorn'", config=source.root / "expected" / "model")


@pytest.mark.parametrize(
    "changes",
    [
        {"moe_expert_capacity_factor": 1.0},
        {"spec": ["my.layers", "spec"]},
        {"attn_logit_softcapping": 50.0},  # of a fork
        {"moe_router_topk_scaling_factor": 2.0},
    ],
)
def test_a_difference_can_be_accepted(case, out, capsys, changes):
    source, (name,) = case("mixtral_dist_ep2"), changes
    set_args(source, spec=["local"], embedding_multiplier=1.0, reward_scale=2.0, use_alibi_mask=False)
    assert not zero2hf.convert(source.checkpoint, out, dry_run=True).warnings
    set_args(source, **changes)
    for options in ({}, {"accept_difference": "another"}, {"config": source.root / "expected" / "model"}):
        with pytest.raises(zero2hf.ModelError, match=f"{name} is .*pass --accept-difference {name}\\.$"):
            zero2hf.convert(source.checkpoint, out, **options)
    status, text, errors = run_cli(capsys, source.checkpoint, out, "--accept-difference", name)
    assert status == 0 and f"the two models differ: {name} is" in text + errors
    assert_same(tensors_in(out), source.expected("model"))


def test_how_to_read_the_tensors_cannot_be_accepted(case, refused):
    source = case("llama_dist_tp2_pp2")
    config = source.root / "expected" / "model"
    edit_json(config / "config.json", num_attention_heads=4, num_key_value_heads=2, head_dim=12)
    accepted = ["num_attention_heads", "num_query_groups", "kv_channels"]
    refused(source, "num_attention_heads is 8, not 4.*--raw`.$", config=config, accept_difference=accepted)


def test_a_setting_that_the_arguments_lack_is_warned_of(case, out):
    source = case("llama_dist_tp2_pp2")
    config = source.root / "expected" / "model"
    assert not zero2hf.convert(source.checkpoint, out, config=config, dry_run=True).warnings
    edit_json(config / "config.json", model_type="mistral", sliding_window=8)
    assert "window_size = [7, 0]" in zero2hf.convert(source.checkpoint, out, config=config, dry_run=True).warnings[0]


def test_trained_rows_are_never_cut_off(case, refused, out):
    source = case("qwen2_dist_tp2_pp2_tied")
    refused(source, "--vocab-size 299 is too small.*at least 300 tokens", vocab_size=299)
    with pytest.raises(zero2hf.ModelError, match="at least 300 tokens"):
        zero2hf.reshard(source.checkpoint, out, vocab_size=299)
    assert not zero2hf.verify(source.checkpoint, case("qwen2_torch_tp1_pp1_tied").checkpoint, vocab_size=299).ok


def test_the_shapes_say_whether_an_mlp_is_gated(case, refused):
    source, fc1 = case("llama_torch_tp2_pp1"), "decoder.layers.0.mlp.linear_fc1.weight"
    set_args(source, swiglu=False)
    whole = torch.load(case("llama_torch_tp1_pp1").file("*.pt"), weights_only=False)["model"][fc1]
    assert torch.equal(zero2hf.open_checkpoint(source.checkpoint)[fc1], whole)
    refused(source, "swiglu is False", family="llama")


def test_without_a_window_it_is_a_llama_unless_told(case, out):
    source = case("llama_dist_tp2_pp2")
    for family, model_type in ((None, "llama"), ("mistral", "mistral")):
        zero2hf.convert(source.checkpoint, out / model_type, family=family)
        assert json.loads((out / model_type / "config.json").read_text())["model_type"] == model_type


@pytest.mark.parametrize("changes", [{"vocab_size": None}, {"vocab_size": 20}, {"tokenizer_type": "NullTokenizer"}])
def test_vocabulary_is_asked(case, refused, out, changes):
    source = case("qwen2_dist_tp2_pp2_tied")
    set_args(source, **changes)
    refused(source, "512 rows.*--vocab-size")
    zero2hf.convert(source.checkpoint, out, vocab_size=300)
    assert_same(tensors_in(out), source.expected("model"))


def test_without_arguments_a_config_is_needed(case, refused, out):
    source = case("qwen3_dist_tp2")
    torch.save({}, source.file("common.pt"))
    refused(source, "no training arguments")
    refused(source, "no training arguments", family="qwen3")
    result = zero2hf.convert(source.checkpoint, out, config=source.root / "expected" / "model")
    assert "cannot confirm its 8 attention heads in 4 groups" in result.warnings[0]
    assert_same(tensors_in(out), source.expected("model"))


@pytest.mark.parametrize(
    ("table", "message"),
    [
        ({"extends": "falcon"}, "'extends' must be one of"),
        ({"extends": "decoder"}, "lacks 'architecture'"),
        ({"extends": "qwen3", "tensor": {}}, "'tensor' is no field"),
        ({"extends": "qwen3", "rules": ["alibi"]}, "no rule 'alibi'"),
        ({"extends": "qwen3", "tensors": {"a.{layer}": ["b"]}}, "need the same"),
        ({"extends": "qwen3", "tensors": {"output_layer.weight": ["model.embed_tokens.weight"]}}, "sends both"),
    ],
)
def test_bad_family_file(case, refused, tmp_path, table, message):
    (tmp_path / "family.json").write_text(json.dumps(table))
    refused(case("qwen3_dist_tp2"), message, family=tmp_path / "family.json")


def test_what_is_for_deepspeed_only(case, refused, out):
    source = case("qwen3_dist_tp2")
    refused(source, "--merge-lora does not apply", merge_lora=True)
    refused(source, "masters", weights="masters")
    with pytest.raises(zero2hf.UsageError, match="strip is for DeepSpeed"):
        zero2hf.strip(source.checkpoint, out)
