import inspect
import os

import peft
import pytest
import torch
from safetensors.torch import load_file

import zero2hf
from tests.support import assert_same, cast, flip_bit, master_span, names_where, snapshot, tensors_in
from zero2hf.compat import get_fp32_state_dict_from_zero_checkpoint


@pytest.fixture(scope="module")
def stock():
    os.environ.setdefault("DS_ACCELERATOR", "cpu")
    from deepspeed.utils import zero_to_fp32

    return zero_to_fp32.get_fp32_state_dict_from_zero_checkpoint


@pytest.mark.parametrize("name", ["z3-buffers", "z3-scalars", "z3-frozen", "z2-compiled"])
def test_open_checkpoint_is_a_mapping_of_the_truth(case, name):
    case = case(name)
    weights = zero2hf.open_checkpoint(case.checkpoint)
    assert_same(dict(weights), case.truth)
    assert len(weights) == len(case.truth) and "nothing" not in weights
    assert_same(dict(zero2hf.open_checkpoint(case.checkpoint, dtype=torch.float16)), cast(case.truth, torch.float16))


def test_open_checkpoint_is_lazy_and_never_hands_out_a_damaged_tensor(case):
    case = case("z2-bf16-w2")
    flip_bit(case.optimizer(1), master_span(case.optimizer(1))[0])
    weights = zero2hf.open_checkpoint(case.checkpoint)
    assert torch.equal(weights["model.embed_tokens.weight"], case.truth["model.embed_tokens.weight"])
    for _ in range(2):
        with pytest.raises(zero2hf.CheckpointError, match="CRC"):
            weights["lm_head.weight"]


def test_iter_weights_gives_the_saved_names(case):
    case = case("trainer-z3-qwen3-moe")
    assert_same(dict(zero2hf.iter_weights(case.checkpoint)), cast(case.expected("model"), torch.bfloat16))


def test_iter_weights_does_not_drop_an_adapter(case):
    case = case("m4-z3-lora")
    with torch.inference_mode():
        assert_same(
            dict(zero2hf.iter_weights(case.checkpoint, dtype="fp32")), case.expected("model") | case.expected("adapter")
        )


@pytest.mark.parametrize(
    "name",
    [
        "m4-z2-lora-pissa",
        "trainer-z3-lora-unfrozen",
        "trainer-z2-p-tuning",
        "trainer-z2-vera",
        "trainer-z2-adalora",
        "z3-resized",
        "tf4.57-mixtral",
    ],
)
def test_load_model_gives_the_trained_logits_and_writes_nothing(case, name):
    case = case(name)
    before = snapshot(case.root)
    model = zero2hf.load_model(case.checkpoint, dtype="fp32", **case.options)
    assert isinstance(model, peft.PeftModel) == bool(case.facts["adapters"]) and not model.training
    inputs = load_file(case.root / "expected" / "logits.safetensors")
    expected = inputs.pop("logits")
    torch.testing.assert_close(model(**inputs).logits, expected, rtol=0, atol=1e-5)
    assert snapshot(case.root) == before


def test_load_model_loads_every_adapter(case):
    case = case("trainer-z2-lora-two-adapters")
    assert_same(zero2hf.load_model(case.checkpoint, dtype="fp32").state_dict(), cast(case.truth, torch.float32))


def test_compat_has_deepspeeds_signature(stock):
    ours, theirs = (inspect.signature(f).parameters for f in (get_fp32_state_dict_from_zero_checkpoint, stock))
    assert [(p.name, p.default) for p in ours.values()] == [(p.name, p.default) for p in theirs.values()]


@pytest.mark.parametrize("exclude", [False, True])
@pytest.mark.parametrize(
    "name",
    names_where(lambda facts: facts["stock"] == "correct" and facts["layout"] == "engine" and not facts["adapters"]),
)
def test_compat_gives_deepspeeds_result(corpus_root, stock, name, exclude):
    folder = str(corpus_root / name / "checkpoint")
    ours = get_fp32_state_dict_from_zero_checkpoint(folder, exclude_frozen_parameters=exclude)
    theirs = stock(folder, exclude_frozen_parameters=exclude)
    assert_same(ours, theirs)


def test_compat_shares_ties_and_has_a_lazy_mode(case):
    case = case("z3-llama-tied")
    eager = get_fp32_state_dict_from_zero_checkpoint(case.checkpoint)
    assert eager["lm_head.weight"] is eager["model.embed_tokens.weight"]
    lazy = get_fp32_state_dict_from_zero_checkpoint(case.checkpoint, lazy_mode=True)
    assert_same({name: tensor.contiguous() for name, tensor in lazy.items()}, case.truth)


@pytest.mark.parametrize(
    "options",
    [{"dtype": "int8"}, {"max_shard_size": "lots"}, {"num_proc": 0}, {"colour": 1}, {"raw": True, "merge_lora": True}],
)
def test_bad_options(tmp_path, options):
    with pytest.raises(zero2hf.UsageError):
        zero2hf.convert(tmp_path, **options)


def test_the_caller_keeps_its_torch_threads_and_hears_nothing(case, out, capsys):
    threads = torch.get_num_threads()
    zero2hf.convert(case("trainer-z3").checkpoint, out)
    assert torch.get_num_threads() == threads and capsys.readouterr().out == ""
    assert tensors_in(out)
