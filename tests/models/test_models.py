"""Finding the model in a checkpoint, and refusing a config or base that does not fit it."""

import sys
import textwrap

import pytest
import torch
import transformers
from safetensors.torch import load_file, save_file

import zero2hf
from scripts.architecture_sweep.checkpoint import write_step
from tests.libraries.test_architectures import DECODER, without_frozen
from tests.support import assert_same, cast, edit_json, load_strictly, tensors_in


def wrapped(tmp_path, config, stage=2, **children):
    """A step of a module that holds `children`, with `config` beside it."""
    wrapper = torch.nn.Module()
    for name, child in children.items():
        wrapper.add_module(name, child)
    wrapper.config = config
    write_step(wrapper, tmp_path / "step", stage)
    return tmp_path / "step"


def llama(**changes):
    config = transformers.LlamaConfig(**DECODER | changes, architectures=["LlamaForCausalLM"])
    return transformers.LlamaForCausalLM(config)


def test_without_a_config_it_says_where_it_looked(case, out):
    case = case("z2-bf16-w2")
    with pytest.raises(zero2hf.ModelError, match=f"{case.checkpoint}.*--config.*--base.*--raw"):
        zero2hf.convert(case.checkpoint, out)


@pytest.mark.parametrize(
    ("change", "message"),
    [
        ({"intermediate_size": 23}, r"layers\.0\.mlp\.gate_proj\.weight has the shape \(22, 16\)"),
        ({"num_hidden_layers": 1}, r"holds model\.layers\.1\..*no place"),
        ({"num_hidden_layers": 3}, r"needs 9 tensors.*layers\.2"),
        ({"attention_bias": True}, r"q_proj\.bias"),
        ({"num_attention_heads": "four"}, "cannot build LlamaForCausalLM"),
        ({"model_type": "gpt2", "architectures": ["GPT2LMHeadModel"]}, "config.json"),
    ],
)
def test_a_config_that_does_not_fit(case, out, change, message):
    case = case("trainer-z3")
    edit_json(case.checkpoint / "config.json", **change)
    with pytest.raises(zero2hf.ModelError, match=message):
        zero2hf.convert(case.checkpoint, out)
    assert not out.exists()


def test_a_config_without_the_biases_that_were_trained(tmp_path, out):
    write_step(llama(attention_bias=True), tmp_path / "step", 3)
    edit_json(tmp_path / "step" / "config.json", attention_bias=False)
    with pytest.raises(zero2hf.ModelError, match=r"q_proj\.bias, for which LlamaForCausalLM has no place"):
        zero2hf.convert(tmp_path / "step", out)


@pytest.mark.parametrize("options", [{}, {"no_model_check": True}])
@pytest.mark.parametrize(("kind", "name"), [("vllama3", "VLlama3ForCausalLM"), ("idefics", "IdeficsForCausalLM")])
def test_m4s_own_model_types_keep_their_training_names(case, kind, name, options):
    case = case("m4-z3-lora")
    edit_json(case.checkpoint / "unwrapped_model" / "config.json", model_type=kind, architectures=[name])
    result = zero2hf.convert(case.checkpoint, **options)
    assert result.model_class is None and "not checked" in result.warnings[0]
    assert_same(tensors_in(result.model_dir), cast(case.expected("model"), torch.bfloat16))
    assert_same(tensors_in(result.adapter_dir), case.expected("adapter"))


def test_an_unknown_type_is_filled_and_merged_by_name(case, out):
    case = case("trainer-z2-lora-dora")
    edit_json(case.base / "config.json", model_type="mine")
    zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True, dtype="fp32")
    torch.testing.assert_close(tensors_in(out), case.expected("merged"), rtol=0, atol=1e-6)


@pytest.mark.parametrize("name", ["z3-exclude-frozen", "ds0.8.3-z3"])
def test_an_unknown_type_without_its_frozen_weights_is_refused(case, out, name):
    case = case(name)
    edit_json(case.base / "config.json", model_type="mine")
    with pytest.raises(zero2hf.ModelError, match="--base"):
        zero2hf.convert(case.checkpoint, out, config=case.base)


def test_lightnings_prefix_comes_off_an_unknown_type(case, out):
    case = case("lightning-z3")
    edit_json(case.base / "config.json", model_type="mine")
    zero2hf.convert(case.checkpoint, out, config=case.base)
    assert {"lm_head.weight", "model.norm.weight"} <= tensors_in(out).keys()


def test_side_files_are_carried_over_and_nothing_else(case, out):
    case = case("trainer-z3")
    carried = ["tokenizer.json", "tokenizer.model", "merges.txt", "chat_template.jinja", "preprocessor_config.json"]
    carried.append("additional_chat_templates/tools.jinja")
    (case.checkpoint / "additional_chat_templates").mkdir()
    for name in carried:
        (case.checkpoint / name).write_text(f'"{name}"')
    edit_json(case.checkpoint / "generation_config.json", temperature=0.3)
    zero2hf.convert(case.checkpoint, out)
    for name in [*carried, "generation_config.json"]:
        assert (out / name).read_bytes() == (case.checkpoint / name).read_bytes()
    assert not {"trainer_state.json", "training_args.bin", "latest"} & {path.name for path in out.iterdir()}


def test_the_tokenizer_of_training_is_not_mixed_with_the_bases(case, out):
    case = case("trainer-z2-lora")
    (case.checkpoint / "tokenizer.json").write_text('"with added tokens"')
    (case.base / "tokenizer.json").write_text('"original"')
    (case.base / "vocab.json").write_text("{}")
    zero2hf.convert(case.checkpoint, out, base=case.base)
    assert (out / "tokenizer.json").read_text() == '"with added tokens"' and not (out / "vocab.json").exists()


def test_a_value_head_goes_to_a_file_beside_the_model(case, out):
    case = case("value-head-z3-tied")
    result = zero2hf.convert(case.checkpoint, out, dtype="fp32", **case.options)
    assert_same(load_file(result.extra_file), {k: v for k, v in case.truth.items() if k.startswith("v_head.")})


def test_a_projector_inside_the_backbone_goes_there_too(tmp_path, out):
    model = llama()
    model.model.mm_projector = torch.nn.Linear(3, 4)
    write_step(model, tmp_path / "step", 3)
    result = zero2hf.convert(tmp_path / "step", out)
    assert sorted(load_file(result.extra_file)) == ["model.mm_projector.bias", "model.mm_projector.weight"]
    assert "mm_projector" in result.warnings[0]
    load_strictly(out)


def test_leftovers_beside_a_filled_model_must_be_named(tmp_path, out):
    model = llama()
    model.save_pretrained(tmp_path / "base")
    model.model.blocks = model.model.layers
    del model.model.layers
    write_step(model, tmp_path / "step", 2)
    with pytest.raises(zero2hf.ModelError, match=r"model\.blocks\.0.*untrained model.*--extra"):
        zero2hf.convert(tmp_path / "step", out, base=tmp_path / "base")
    assert zero2hf.convert(tmp_path / "step", out, base=tmp_path / "base", extra="model.blocks.*").extra_tensors


@pytest.mark.parametrize("frozen", [False, True])
def test_two_candidates_need_a_prefix(tmp_path, out, frozen):
    student, teacher = llama(), llama().requires_grad_(not frozen)
    step = wrapped(tmp_path, student.config, student=student, teacher=teacher)
    with pytest.raises(zero2hf.ModelError, match=r"'student\.', 'teacher\.'.*--prefix"):
        zero2hf.convert(step, out)
    result = zero2hf.convert(step, out, prefix="teacher")
    assert_same(tensors_in(out), teacher.state_dict())
    assert len(result.extra_tensors) == len(student.state_dict())
    with pytest.raises(zero2hf.ModelError, match=r"No tensor's name starts with 'pupil\.'"):
        zero2hf.convert(step, out, prefix="pupil")


def test_trls_ppo_wrapper_exports_the_policy(tmp_path, out):
    policy, value = llama(), transformers.LlamaForSequenceClassification(llama().config)
    step = wrapped(tmp_path, policy.config, policy=policy, value_model=value, critic_backbone=value.model)
    assert not zero2hf.convert(step, out).warnings
    assert_same(tensors_in(out), policy.state_dict())


def test_a_reward_model_with_its_bases_config_is_a_classifier(tmp_path, out):
    model = transformers.LlamaForSequenceClassification(llama(num_labels=1).config)
    model.config = llama().config
    write_step(model, tmp_path / "step", 2)
    assert zero2hf.convert(tmp_path / "step", out).model_class == "LlamaForSequenceClassification"
    assert_same(load_strictly(out).state_dict(), model.state_dict())


def test_without_architectures_the_class_is_told_from_the_tensors(case, out):
    case = case("z3-gpt2-tied")
    edit_json(case.base / "config.json", architectures=None)
    assert zero2hf.convert(case.checkpoint, out, config=case.base).model_class == "GPT2LMHeadModel"


def test_a_resized_vocabulary_gets_a_matching_config_and_a_note(case, out):
    case = case("z3-resized")
    result = zero2hf.convert(case.checkpoint, out, config=case.base)
    assert load_strictly(out).config.vocab_size == case.facts["resized_vocab"]
    assert "resized" in result.warnings[0]


@pytest.mark.parametrize(
    ("changes", "message"),
    [
        ({"vocab_size": 70}, r"embed_tokens\.weight has the shape \(70, 16\)"),
        ({"num_hidden_layers": 3}, "deeper than the trained model"),
        ({"num_hidden_layers": 0}, "neither the checkpoint nor"),
    ],
)
def test_a_base_that_does_not_fit(case, tmp_path, out, changes, message):
    case = case("z3-exclude-frozen")
    config = transformers.AutoConfig.from_pretrained(case.base, **changes)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "other")
    with pytest.raises(zero2hf.ModelError, match=message):
        zero2hf.convert(case.checkpoint, out, config=case.base, base=tmp_path / "other")


def test_a_base_of_the_right_shape_is_caught_by_a_frozen_weight_that_survived(case, tmp_path, out):
    case = case("trainer-z1-lora-tied")
    transformers.LlamaForCausalLM(transformers.AutoConfig.from_pretrained(case.base)).save_pretrained(
        tmp_path / "other"
    )
    with pytest.raises(zero2hf.ModelError, match="was frozen in training, yet differs"):
        zero2hf.convert(case.checkpoint, out, base=tmp_path / "other", merge_lora=True)


def test_a_quantised_base_is_refused(case, out):
    case = case("trainer-z2-qlora-uint8")
    edit_json(case.base / "config.json", quantization_config={"quant_method": "bitsandbytes"})
    with pytest.raises(zero2hf.ModelError, match="is quantised"):
        zero2hf.convert(case.checkpoint, out, base=case.base, merge_lora=True)


def test_a_base_with_a_redundant_tied_copy_stays_tied(case, out):
    case = case("trainer-z3-lora-gpt2")
    base = tensors_in(case.base)
    save_file(base | {"lm_head.weight": base["transformer.wte.weight"].clone()}, case.base / "model.safetensors")
    zero2hf.convert(case.checkpoint, out, base=case.base, dtype="fp32")
    assert_same(tensors_in(out), case.expected("model"))


def test_an_index_cannot_lead_outside_the_base(case, out):
    case = case("z3-exclude-frozen")
    (case.base / "model.safetensors").rename(case.root / "model.safetensors")
    (case.base / "model.safetensors.index.json").write_text('{"weight_map": {"x": "../model.safetensors"}}')
    with pytest.raises(zero2hf.CheckpointError, match="outside its folder"):
        zero2hf.convert(case.checkpoint, out, base=case.base)


def test_a_base_from_the_hub_under_its_old_names(tmp_path, out):
    """distilgpt2's file has attention masks that today's class lacks."""
    model = transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2")
    trained = torch.nn.Module()
    trained.transformer = torch.nn.ModuleDict({"ln_f": model.transformer.ln_f})
    model.transformer.ln_f.weight.data += 1
    trained.config = model.config
    write_step(trained, tmp_path / "step", 2)
    (tmp_path / "step" / "config.json").unlink()
    zero2hf.convert(tmp_path / "step", out, base="distilbert/distilgpt2")
    assert_same(load_strictly(out).state_dict(), model.state_dict())
    assert transformers.AutoTokenizer.from_pretrained(out)("Hello")["input_ids"] == [15496]


def test_a_base_that_is_nowhere(case, out):
    with pytest.raises(zero2hf.ModelError, match="/no/such/model does not exist"):
        zero2hf.convert(case("z3-exclude-frozen").checkpoint, out, base="/no/such/model")


def test_a_fused_projection_whose_cut_is_not_recorded_is_refused(case, out):
    case = case("ds0.16.9-autotp-phi3")
    with pytest.raises(zero2hf.CheckpointError, match=r"qkv_proj.*fused projection"):
        zero2hf.convert(case.checkpoint, out, **case.options)


CUSTOM_MODEL = """
    import pathlib
    import transformers
    {imports}

    pathlib.Path({marker!r}).touch()

    class {name}Config(transformers.LlamaConfig):
        model_type = "{name}"

    class {name}Model(transformers.LlamaForCausalLM):
        config_class = {name}Config
"""


def write_custom_model(case, folder, name, imports=""):
    marker = case.root / "code-ran"
    source = textwrap.dedent(CUSTOM_MODEL).format(name=name, marker=str(marker), imports=imports)
    (folder / f"modeling_{name.lower()}.py").write_text(source)
    edit_json(case.checkpoint / "config.json", model_type=name, architectures=[f"{name}Model"])
    return marker


def test_remote_code_runs_and_is_carried_over_only_when_trusted(case, tmp_path, monkeypatch):
    monkeypatch.setattr(transformers.dynamic_module_utils, "HF_MODULES_CACHE", str(tmp_path / "modules"))
    case = case("trainer-z3")
    marker = write_custom_model(case, case.checkpoint, "Remote", "from .helper import VALUE")
    (case.checkpoint / "helper.py").write_text("VALUE = 1")
    (case.checkpoint / "zero_to_fp32.py").touch()
    auto_map = {"AutoConfig": "modeling_remote.RemoteConfig", "AutoModelForCausalLM": "modeling_remote.RemoteModel"}
    edit_json(case.checkpoint / "config.json", auto_map=auto_map)

    untrusted = zero2hf.convert(case.checkpoint, tmp_path / "untrusted")
    assert "--trust-remote-code" in untrusted.warnings[0] and not marker.exists()
    trusted = zero2hf.convert(case.checkpoint, tmp_path / "trusted", trust_remote_code=True, dtype="fp32")
    assert trusted.model_class == "RemoteModel" and marker.exists()
    assert sorted(path.name for path in trusted.model_dir.glob("*.py")) == ["helper.py", "modeling_remote.py"]
    scope = {"transformers": transformers}
    exec(trusted.load_with, scope)
    assert_same(scope["model"].state_dict(), case.truth)


def test_import_brings_in_a_class(case, tmp_path, out, monkeypatch):
    case = case("trainer-z3")
    write_custom_model(case, tmp_path, "Local")
    monkeypatch.chdir(tmp_path)
    assert zero2hf.convert(case.checkpoint, out, imports="modeling_local", dtype="fp32").model_class == "LocalModel"
    assert_same(tensors_in(out), case.expected("model"))
    del sys.modules["modeling_local"]
    with pytest.raises(zero2hf.ModelError, match="--import no_such_module failed"):
        zero2hf.convert(case.checkpoint, out, imports="no_such_module")


def test_a_bare_backbone_is_exported_as_one(tmp_path, out):
    model = llama().model
    write_step(model, tmp_path / "step", 2)
    assert zero2hf.convert(tmp_path / "step", out).model_class == "LlamaModel"
    assert_same(load_strictly(out).state_dict(), model.state_dict())


def test_a_head_trained_on_a_frozen_base_of_another_class(tmp_path, out):
    base = llama()
    base.save_pretrained(tmp_path / "base")
    model = transformers.LlamaForSequenceClassification.from_pretrained(tmp_path / "base", num_labels=3)
    model.model.requires_grad_(False)
    model.config = base.config
    write_step(model, tmp_path / "step", 2)
    zero2hf.convert(without_frozen(tmp_path / "step", model), out, base=tmp_path / "base")
    assert_same(load_strictly(out).state_dict(), model.state_dict())


def test_classes_that_fit_alike_are_not_guessed(tmp_path, out):
    config = transformers.BertConfig(**DECODER, num_labels=3)
    model = transformers.BertForTokenClassification(config)
    model.bert.requires_grad_(False).save_pretrained(tmp_path / "base")
    write_step(model, tmp_path / "step", 2)
    with pytest.raises(zero2hf.ModelError, match=r"alike.*architectures"):
        zero2hf.convert(without_frozen(tmp_path / "step", model), out, base=tmp_path / "base")


def test_tokens_whose_frozen_rows_are_in_no_file(case, out):
    case = case("trainer-z3-lora")
    (case.checkpoint / "tokenizer.json").write_text('{"added_tokens": [{"id": 69}]}')
    with pytest.raises(zero2hf.ModelError, match=r"70 tokens.*67 rows"):
        zero2hf.convert(case.checkpoint, out, merge_lora=True)
    with pytest.raises(zero2hf.ModelError, match=r"70 tokens.*67 rows.*--base"):
        zero2hf.convert(case.checkpoint, out)
    assert "resize the base" in zero2hf.convert(case.checkpoint, out, adapter_only=True).warnings[0]
    (case.base / "tokenizer.json").write_text('{"added_tokens": [{"id": 69}]}')  # some models ship like that
    assert not zero2hf.convert(case.checkpoint, out, merge_lora=True, force=True).warnings
