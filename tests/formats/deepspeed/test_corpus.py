"""Every checkpoint that real DeepSpeed wrote, against what the live engine held."""

import json
import warnings

import peft
import pytest
import torch
from safetensors.torch import load_file

import zero2hf
from tests.support import assert_same, bits, cast, load_strictly, names_where, tensors_in

# Each has a test of its own, of the refusal.
UNRECOVERABLE = ("trainer-z3-lora-frozen-a", "ds0.16.9-autotp-phi3")
BASE_CHANGED_AND_LOST = ("trainer-z2-lora-pissa", "trainer-z2-lora-olora")
SPECIAL = UNRECOVERABLE + BASE_CHANGED_AND_LOST


def has_model(facts):
    return facts.get("has_model")


def is_lora(facts):
    return facts.get("has_merged") and facts.get("adapter_class", "LoraConfig") == "LoraConfig"


def logits_of(model, case):
    inputs = load_file(case.root / "expected" / "logits.safetensors")
    expected = inputs.pop("logits")
    with torch.no_grad():
        return model.eval()(**inputs).logits, expected


def load_adapter(model, folder):
    with warnings.catch_warnings():
        warnings.filterwarnings("error", message=".*missing adapter keys.*")
        return peft.PeftModel.from_pretrained(model, folder, strict_adapter_check="error")


@pytest.mark.parametrize("name", names_where(but=["ds0.16.9-autotp-phi3"]))
def test_raw_state_dict_is_the_truth(case, out, name):
    case = case(name)
    config = {"config": case.base} if "ds0.16.9-autotp" in name else {}
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32", **config)
    found, truth = tensors_in(out), case.truth
    if case.facts["frozen_only_in_base"]:
        truth = {key: value for key, value in truth.items() if key in found or key not in case.facts["frozen"]}
    packed = {key.partition(".weight")[0] for key in truth if ".weight.absmax" in key}
    assert_same(
        found,
        {k: v if k.partition(".weight")[0] in packed else cast({k: v}, torch.float32)[k] for k, v in truth.items()},
    )


@pytest.mark.parametrize(
    "name", ["z3-exclude-frozen", "ds0.8.3-z3", "trainer-z3-lora-gpt2", "trainer-z2-lora-bert", "trainer-z1-lora-tied"]
)
def test_raw_with_a_base_is_the_whole_truth(case, out, name):
    case = case(name)
    zero2hf.convert(case.checkpoint, out, raw=True, dtype="fp32", base=case.base)
    assert_same(tensors_in(out), cast(case.truth, torch.float32))


@pytest.mark.parametrize("dtype", [torch.float32, torch.bfloat16], ids=str)
@pytest.mark.parametrize("name", names_where(has_model, but=SPECIAL))
def test_model_is_what_transformers_saves(case, out, name, dtype):
    case = case(name)
    zero2hf.convert(case.checkpoint, out, dtype=dtype, **case.options_with_base)
    found, expected = tensors_in(out), cast(case.expected("model"), dtype)
    if name == "trainer-z3-lora-resized-saved":  # the adapter overrides these, and no file has their new rows
        expected |= {key: found[key] for key in ("lm_head.weight", "model.embed_tokens.weight")}
    assert_same(found, expected)
    assert load_strictly(out, dtype="auto").dtype == dtype


@pytest.mark.parametrize("name", names_where(lambda facts: facts["adapters"], but=UNRECOVERABLE))
def test_adapter_is_what_peft_saves_and_gives_the_trained_logits(case, out, name):
    case = case(name)
    result = zero2hf.convert(case.checkpoint, out, dtype="fp32", **case.options_with_base)
    for adapter in case.facts["adapters"]:
        inside = "" if adapter == "default" else adapter
        found, expected = tensors_in(result.adapter_dir / inside), case.expected(f"adapter/{inside}")
        expected = {k: v for k, v in expected.items() if ".modules_to_save." not in k and ".original_module." not in k}
        if "prompt_embeddings" in expected:  # an encoder's output, so sums may run in another order
            torch.testing.assert_close(found, expected, rtol=0, atol=1e-6)
        else:
            assert_same(found, expected)
    model = load_adapter(load_strictly(out), result.adapter_dir)
    if (case.root / "expected" / "logits.safetensors").exists():
        torch.testing.assert_close(*logits_of(model, case), rtol=0, atol=1e-3 if name in SPECIAL else 1e-5)


@pytest.mark.parametrize(
    "name",
    names_where(
        lambda facts: facts["adapters"] and facts["frozen_only_in_base"],
        but=[*UNRECOVERABLE, "trainer-z3-lora-unfrozen"],
    ),
)
def test_adapter_comes_alone_when_the_base_was_left_out(case, out, name):
    case = case(name)
    case.base.rename(case.root / "elsewhere")
    result = zero2hf.convert(case.checkpoint, out, dtype="fp32", **case.options)
    assert (result.model_dir, result.adapter_dir) == (None, out)
    assert not (out / "config.json").exists()
    found, expected = tensors_in(out), case.expected("adapter")
    dispensable = (".base_layer.weight", ".modules_to_save.weight", ".original_module.weight")
    expected = {key: value for key, value in expected.items() if key in found or not key.endswith(dispensable)}
    torch.testing.assert_close(found, expected, rtol=0, atol=1e-6 if "prompt_embeddings" in found else 0)
    assert json.loads((out / "adapter_config.json").read_text())["inference_mode"] is True


@pytest.mark.parametrize("name", names_where(is_lora, but=SPECIAL))
def test_merged_model_is_the_trained_model(case, out, name):
    case = case(name)
    result = zero2hf.convert(case.checkpoint, out, dtype="fp32", merge_lora=True, **case.options_with_base)
    assert result.adapter_dir is None
    model, found = load_strictly(out), tensors_in(out)
    if (case.root / "expected" / "logits.safetensors").exists():
        torch.testing.assert_close(*logits_of(model, case), rtol=0, atol=1e-5)
    if name.endswith("embedding-tied"):  # PEFT's own merge changes the head too
        assert not model.config.tie_word_embeddings
        return
    merged, unmerged = case.expected("merged"), case.expected("model")
    torch.testing.assert_close(found, merged, rtol=0, atol=1e-6)
    for key, tensor in merged.items():
        if key in unmerged and bits(tensor) == bits(unmerged[key]):
            assert bits(found[key]) == bits(tensor), key

    zero2hf.convert(case.checkpoint, out, dtype="bf16", merge_lora=True, force=True, **case.options_with_base)
    for key, tensor in tensors_in(out).items():
        if tensor.dtype == torch.bfloat16:
            steps = tensor.view(torch.int16).int() - merged[key].bfloat16().view(torch.int16).int()
            assert steps.abs().max() <= 1, key
