"""Adapters beyond what the corpus compares: their configs, their options, and what must be refused."""

import json
import shutil

import peft
import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zero2hf
from scripts.architecture_sweep.checkpoint import write_step
from tests.libraries.test_architectures import build
from tests.support import assert_same, cast, edit_json, edit_torch_file, tensors_in


def config_in(folder):
    return json.loads((folder / "adapter_config.json").read_text())


def trained_with(config, tmp_path, model="llama", name="default"):
    """A step that holds a real PEFT model with random adapter weights, and that model's logits."""
    model = peft.get_peft_model(build(model), config, name).eval()
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    model.config.architectures = [type(model.get_base_model()).__name__]
    model.save_pretrained(tmp_path / "real")
    write_step(model, tmp_path / "step", stage=2)
    shutil.copytree(tmp_path / "real", tmp_path / "step", dirs_exist_ok=True, ignore=shutil.ignore_patterns("*tensors"))
    return tmp_path / "step", logits(model)


def logits(model):
    with torch.no_grad():
        tokens = torch.arange(3, 9)[None]
        return model(
            input_ids=tokens, **{"decoder_input_ids": tokens} if model.config.is_encoder_decoder else {}
        ).logits


@pytest.mark.parametrize(
    ("name", "exported"),
    [
        ("m4-z3-lora", False),
        ("m4-z3-idefics3-dora", True),
        ("trainer-z3-lora-unfrozen", True),
        ("m4-z2-lora-pissa", True),
    ],
)
def test_the_config_points_at_the_exported_base_when_the_original_will_not_do(case, name, exported):
    result = zero2hf.convert(case(name).checkpoint)
    assert config_in(result.adapter_dir)["base_model_name_or_path"] == (str(result.model_dir) if exported else "base")


def test_trained_base_weights_are_not_dropped_when_the_base_is_nowhere(case, out):
    case = case("trainer-z3-lora-unfrozen")
    edit_json(case.checkpoint / "adapter_config.json", base_model_name_or_path=None)
    with pytest.raises(zero2hf.ModelError, match=r"the run trained .*--base.*--adapter-only"):
        zero2hf.convert(case.checkpoint, out)
    result = zero2hf.convert(case.checkpoint, out, adapter_only=True, dtype="fp32")
    assert "not the trained model" in result.warnings[0]
    trained = {k: v for k, v in case.truth.items() if k not in case.facts["frozen"] and "lora_" not in k}
    assert_same(load_file(result.extra_file), trained)


def test_lora_weights_stay_fp32_and_whole_modules_follow_the_model(case, out):
    case = case("trainer-z3-lora-modules-to-save")
    zero2hf.convert(case.checkpoint, out)
    expected = case.expected("adapter")
    assert_same(tensors_in(out), {k: v if "lora_" in k else v.bfloat16() for k, v in expected.items()})
    zero2hf.convert(case.checkpoint, out, adapter_dtype="fp16", format="bin", force=True)
    assert_same(tensors_in(out), cast(expected, torch.float16))


def test_several_adapters_are_laid_out_as_peft_does_and_one_can_be_chosen(case, tmp_path, out):
    case = case("trainer-z2-lora-two-adapters")
    assert zero2hf.convert(case.checkpoint, out).adapters == ("default", "second")
    assert (config_in(out)["r"], config_in(out / "second")["r"]) == (3, 2)
    zero2hf.convert(case.checkpoint, adapter="second", adapter_dir=tmp_path / "one")
    assert_same(tensors_in(tmp_path / "one"), case.expected("adapter/second"))
    with pytest.raises(zero2hf.ModelError, match=r"default, second.*--adapter"):
        zero2hf.convert(case.checkpoint, out, merge_lora=True)
    with pytest.raises(zero2hf.ModelError, match="no adapter 'third'"):
        zero2hf.convert(case.checkpoint, out, adapter="third")


def test_merging_takes_the_base_that_the_adapter_names(case, out):
    case = case("trainer-z2-lora")
    result = zero2hf.convert(case.checkpoint, out, merge_lora=True, dtype="fp32")
    torch.testing.assert_close(tensors_in(out), case.expected("merged"), rtol=0, atol=1e-6)
    assert any(str(case.base) in note for note in result.notes)


def test_a_relative_base_that_could_be_two_folders_is_not_guessed(case, tmp_path, out):
    case = case("trainer-z2-lora")
    shutil.copytree(case.base, tmp_path / "base")
    with pytest.raises(zero2hf.ModelError, match="--base"):
        zero2hf.convert(case.checkpoint, out, merge_lora=True)


def test_the_checkpoints_own_weights_come_before_the_bases(case, out):
    case = case("m4-z2-lora-pissa")
    zero2hf.convert(case.checkpoint, out, merge_lora=True, base=case.base, dtype="fp32")
    torch.testing.assert_close(tensors_in(out), case.expected("merged"), rtol=0, atol=1e-6)


def test_alpha_is_never_guessed(case, out):
    case = case("z3-lora")
    with pytest.raises(zero2hf.ModelError, match="--adapter-config"):
        zero2hf.convert(case.checkpoint, out, config=case.base)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("trainer-z2-lora", {"r": 4}, "has rank 3, not 4"),
        ("trainer-z2-lora", {"use_dora": True}, "use_dora"),
        ("trainer-z2-lora", {"target_modules": ["q_proj"]}, "v_proj is not among"),
        ("trainer-z2-lora", {"peft_type": "IA3"}, "no tensor of the method IA3"),
        ("trainer-z2-lora", {"lora_alpha": None}, "lora_alpha"),
        ("trainer-z3-lora-modules-to-save", {"modules_to_save": None}, "modules_to_save"),
        ("m4-z3-lora", {"target_modules": ["q_proj", "v_proj", "k_proj"]}, r"expects .*k_proj"),
        ("m4-z2-lora-experts-qwen3-moe", {"r": 2}, "has the shape"),
    ],
)
def test_an_adapter_config_that_does_not_fit(case, out, name, change, message):
    case = case(name)
    edit_json(case.file("adapter_config.json"), **change)
    with pytest.raises(zero2hf.ModelError, match=f"adapter_config.json does not fit.*{message}"):
        zero2hf.convert(case.checkpoint, out)


def test_a_frozen_factor_that_is_in_no_file(case, out):
    with pytest.raises(zero2hf.ModelError, match=r"lora_A.*frozen"):
        zero2hf.convert(case("trainer-z3-lora-frozen-a").checkpoint, out)


@pytest.mark.parametrize("name", ["trainer-z2-lora-pissa", "trainer-z2-lora-olora"])
def test_a_changed_base_that_was_left_out_is_not_merged(case, out, name):
    case = case(name)
    with pytest.raises(zero2hf.ModelError, match="lacks that changed base"):
        zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True)


def test_a_change_that_loading_cannot_repeat(case, out):
    case = case("trainer-z2-lora-pissa")
    edit_json(case.checkpoint / "adapter_config.json", init_lora_weights="pissa_niter_4")
    with pytest.raises(zero2hf.ModelError, match="loading cannot repeat"):
        zero2hf.convert(case.checkpoint, out)


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("trainer-z3-ia3", {}, "the method IA3"),
        ("trainer-z2-lora", {"alora_invocation_tokens": [5]}, "alora_invocation_tokens"),
        ("trainer-z2-lora", {"use_future_variant": True}, "use_future_variant"),
    ],
)
def test_what_cannot_be_merged(case, out, name, change, message):
    case = case(name)
    edit_json(case.checkpoint / "adapter_config.json", **change)
    with pytest.raises(zero2hf.ModelError, match=f"{message}, which cannot be merged"):
        zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True)


def test_merging_without_an_adapter(case, out):
    with pytest.raises(zero2hf.ModelError, match="holds no adapter"):
        zero2hf.convert(case("trainer-z3").checkpoint, out, merge_lora=True)


@pytest.mark.parametrize("name", ["m4-z2-qlora-uint8", "z3-qlora-bfloat16"])
def test_qlora_exports_its_adapter_and_leaves_the_packed_base(case, name):
    case = case(name)
    result = zero2hf.convert(case.checkpoint, **case.options)
    assert result.model_dir is None and result.extra_file is None
    assert_same(tensors_in(result.adapter_dir), case.expected("adapter"))


def test_an_adapters_name_cannot_lead_outside_the_output(case, out):
    case = case("trainer-z2-lora-two-adapters")

    def rename(state):
        for names in (state["module"], *state["param_shapes"]):
            entries = {key.replace(".second.", "./tmp/x."): value for key, value in names.items()}
            names.clear()
            names.update(entries)

    edit_torch_file(case.file("mp_rank*"), rename)
    with pytest.raises(zero2hf.ModelError, match="cannot be a folder's name"):
        zero2hf.convert(case.checkpoint, out)


@pytest.mark.parametrize(
    "config",
    [
        peft.OFTConfig(r=2, oft_block_size=0, target_modules=["q_proj"]),
        peft.LoraConfig(r=2, target_modules="all-linear"),
        peft.LoraConfig(r=2, target_modules=r".*layers\.1\..*_proj", exclude_modules=["o_proj"]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], alpha_pattern={"q_proj": 1, ".*q_proj": 9}),
        peft.LoraConfig(r=2, target_modules=["q_proj"], layer_replication=[(1, 2), (0, 2)]),
        peft.LoraConfig(r=2, target_modules=["q_proj"], kasa_config={}),
        peft.LoraConfig(r=2, target_modules=["q_proj"], monteclora_config={}),
    ],
    ids=lambda config: type(config).__name__,
)
def test_more_methods_against_peft_itself(tmp_path, out, config):
    step, expected = trained_with(config, tmp_path, name="mine")
    result = zero2hf.convert(step, out)
    assert_same(tensors_in(result.adapter_dir), tensors_in(tmp_path / "real" / "mine"))
    scope = {"peft": peft, "transformers": transformers}
    exec(result.load_with, scope)
    torch.testing.assert_close(logits(scope["model"]), expected, rtol=1e-3, atol=1e-3)  # KaSA repeats an SVD


def test_a_layer_whose_name_begins_like_the_methods_is_not_an_adapter(tmp_path, out):
    step, _ = trained_with(peft.LNTuningConfig(target_modules=["ln_1"]), tmp_path, "gpt2")
    assert_same(tensors_in(zero2hf.convert(step, out).adapter_dir), tensors_in(tmp_path / "real"))


def test_a_trained_heads_bias_is_saved_under_both_of_pefts_keys(tmp_path, out):
    config = peft.LoraConfig(r=2, target_modules=["c_attn"], modules_to_save=["c_fc"], bias="all", fan_in_fan_out=True)
    step, _ = trained_with(config, tmp_path, "gpt2")
    assert_same(tensors_in(zero2hf.convert(step, out).adapter_dir), tensors_in(tmp_path / "real"))


@pytest.mark.parametrize(
    ("model", "settings"),
    [
        ("gpt2", {"target_modules": ["c_proj", "lm_head"], "use_dora": True}),  # square Conv1D beside a Linear
        ("llama-tied", {"target_modules": ["embed_tokens", "lm_head"]}),
        ("llama-tied", {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"]}),
        (
            "llama-tied",
            {"target_modules": ["q_proj"], "modules_to_save": ["embed_tokens"], "ensure_weight_tying": True},
        ),
        ("llama", {"target_modules": ["q_proj"], "layer_replication": [[0, 2], [0, 1]]}),
        ("llama", {"target_modules": ["q_proj"], "velora_config": {"num_groups": 2}}),
        ("llama", {"target_modules": ["q_proj"], "monteclora_config": {}}),
        ("gpt2", {"target_modules": [], "target_parameters": ["attn.c_proj.weight"]}),
        ("gpt2", {"target_modules": ["c_attn"], "modules_to_save": ["c_fc"], "bias": "all"}),
        ("t5", {"target_modules": ["q"], "modules_to_save": ["shared"]}),
        ("t5", {"target_modules": ["q"], "modules_to_save": ["shared"], "ensure_weight_tying": True}),
        ("t5", {"target_modules": ["q"], "modules_to_save": ["shared", "lm_head"]}),
        ("t5", {"target_modules": ["q"], "modules_to_save": ["embed_tokens"]}),
        ("llama", {"target_modules": [], "target_parameters": ["q_proj.weight"], "use_rslora": True}),
        ("llama", {"target_modules": ["q_proj"], "trainable_token_indices": {"embed_tokens": [7, 3], "lm_head": [1]}}),
    ],
)
def test_more_merges_give_the_trained_logits_in_small_blocks(tmp_path, out, monkeypatch, model, settings):
    monkeypatch.setattr("zero2hf.tensors.lazy.BLOCK_ELEMENTS", 40)
    step, expected = trained_with(peft.LoraConfig(r=2, lora_alpha=5, **settings), tmp_path, model)
    torch.testing.assert_close(logits(zero2hf.load_model(step, merge_lora=True)), expected, rtol=1e-4, atol=1e-4)


@pytest.mark.parametrize(("name", "task"), [("llama-tied", "FEATURE_EXTRACTION"), ("xlm-roberta", None)])
def test_an_adapter_on_a_bare_backbone_keeps_its_keys(tmp_path, out, name, task):
    whole = build(name)
    backbone = transformers.AutoModel.from_config(whole.config)
    targets = ["q_proj", "query"]
    model = peft.get_peft_model(
        backbone, peft.LoraConfig(target_modules=targets, task_type=task, init_lora_weights=False)
    )
    model.config.architectures = [type(whole).__name__]
    write_step(model, tmp_path / "step", stage=2)
    model.peft_config["default"].save_pretrained(tmp_path / "step")
    scope, tokens = {"peft": peft, "transformers": transformers}, torch.arange(3, 9)[None]
    exec(zero2hf.convert(tmp_path / "step", out).load_with, scope)
    torch.testing.assert_close(scope["model"](input_ids=tokens)[0], model.eval()(input_ids=tokens)[0])


def test_a_frozen_adapter_that_may_have_been_active_is_not_merged_away(case, out):
    case = case("trainer-z2-lora")
    (case.checkpoint / "sft").mkdir()
    shutil.copy(case.checkpoint / "adapter_config.json", case.checkpoint / "sft")
    with pytest.raises(zero2hf.ModelError, match=r"frozen adapter sft.*--adapter default"):
        zero2hf.convert(case.checkpoint, out, merge_lora=True)
    assert "sft" in zero2hf.convert(case.checkpoint, out, merge_lora=True, adapter="default").warnings[0]


@pytest.mark.parametrize("given", [False, True])
def test_a_frozen_adapter_in_the_step_is_exported_too(case, out, given):
    case = case("trainer-z2-lora")
    shutil.copytree(case.root / "expected/adapter", case.checkpoint / "sft")
    options = {"adapter_config": case.root / "expected/adapter"} if given else {}
    assert zero2hf.convert(case.checkpoint, out, **options).adapters == ("default", "sft")
    assert_same(tensors_in(out / "sft"), case.expected("adapter"))


@pytest.mark.parametrize(
    "hollowed",
    [
        lambda tensors: {},
        lambda tensors: {key: torch.empty(0) for key in tensors},
        lambda tensors: {key.replace(".weight", ".default.weight"): value for key, value in tensors.items()},
    ],
    ids=["no tensors", "empty tensors", "the trained adapter's tensors"],
)
def test_a_hollow_frozen_adapter_is_refused_unless_it_is_trls_reference(case, out, hollowed):
    case = case("trainer-z2-lora")
    shutil.copytree(case.root / "expected/adapter", case.checkpoint / "sft")
    save_file(hollowed(case.expected("adapter")), case.checkpoint / "sft/adapter_model.safetensors")
    with pytest.raises(zero2hf.ModelError, match=r"'sft' was frozen.*hollow.*--adapter default"):
        zero2hf.convert(case.checkpoint, out)
    (case.checkpoint / "sft").rename(case.checkpoint / "ref")
    assert zero2hf.convert(case.checkpoint, out).adapters == ("default",)


def test_the_printed_line_loads_a_classifiers_adapter(case, out, monkeypatch):
    case = case("trainer-z2-lora-bert")
    monkeypatch.chdir(case.root)
    edit_json(case.base / "config.json", id2label={"0": "no", "1": "yes"}, label2id=None)
    base = {key: value for key, value in tensors_in(case.base).items() if "classifier" not in key}
    save_file(base, case.base / "model.safetensors", metadata={"format": "pt"})
    scope = {"peft": peft}
    exec(zero2hf.convert(case.checkpoint, out).load_with, scope)
    assert logits(scope["model"]).shape == (1, 3)
