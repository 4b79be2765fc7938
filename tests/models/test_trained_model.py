"""The export is the model that was trained, whatever was wrapped, cut or built around it."""

import copy
import json
import os
import shutil

import huggingface_hub
import peft
import pytest
import torch
import transformers
from safetensors.torch import save_file
from tokenizers import Tokenizer, models

import zero2hf
from scripts.architecture_sweep.checkpoint import write_step
from tests.libraries.test_architectures import DECODER, build, without_frozen
from tests.support import TRANSFORMERS_5, assert_same, edit_json, load_strictly, tensors_in

TOKENS = torch.tensor([[3, 7, 5, 9, 11]])
needs_5 = pytest.mark.skipif(not TRANSFORMERS_5, reason="the model is new in transformers 5")


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def from_base(model="llama", loader=None):
    """The model that training loads from the folder `base`."""
    model = build(model) if isinstance(model, str) else model
    model.save_pretrained("base")
    return (loader or type(model)).from_pretrained("base")


def with_lora(model, **settings):
    settings = {"r": 2, "lora_alpha": 5, "target_modules": ["q_proj", "v_proj"]} | settings
    return peft.get_peft_model(model, peft.LoraConfig(**settings))


def train(model, step, *, adapter=None, frozen=False, tokenizer=None):
    """Change what is trainable and save a step: the Trainer's if there is an `adapter`, with no config.json."""
    with torch.no_grad():
        for parameter in model.parameters():
            parameter.add_(0.1 * torch.randn_like(parameter) * parameter.requires_grad)
    write_step(model, step, stage=2)
    if not frozen:
        without_frozen(step, model)
    if adapter:
        (step / "config.json").unlink()
        adapter.peft_config["default"].save_pretrained(step)
    if tokenizer:
        tokenizer.save_pretrained(step)
    return step


def word_tokenizer(words, **special):
    vocabulary = models.WordLevel({f"w{word}": index for index, word in enumerate(words)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(vocabulary), **special)


def assert_computes(found, trained, tokens=TOKENS):
    with torch.no_grad():
        torch.testing.assert_close(
            found.eval()(input_ids=tokens)[0], trained.eval()(input_ids=tokens)[0], rtol=1e-3, atol=1e-3
        )


def loaded(result):
    scope = {"transformers": transformers, "peft": peft}
    exec(result.load_with, scope)
    return scope["model"]


def config_of(folder):
    return json.loads((folder / "config.json").read_text())


@pytest.fixture
def step(tmp_path):
    return tmp_path / "run" / "checkpoint-1"


# Configs


@pytest.mark.parametrize(
    "change", [{"num_hidden_layers": 10**9}, {"num_local_experts": 10**6}, {"vision_config": {"depths": [2, 10**6]}}]
)
def test_a_config_of_absurd_size_is_refused_before_a_model_is_built(step, out, change):
    train(build("mixtral"), step)
    edit_json(step / "config.json", **change)
    with pytest.raises(zero2hf.ModelError, match=r"config\.json sets .* to 1,000,000.*--config"):
        zero2hf.convert(step, out)


@pytest.mark.parametrize("model_type", ["llama", "mine"])
def test_the_tensors_correct_a_vocabulary_of_zero(step, out, model_type):
    train(build("llama"), step, frozen=True)
    edit_json(step / "config.json", vocab_size=0, pad_token_id=0, model_type=model_type)
    zero2hf.convert(step, out)
    assert config_of(out)["vocab_size"] == DECODER["vocab_size"]


@needs_5
@pytest.mark.parametrize(("name", "ends"), [("llama", 2), ("llama", [2, 4]), ("llava", 2)])
def test_special_tokens_reach_the_configs_as_the_trainer_aligns_them(step, out, name, ends):
    base = build(name)
    base.config.get_text_config().eos_token_id = base.generation_config.eos_token_id = ends
    model, tokenizer = with_lora(from_base(base)), word_tokenizer(range(50), eos_token="w49", pad_token="w48")
    transformers.trainer_utils.align_special_tokens(model, tokenizer)
    train(model, step, adapter=model, tokenizer=tokenizer)
    zero2hf.convert(step, out, merge_lora=True)
    for found in (load_strictly(out), zero2hf.load_model(step, merge_lora=True)):
        for key in ("eos_token_id", "bos_token_id", "pad_token_id"):
            assert getattr(found.config.get_text_config(), key) == getattr(model.config.get_text_config(), key)
            assert getattr(found.generation_config, key) == getattr(model.generation_config, key)


# A class of the user's own


def test_a_subclass_keeps_its_class_and_its_code_which_is_not_run(step, out):
    model = build("llama-tied")
    model.save_pretrained("stock")
    train(model, step)
    code = {"modeling_scaled.py": "from .helper import SCALE\nraise SystemExit\n", "helper.py": "SCALE = 2\n"}
    for name, text in code.items():
        (step / name).write_text(text)
    edit_json(
        step / "config.json", architectures=["Scaled"], auto_map={"AutoModelForCausalLM": "modeling_scaled.Scaled"}
    )
    result = zero2hf.convert(step, out)
    assert config_of(out)["architectures"] == ["Scaled"] and "trust_remote_code=True" in result.load_with
    assert {path.name: path.read_text() for path in out.glob("*.py")} == code
    assert tensors_in(out).keys() == tensors_in("stock").keys()
    with pytest.raises(zero2hf.ModelError, match="trust_remote_code"):
        zero2hf.load_model(step)
    edit_json(step / "config.json", num_hidden_layers=1)
    with pytest.raises(zero2hf.ModelError, match=r"model\.layers\.1"):
        zero2hf.convert(step, "other")


def with_projector(model):
    model.model.mm_projector = torch.nn.Linear(3, 16)
    return model


@pytest.mark.parametrize("model_type", ["llama", "llava", "llava_llama"])
def test_the_original_llava_keeps_its_projector(step, out, model_type):
    model = with_projector(build("llama"))
    train(model, step, frozen=True)
    edit_json(step / "config.json", model_type=model_type, architectures=["LlavaLlamaForCausalLM"])
    zero2hf.convert(step, out)
    assert_same(tensors_in(out), model.state_dict())
    assert config_of(out)["architectures"] == ["LlavaLlamaForCausalLM"]


def test_the_original_llava_merges_into_a_plain_llama_with_its_projector(tmp_path, step, out):
    model = with_lora(with_projector(from_base()), task_type="CAUSAL_LM")
    model.model.model.mm_projector.requires_grad_(True)
    train(model, step, adapter=model)
    with pytest.raises(zero2hf.ModelError, match=r"mm_projector.*--config"):
        zero2hf.convert(step, out, merge_lora=True)
    config = config_of(tmp_path / "base") | {"model_type": "llava", "architectures": ["LlavaLlamaForCausalLM"]}
    (tmp_path / "llava.json").write_text(json.dumps(config))
    zero2hf.convert(step, out, merge_lora=True, config="llava.json")
    torch.testing.assert_close(tensors_in(out), dict(model.merge_and_unload().state_dict()))


# The base


def cache_as(name, cache, monkeypatch):
    """Move `base` into a Hub cache, as `from_pretrained` leaves it, and go offline."""
    repository, commit = cache / f"models--{name.replace('/', '--')}", "0" * 40
    shutil.move("base", repository / "snapshots" / commit)
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text(commit)
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_CACHE", str(cache))
    monkeypatch.setattr(huggingface_hub.constants, "HF_HUB_OFFLINE", True)


@pytest.mark.parametrize("run", ["outputs/acme/tiny", "outputs/elsewhere"])
@pytest.mark.parametrize("cached", [False, True])
def test_a_merged_model_named_like_the_base_is_not_taken_for_it(tmp_path, out, monkeypatch, run, cached):
    model = with_lora(from_base())
    model.peft_config["default"].base_model_name_or_path = "acme/tiny"
    step = train(model, tmp_path / run / "checkpoint-1", adapter=model)
    copy.deepcopy(model).merge_and_unload().save_pretrained("outputs/acme/tiny")
    os.utime(next(step.glob("global_step*")), (0, 0))
    if not cached:
        with pytest.raises(zero2hf.ModelError, match=r"outputs/acme/tiny is named like.*--base"):
            zero2hf.convert(step, out, merge_lora=True)
        return
    cache_as("acme/tiny", tmp_path / "cache", monkeypatch)
    zero2hf.convert(step, out, merge_lora=True)
    assert_computes(load_strictly(out), model)


@needs_5
def test_what_from_pretrained_cached_is_enough_offline(tmp_path, step, out, monkeypatch):
    from huggingface_hub._tree_cache import TreeCacheEntry, write_tree_cache

    model = with_lora(from_base())
    train(model, step, adapter=model)
    cache_as("acme/tiny", tmp_path / "cache", monkeypatch)
    listing = {name: TreeCacheEntry(size=1, blob_id="0") for name in ("config.json", "original/tokenizer.model")}
    write_tree_cache(str(tmp_path / "cache" / "models--acme--tiny"), "0" * 40, listing)
    with pytest.raises(OSError, match="incomplete"):
        huggingface_hub.snapshot_download("acme/tiny", allow_patterns=["*.model"])
    zero2hf.convert(step, out, merge_lora=True, base="acme/tiny")
    assert_computes(load_strictly(out), model)


@pytest.mark.parametrize(("stage", "model_type"), [(1, "llama"), (2, "llama"), (2, "mine")])
def test_a_base_does_not_bring_back_layers_that_training_dropped(tmp_path, step, out, stage, model_type):
    from_base()
    model = transformers.LlamaForCausalLM.from_pretrained("base", num_hidden_layers=1)
    write_step(model, step, stage)
    shutil.move(step / "config.json", tmp_path / "trained.json")
    edit_json(tmp_path / "base" / "config.json", model_type=model_type)
    with pytest.raises(zero2hf.ModelError, match=r"layers\.1.*--config") as refusal:
        zero2hf.convert(step, out, base="base")
    assert "--no-model-check" not in str(refusal.value)
    zero2hf.convert(step, out, base="base", config="trained.json")
    assert_computes(load_strictly(out), model)


@pytest.mark.parametrize("name", ["llama", "llama-tied"])
def test_trainable_tokens_are_the_rows_that_the_base_lacks(step, out, name):
    model = from_base(name)
    model.resize_token_embeddings(52)
    head = {} if name == "llama-tied" else {"modules_to_save": ["lm_head"]}
    model = with_lora(model, trainable_token_indices=[50, 51], **head)
    train(model, step, adapter=model)
    zero2hf.convert(step, out, merge_lora=True)
    assert_computes(load_strictly(out), model, torch.tensor([[3, 51, 50]]))
    assert_computes(loaded(zero2hf.convert(step, "both", base="base")), model, torch.tensor([[3, 51, 50]]))


def test_a_vocabulary_that_shrank_is_the_first_rows_unless_tokens_were_renumbered(step, out):
    model = from_base()
    word_tokenizer(range(50)).save_pretrained("base")
    model.resize_token_embeddings(40)
    model = with_lora(model)
    train(model, step, adapter=model, tokenizer=word_tokenizer(range(40)))
    model.config.save_pretrained(step.parent)
    zero2hf.convert(step, out, merge_lora=True)
    assert_computes(load_strictly(out), model)
    word_tokenizer([0, *range(11, 50)]).save_pretrained(step)
    with pytest.raises(zero2hf.ModelError, match=r"embed_tokens.*--base"):
        zero2hf.convert(step, "other", merge_lora=True)


def test_an_adapter_names_the_exported_base_if_that_was_changed_before_training(step, out):
    earlier = with_lora(from_base(), init_lora_weights=False).merge_and_unload()
    model = with_lora(earlier, task_type="CAUSAL_LM")
    train(model, step, adapter=model, frozen=True)
    result = zero2hf.convert(step, out, config="base")
    assert_computes(peft.AutoPeftModelForCausalLM.from_pretrained(result.adapter_dir), model)


def test_an_adapter_alone_needs_a_base_with_its_frozen_head(step, out):
    model = from_base(loader=transformers.LlamaForSequenceClassification)
    model = with_lora(model)
    model.peft_config["default"].task_type = "SEQ_CLS"
    with pytest.raises(zero2hf.ModelError, match=r"new head.*--base"):
        zero2hf.convert(train(model, step, adapter=model), out)


@pytest.mark.parametrize("frozen", [False, True])
def test_a_merge_keeps_what_the_base_has_and_transformers_ignores(tmp_path, step, out, frozen):
    model = with_lora(from_base())
    ignored = {"mtp.fc.weight": torch.randn(4, 4), "model.layers.2.eh_proj.weight": torch.randn(4, 4)}
    ignored["model.layers.2.mlp.up_proj.weight"] = torch.randn(24, 16)
    stale = {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}
    save_file(tensors_in("base") | ignored | stale, "base/model.safetensors")
    edit_json(tmp_path / "base" / "config.json", num_nextn_predict_layers=1)
    for name in ("voices.pt", "optimizer.pt"):
        torch.save({}, f"base/{name}")
    zero2hf.convert(train(model, step, adapter=model, frozen=frozen), out, merge_lora=True)
    torch.testing.assert_close(tensors_in(out), dict(model.merge_and_unload().state_dict()) | ignored)
    assert [path.name for path in out.glob("*.pt")] == ["voices.pt"]


# Parts and wholes


@pytest.mark.parametrize("options", [{"merge_lora": True}, {"base": "base"}, {"adapter_only": True}])
@pytest.mark.parametrize("frozen", [False, True])
@pytest.mark.parametrize(("name", "path"), [("llama", "model"), ("llava", "model.language_model")])
def test_peft_round_a_submodule_gives_the_whole_model(step, out, name, path, frozen, options):
    model = from_base(name).requires_grad_(False)
    inner = with_lora(model.get_submodule(path), alpha_pattern={"^layers.0.*": 9}, modules_to_save=["norm"])
    inner.peft_config["default"].base_model_name_or_path = "base"
    model.set_submodule(path, inner)
    result = zero2hf.convert(train(model, step, adapter=inner, frozen=frozen), out, **options)
    if "adapter_only" in options:
        found = peft.PeftModel.from_pretrained(type(model).from_pretrained("base"), out)
    else:
        found = loaded(result)
    assert_computes(found, model)


def test_layers_to_transform_keeps_the_meaning_that_it_had_on_the_backbone(step, out):
    model = from_base()
    model.model = with_lora(model.model, layers_to_transform=[0], target_modules=["layers.1.mlp.up_proj", "q_proj"])
    result = zero2hf.convert(train(model, step, adapter=model.model, frozen=True), out, config="base")
    assert_computes(loaded(result), model)


def test_peft_round_two_submodules_needs_a_config_that_is_meant_for_both(step, out):
    model = from_base("llava")
    for path in ("model.vision_tower", "model.language_model"):
        model.set_submodule(path, with_lora(model.get_submodule(path)))
    train(model, step, adapter=model.model.language_model, frozen=True)
    with pytest.raises(zero2hf.ModelError, match=r"language_model.*vision_tower.*--adapter-config"):
        zero2hf.convert(step, out, config="base", merge_lora=True)
    zero2hf.convert(step, out, config="base", merge_lora=True, adapter_config=step)
    for path in ("model.vision_tower", "model.language_model"):
        model.set_submodule(path, model.get_submodule(path).merge_and_unload())
    torch.testing.assert_close(load_strictly(out).state_dict(), model.state_dict())


def test_peft_round_the_language_model_of_an_unknown_class(step, out):
    model = torch.nn.ModuleDict({"mlp1": torch.nn.Linear(2, 3), "language_model": with_lora(build("llama"))})
    model.config = transformers.PretrainedConfig()
    train(model, step, adapter=model["language_model"], frozen=True)
    (step / "config.json").write_text('{"model_type": "chat", "llm_config": {}}')
    zero2hf.convert(step, out, merge_lora=True)
    model["language_model"] = model["language_model"].merge_and_unload()
    torch.testing.assert_close(tensors_in(out), dict(model.state_dict()))


def test_an_adapter_on_an_encoder_alone(step, out):
    model = with_lora(from_base("t5", transformers.T5EncoderModel), target_modules=["q", "v"])
    model.peft_config["default"].task_type = "FEATURE_EXTRACTION"
    zero2hf.convert(train(model, step, adapter=model), out, merge_lora=True)
    assert_computes(load_strictly(out), model)


def qwen3_5():
    linear = {f"linear_{key}": 4 for key in ("key_head_dim", "value_head_dim", "num_key_heads", "num_value_heads")}
    text = DECODER | linear | {"head_dim": 8, "layer_types": ["linear_attention", "full_attention"]}
    vision = {"depth": 1, "hidden_size": 8, "intermediate_size": 8, "num_heads": 2, "out_hidden_size": 16}
    vision |= {"patch_size": 2, "num_position_embeddings": 4}
    return transformers.Qwen3_5ForConditionalGeneration(
        transformers.Qwen3_5Config(text_config=text, vision_config=vision)
    )


def llama4():
    text = DECODER | {"head_dim": 4, "num_local_experts": 2, "intermediate_size_mlp": 8}
    vision = {"hidden_size": 8, "intermediate_size": 32, "num_hidden_layers": 1, "num_attention_heads": 2}
    vision |= dict.fromkeys(("vision_output_dim", "projector_input_dim", "projector_output_dim"), 8)
    vision |= {"image_size": 8, "patch_size": 4}
    return transformers.Llama4ForConditionalGeneration(
        transformers.Llama4Config(text_config=text, vision_config=vision)
    )


@needs_5
@pytest.mark.parametrize("make", [qwen3_5, llama4])
def test_a_language_model_that_was_taken_out_of_its_base(tmp_path, step, out, make):
    auto, whole = transformers.AutoModelForCausalLM, make()
    model = from_base(whole, auto)
    train(model, tmp_path / "full")
    zero2hf.convert(tmp_path / "full", "part", config="base")
    assert type(load_strictly("part")) is type(model)
    assert_computes(load_strictly("part"), model)
    zero2hf.convert(tmp_path / "full", "whole", base="base")
    assert type(load_strictly("whole")) is type(whole)
    assert_computes(auto.from_pretrained("whole"), model)

    model = with_lora(auto.from_pretrained("base"), task_type="CAUSAL_LM")
    zero2hf.convert(train(model, step, adapter=model), out, merge_lora=True)
    assert_computes(load_strictly(out), model)
    assert_computes(loaded(zero2hf.convert(step, "both", base="base")), model)
    vision = {name: tensor for name, tensor in tensors_in("base").items() if "vis" in name}
    assert_same({name: tensors_in(out)[name] for name in vision}, vision)


def test_a_tower_that_training_deleted_comes_back_from_the_base(step, out):
    model = from_base("llava")
    tower = model.model.vision_tower
    del model.model.vision_tower
    zero2hf.convert(train(model, step, frozen=True), out, base="base")
    model.model.vision_tower = tower
    assert_same(load_strictly(out).state_dict(), model.state_dict())
