import math
import os
import shutil
from fractions import Fraction

import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import zero2hf
from tests.support import (
    assert_same,
    edit_json,
    edit_torch_file,
    flip_bit,
    load_strictly,
    master_span,
    masters_of,
    run_cli,
    tensors_in,
)
from tests.trainer_runs import tiny_llama, with_logs
from zero2hf.tensors import lazy

DRAWS = int(os.environ.get("ZERO2HF_MEAN_DRAWS", "2000"))


def rounded_once(exact, dtype):
    """The nearest value, ties to even, by exact arithmetic. `Tensor.to` would go through float32."""
    info = torch.finfo(dtype)

    def nearest(value):
        unit = Fraction(max(2.0 ** (math.frexp(value)[1] - 1), info.smallest_normal)) * Fraction(info.eps)
        return math.copysign(round(Fraction(value) / unit) * unit, value)

    return torch.tensor(list(map(nearest, exact.flatten().tolist())), dtype=torch.float64).to(dtype).view(exact.shape)


def mean_of(states, dtype, coefficients=None):
    coefficients = coefficients or [1] * len(states)

    def exact(name):
        first, *rest = (state[name].double() * each for state, each in zip(states, coefficients, strict=True))
        return sum(rest, first) / math.fsum(coefficients)

    return {name: rounded_once(exact(name), dtype) for name in states[0]}


def save_states(root, states):
    for number, state in enumerate(states):
        (root / str(number)).mkdir()
        save_file(state, root / f"{number}/model.safetensors")
    return [root / str(number) for number in range(len(states))]


@pytest.mark.parametrize("dtype", [torch.bfloat16, torch.float16, torch.float32])
@pytest.mark.parametrize("coefficients", [None, [0.2, 0.3, 1.7]])
def test_the_mean_is_rounded_once(tmp_path, out, dtype, coefficients, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 512)
    torch.manual_seed(0)
    narrow = torch.float16 if dtype == torch.float16 else torch.bfloat16
    scales = 2.0 ** torch.randint(-26 if narrow == torch.float16 else -135, 12, (DRAWS,)).double()
    low = (torch.randn(DRAWS) * scales).to(narrow)
    ties = (low.float() + (low.view(torch.int16) + 1).view(narrow).float()) / 2
    nudged = (ties.view(torch.int32) + torch.randint(-1, 2, (DRAWS,), dtype=torch.int32)).view(torch.float32)
    states = [
        {"ties": each, "any": torch.randn(DRAWS // 8, 7), "zero": -torch.zeros(3)} for each in (nudged, ties, ties)
    ]
    expected = mean_of(states, dtype, coefficients)
    if dtype != torch.float32:
        twice = mean_of(states, torch.float32, coefficients)["ties"].to(dtype)
        assert (twice != expected["ties"]).sum() > DRAWS // 10
    zero2hf.average(save_states(tmp_path, states), out, dtype=dtype, coefficients=coefficients)
    assert_same(tensors_in(out), expected)


@pytest.fixture
def zero_run(case, tmp_path):
    """Three steps at stage 3, and the masters of each as DeepSpeed's own script reads them."""
    from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint

    source, masters = case("trainer-z3").checkpoint, []
    for number in (9, 10, 11):
        step = shutil.copytree(source, tmp_path / f"run/checkpoint-{number}")
        for path in step.rglob("*_optim_states.pt"):
            edit_torch_file(path, lambda state: [each.data.normal_() for each in masters_of(state)])
        masters.append(get_fp32_state_dict_from_zero_checkpoint(step))
    return tmp_path / "run", masters


def test_the_last_steps_of_a_run_are_averaged_from_their_masters(zero_run, out, capsys):
    run, masters = zero_run
    status, text, _ = run_cli(capsys, "average", run, "--last", 2, "--output", out, "--coefficients", 1, 3)
    assert status == 0 and f"0.75     {run}/checkpoint-11" in text
    found = tensors_in(out)
    assert_same(
        found, {name: each for name, each in mean_of(masters[1:], torch.bfloat16, [1, 3]).items() if name in found}
    )
    load_strictly(out)
    assert zero2hf.verify(out).ok

    assert zero2hf.average(run, out, last=2, coefficients=[1, 3]).status == "already averaged"
    for replace in (lambda: zero2hf.average(run, out, last=2), lambda: zero2hf.convert(run, out)):
        with pytest.raises(zero2hf.OutputError, match="--force"):
            replace()
    flip_bit(damaged := min(run.glob("checkpoint-9/*/*_optim_states.pt")), master_span(damaged)[0])
    with pytest.raises(zero2hf.CheckpointError, match="CRC"):
        zero2hf.average(run, out, last=3, force=True)
    assert_same(tensors_in(out), found)


def test_sources_may_be_of_different_kinds(case, tmp_path, out):
    tied = case("z3-llama-tied")
    zero2hf.convert(tied.checkpoint, tmp_path / "export", **tied.options)
    state = {name: each * 2 for name, each in load_strictly(tmp_path / "export").state_dict().items()}
    old = shutil.copytree(
        tmp_path / "export", tmp_path / "old", ignore=shutil.ignore_patterns("model.*", "zero2hf.json")
    )
    torch.save(state | {"model.layers.0.self_attn.rotary_emb.inv_freq": torch.ones(2)}, old / "pytorch_model.bin")
    expected = mean_of(
        [{name: each[name] for name in tensors_in(tmp_path / "export")} for each in (state, tied.truth)], torch.float32
    )
    zero2hf.average([old, tied.checkpoint], out, dtype="fp32", **tied.options)
    assert_same(tensors_in(out), expected)
    zero2hf.average([tied.checkpoint, old], tmp_path / "reversed", dtype="fp32", **tied.options)
    assert_same(load_strictly(tmp_path / "reversed").state_dict(), load_strictly(out).state_dict() | {})


def test_adapters_are_averaged_as_merged_weights(trainer_run, out):
    steps = [trainer_run("lora") / "checkpoint-2"]
    steps.append(steps[0].with_name("checkpoint-10"))
    merged = [peft.PeftModel.from_pretrained(tiny_llama(), step).merge_and_unload().state_dict() for step in steps]
    result = zero2hf.average(steps, out)
    assert result.adapter_dir is None and result.coefficients == (0.5, 0.5)
    torch.testing.assert_close(tensors_in(out), mean_of(merged, torch.float32), atol=1e-7, rtol=1e-6)


def _rename(state):
    state["model.norm.gain"] = state.pop("model.norm.weight")


@pytest.mark.parametrize(
    ("config", "change", "words"),
    [
        ({"rms_norm_eps": 0.5}, None, "rms_norm_eps"),
        ({"rope_parameters": {"rope_type": "default", "rope_theta": 5.0}}, None, "rope_theta"),
        (
            {"vocab_size": 31},
            lambda state: state.update({n: t[:31].clone() for n, t in state.items() if len(t) == 32}),
            "shapes",
        ),
        ({"num_hidden_layers": 1}, lambda state: [state.pop(n) for n in list(state) if ".1." in n], "only one has"),
        ({}, _rename, "norm"),
    ],
)
def test_different_models_are_not_averaged(trainer_run, out, config, change, words):
    run = trainer_run()
    edit_json(run / "checkpoint-8/config.json", **config)
    if change:
        change(state := load_file(run / "checkpoint-8/model.safetensors"))
        save_file(state, run / "checkpoint-8/model.safetensors")
    with pytest.raises(zero2hf.Error, match=words):
        zero2hf.average(run, out, last=3)
    assert not out.exists()


def test_integers_have_no_mean(tmp_path, out):
    states = [{"w": torch.ones(2), "ids": torch.arange(3), "bn.num_batches_tracked": torch.tensor(n)} for n in (1, 2)]
    first, second, third = save_states(tmp_path, [*states, states[0] | {"ids": torch.arange(1, 4)}])
    zero2hf.average([first, second], out)
    assert_same(tensors_in(out), states[1])
    with pytest.raises(zero2hf.ModelError, match="ids, which is int64"):
        zero2hf.average([first, third], tmp_path / "other")


def test_bad_requests(trainer_run, run, out, capsys):
    folder = trainer_run()
    for arguments, status, words in [
        ([folder], 2, "two or more"),
        ([folder, folder, "--last", 2], 2, "one run"),
        ([folder, "--last", 6], 1, "only 5 finished steps"),
        ([folder, "--last", 2, "--coefficients", 1], 2, "Give 2"),
        ([folder, "--last", 2, "--coefficients", 1, "nan"], 2, "above 0"),
        ([with_logs(run, trainer_run("nan")).folder, "--last", 2], 1, "has diverged"),
        ([trainer_run("lora"), "--last", 2, "--raw"], 2, "merge"),
    ]:
        found, _, error = run_cli(capsys, "average", *arguments, "--output", out)
        assert (found, words in error, out.exists()) == (status, True, False), error
