"""Processes with a real megatron-core model reshard it live, to what the offline path makes of their checkpoint."""

import json

import pytest
import torch

import zero2hf
from tests.formats.megatron.support import TOKENS, VOCABULARY, save_model
from tests.resharding.probes import assert_lean_and_on_device, assert_shards_like_offline, recorded
from tests.support import assert_same, cast, tensors_in


def run_live(megatron, folder, name, training, inference, trains=False, dp=1):
    model = save_model(name, folder / "model")
    written = zero2hf.reshard(model, folder / "written", layer_spec="local", **training)
    torch.save(TOKENS, folder / "tokens.pt")
    live = {"config": model, "inference": inference, "trains": trains}
    megatron(flags=written.megatron_args, folder=folder, tokens=VOCABULARY, live=live, dp=dp)
    return model


@pytest.fixture(scope="module")
def qwen(megatron, tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    run_live(megatron, folder, "qwen2_few_groups", {"tp": 2, "pp": 2, "padded_vocab_size": 384}, {"tp": 4}, trains=True)
    return folder


def test_tp2_pp2_to_tp4(qwen):
    assert_shards_like_offline(qwen, "before", qwen / "written", config=qwen / "model", dtype="fp32", tp=4)
    assert_lean_and_on_device(qwen)
    for process in range(4):
        found = recorded(qwen, "before", process)["weights"]
        assert_same(found, cast(tensors_in(qwen / "model"), torch.float32))


def test_after_an_optimizer_step(qwen):
    assert_shards_like_offline(qwen, "after", qwen / "torch_dist", config=qwen / "model", dtype="fp32", tp=4)
    trained = dict(zero2hf.iter_weights(qwen / "torch"))
    assert not any(torch.equal(trained[name], old.float()) for name, old in tensors_in(qwen / "model").items())
    for process in range(4):
        assert_same(recorded(qwen, "after", process)["weights"], trained)


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        ("diverged", "CheckpointError: decoder.layers.0.input_layernorm.weight differs between process "),
        ("nan", "CheckpointError: decoder.layers.0.mlp.linear_fc2.weight in process 1 holds NaN or infinity"),
        ("offloaded", "ModelError: decoder.layers.0.mlp.linear_fc2.weight has no values"),
        ("reshaped", "ModelError: decoder.layers.0.mlp.linear_fc2.weight is no longer"),
        ("mixed", "UsageError: Some processes called shard() and others weights()"),
        ("layout", "Use one of: 1, 2, 4"),
        ("model", "ModelError: The model is a TransformerLayer"),
        ("vocabulary", "so rows would be lost"),
        ("config", "layernorm_epsilon is 0.001, not 0.5"),
    ],
)
def test_one_mistake_stops_every_process(qwen, mistake, message):
    for process in range(4):
        assert message in json.loads((qwen / f"misuse_{process}.json").read_text())[mistake]


@pytest.mark.parametrize(
    ("training", "dp", "inference"),
    [
        ({"pp": 2, "vpp": 2, "ep": 2}, 1, {"tp": 2, "pp": 2, "ep": 2}),
        ({"tp": 2, "ep": 2, "etp": 1}, 2, {"tp": 2}),
    ],
    ids=["experts on virtual stages", "replicas"],
)
def test_other_layouts(megatron, tmp_path, training, dp, inference):
    model = run_live(megatron, tmp_path, "qwen3_moe", training, inference | {"dtype": "bf16"}, dp=dp)
    assert_shards_like_offline(tmp_path, "before", model, dtype="bf16", **inference)
    assert_lean_and_on_device(tmp_path)
    assert_same(recorded(tmp_path, "before", 3)["weights"], tensors_in(model))


def test_outside_a_job():
    with pytest.raises(zero2hf.UsageError, match="init_process_group"):
        zero2hf.LiveResharding(torch.nn.Linear(1, 1), "config")
