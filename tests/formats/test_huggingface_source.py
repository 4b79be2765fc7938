"""A Hugging Face model or adapter as the source of `convert`, and steps that hold only a model."""

import json
import shutil

import peft
import pytest
import torch
import transformers

import zero2hf
from tests.support import assert_same, cast, edit_json, load_strictly, snapshot, tensors_in

TOKENS = torch.tensor([[3, 1, 4, 15, 9, 2]])


@pytest.fixture
def base(tmp_path):
    torch.manual_seed(0)
    sizes = {
        "vocab_size": 21,
        "hidden_size": 8,
        "intermediate_size": 10,
        "num_attention_heads": 2,
        "num_hidden_layers": 2,
    }
    config = transformers.LlamaConfig(**sizes, tie_word_embeddings=True, pad_token_id=0, initializer_range=0.3)
    transformers.LlamaForCausalLM(config).save_pretrained(tmp_path / "base")
    return tmp_path / "base"


def trained_adapter(model, folder, **settings):
    model = peft.get_peft_model(model, peft.LoraConfig(r=2, lora_alpha=5, **settings))
    with torch.no_grad():
        for parameter in filter(lambda each: each.requires_grad, model.parameters()):
            parameter += 0.1 * torch.randn_like(parameter)
    model.save_pretrained(folder)
    return model.eval()


def test_a_model_is_cast_and_sharded_with_its_other_files(base, out):
    for name in ("LICENSE", "merges.txt", "optimizer.pt"):
        (base / name).write_text(name)
    zero2hf.convert(base, out, dtype="fp16", max_shard_size="1KB")
    assert_same(tensors_in(out), cast(tensors_in(base), torch.float16))
    assert len(list(out.glob("*.safetensors"))) > 1
    assert load_strictly(out, dtype="auto").dtype == torch.float16
    assert [(out / name).exists() for name in ("LICENSE", "merges.txt", "optimizer.pt")] == [True, True, False]
    assert zero2hf.verify(base, out).ok


def test_bin_becomes_what_transformers_would_save(base, out):
    expected = tensors_in(base)
    torch.save(load_strictly(base).state_dict(), base / "pytorch_model.bin")
    (base / "model.safetensors").unlink()
    zero2hf.convert(base, out)
    assert_same(tensors_in(out), expected)
    assert (out / "model.safetensors").exists()


def test_with_nothing_to_change_and_no_output_it_loads_as_it_is(base, tmp_path):
    before = snapshot(tmp_path)
    with pytest.raises(zero2hf.CheckpointError, match="Load it as it is"):
        zero2hf.convert(base)
    with pytest.raises(zero2hf.OutputError):
        zero2hf.convert(base, base, dtype="bf16", force=True)
    assert snapshot(tmp_path) == before
    assert zero2hf.convert(base, dtype="bf16").model_dir == tmp_path / "hf" / "base"


@pytest.mark.parametrize(
    ("changes", "words"), [({"num_hidden_layers": 3}, "lacks"), ({"quantization_config": {"bits": 4}}, "quantised")]
)
def test_a_folder_that_would_give_a_wrong_model_is_refused(base, out, changes, words):
    edit_json(base / "config.json", **changes)
    with pytest.raises(zero2hf.Error, match=words):
        zero2hf.convert(base, out, dtype="bf16")
    assert not out.exists()


@pytest.mark.parametrize(
    ("task", "settings"),
    [
        ("CausalLM", {"task_type": "CAUSAL_LM"}),
        ("CausalLM", {"use_dora": True, "modules_to_save": ["input_layernorm"], "target_modules": "all-linear"}),
        ("CausalLM", {"target_modules": ["q_proj"], "trainable_token_indices": [3, 9]}),
        ("CausalLM", {"modules_to_save": ["embed_tokens"], "ensure_weight_tying": True}),
        ("CausalLM", {"modules_to_save": ["lm_head"]}),
        ("CausalLM", {"target_modules": ["embed_tokens", "lm_head", "v_proj"]}),
        ("SequenceClassification", {"task_type": "SEQ_CLS"}),
    ],
)
def test_an_adapter_merges_into_the_base_that_it_names(base, tmp_path, out, task, settings):
    model = getattr(transformers, f"AutoModelFor{task}").from_pretrained(base)
    expected = trained_adapter(model, tmp_path / "adapter", **settings)(TOKENS).logits
    zero2hf.convert(tmp_path / "adapter", out, merge_lora=True)
    torch.testing.assert_close(load_strictly(out)(TOKENS).logits, expected)
    assert zero2hf.verify(tmp_path / "adapter", out).ok


def test_an_export_of_base_and_adapter_merges_by_itself_in_the_dtype_of_its_base(base, tmp_path, out):
    zero2hf.convert(base, tmp_path / "half", dtype="bf16")
    expected = trained_adapter(load_strictly(tmp_path / "half", dtype=torch.float32), tmp_path / "adapter")
    zero2hf.convert(tmp_path / "adapter", tmp_path / "both", base=tmp_path / "half")
    assert_same(tensors_in(tmp_path / "both" / "adapter"), tensors_in(tmp_path / "adapter"))
    shutil.rmtree(tmp_path / "half")
    assert zero2hf.convert(tmp_path / "both", out, merge_lora=True).dtype == "bfloat16"
    merged = expected.merge_and_unload().state_dict()
    for name, tensor in tensors_in(out).items():
        torch.testing.assert_close(tensor, merged[name].bfloat16())


def test_an_adapter_alone_takes_the_dtype(base, tmp_path, out):
    trained_adapter(load_strictly(base), tmp_path / "adapter")
    zero2hf.convert(tmp_path / "adapter", out, dtype="bf16")
    assert_same(tensors_in(out), cast(tensors_in(tmp_path / "adapter"), torch.bfloat16))


def test_a_hub_id_is_read_from_the_cache(base, tmp_path, out, monkeypatch):
    repository = tmp_path / "cache" / "models--someone--tuned"
    expected = trained_adapter(load_strictly(base), repository / "snapshots" / ("a" * 40))(TOKENS).logits
    (repository / "refs").mkdir()
    (repository / "refs" / "main").write_text("a" * 40)
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_CACHE", str(tmp_path / "cache"))
    monkeypatch.setattr("huggingface_hub.constants.HF_HUB_OFFLINE", True)
    with pytest.raises(zero2hf.UsageError, match="OUTPUT_DIR"):
        zero2hf.convert("someone/tuned", merge_lora=True)
    with pytest.raises(zero2hf.CheckpointError, match="someone/else does not exist"):
        zero2hf.convert("someone/else", out)
    zero2hf.convert("someone/tuned", out, merge_lora=True)
    torch.testing.assert_close(load_strictly(out)(TOKENS).logits, expected)


def test_steps_that_hold_only_a_model_are_swept(base, tmp_path):
    run = tmp_path / "run"
    for number in (5, 10, 15):
        step = shutil.copytree(base, run / f"checkpoint-{number}")
        if number < 15:
            (step / "trainer_state.json").write_text(json.dumps({"global_step": number}))
    result = zero2hf.sweep(run, dtype="bf16", strip=True)
    assert [(step.step, step.status) for step in result.steps] == [(15, "saving"), (10, "converted"), (5, "converted")]
    assert zero2hf.convert(run, dtype="bf16").model_dir == run / "hf" / "checkpoint-10"
    shutil.rmtree(run / "checkpoint-10")
    assert_same(tensors_in(run / "hf" / "checkpoint-10"), cast(tensors_in(base), torch.bfloat16))
