"""Load an export as a user would, and compare it with the record of the live model."""

import torch
from peft import PeftModel, get_peft_model_state_dict
from safetensors.torch import load_file
from transformers import AutoModelForCausalLM, AutoTokenizer


def load_model(folder, dtype="auto"):
    model, report = AutoModelForCausalLM.from_pretrained(folder, dtype=dtype, output_loading_info=True)
    assert not any(report.values()), report
    return model


def assert_same_logits(model, live):
    with torch.no_grad():
        logits = model.eval()(input_ids=live["input_ids"]).logits
    torch.testing.assert_close(logits.float(), live["logits"].float(), rtol=0, atol=0)


def assert_is_live_model(folder, record):
    """The export must be in fp32, so that it can equal the masters."""
    live, model = torch.load(record), load_model(folder)
    torch.testing.assert_close(dict(model.state_dict()), live["weights"], rtol=0, atol=0)
    assert_same_logits(model.bfloat16(), live)  # DeepSpeed casts the same way, rotary frequencies too


def assert_is_live_adapter(folder, base, record):
    live = torch.load(record)
    model = PeftModel.from_pretrained(load_model(base), folder)
    assert load_file(folder / "adapter_model.safetensors").keys() == get_peft_model_state_dict(model).keys()
    weights = dict(model.state_dict())
    torch.testing.assert_close(weights, {name: live["weights"][name] for name in weights}, rtol=0, atol=0)
    assert_same_logits(model.bfloat16(), live)


def assert_same_tokenizer(folder, base):
    exported, original = AutoTokenizer.from_pretrained(folder), AutoTokenizer.from_pretrained(base)
    assert exported.get_vocab() == original.get_vocab()
    assert exported("the cat sat").input_ids == original("the cat sat").input_ids
    assert exported.chat_template == original.chat_template
