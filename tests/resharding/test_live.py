"""Real FSDP2 and ZeRO-3 jobs reshard themselves live, to what the offline path makes of their checkpoints."""

import json
import subprocess
import sys
from pathlib import Path

import pytest
import torch

import zero2hf
from tests.resharding.cases import CASES
from tests.resharding.probes import PROCESSES, assert_lean_and_on_device, assert_shards_like_offline, recorded
from tests.support import assert_same


@pytest.fixture(scope="module")
def root(tmp_path_factory):
    folder = tmp_path_factory.mktemp("live")
    command = [sys.executable, "-m", "tests.resharding.job", folder]
    done = subprocess.run(command, cwd=Path(__file__).parents[2], capture_output=True, text=True)
    assert done.returncode == 0, done.stderr[-6000:]
    return folder


def in_every_process(root, name):
    first, *others = (json.loads((root / f"outcomes_{n}.json").read_text())[name] for n in range(PROCESSES))
    assert others == [first] * len(others)
    return first


@pytest.mark.parametrize("name", CASES)
def test_same_bits_as_offline_before_and_after_a_step(root, name):
    case, folder = CASES[name], root / name
    merging = {"merge_lora": bool(case.lora)}
    for when in ("before", "after"):
        assert_shards_like_offline(folder, when, folder / when, **case.options, **merging)
        expected = dict(zero2hf.iter_weights(folder / when, dtype=case.options.get("dtype"), **merging))
        for process in range(PROCESSES):
            assert_same(recorded(folder, when, process)["weights"], expected)
    before = recorded(folder, "before", 0)["weights"]
    assert not any(
        torch.equal(before[name], each)
        for name, each in expected.items()
        if ".0." in name and name.endswith(("q_proj.weight", "c_attn.weight"))
    )


@pytest.mark.parametrize("name", [name for name, case in CASES.items() if case.is_counted])
def test_only_what_is_lacking_travels_and_the_host_waits_once(root, name):
    # A merge also needs each lora_A whole: two layers' seven of rank 3, in fp32.
    assert_lean_and_on_device(root / name, allowance=2 * 3 * (6 * 48 + 80) * 4 if CASES[name].lora else 0)


def test_any_composition_is_what_torch_gives(root):
    assert in_every_process(root, "compositions") == []


@pytest.mark.parametrize("name", ["tied", "transformers", "inactive adapter"])
def test_fills_engines_as_they_name_their_tensors(root, name):
    assert in_every_process(root, name) is True


@pytest.mark.parametrize("name", ["switched adapter", "frozen later"])
def test_the_optimizer_says_which_parameters_have_masters(root, name):
    assert in_every_process(root, name) is True


_DOWN = "model.layers.1.mlp.down_proj.weight"
_MISTAKES = {
    "shape": f"ModelError: The engine's {_DOWN} has the shape [47, 40], not [48, 40]",
    "dtype": f"ModelError: The engine's {_DOWN} is torch.float32, not float16",
    "device": f"ModelError: The engine's {_DOWN} has no values",
    "partitioned": f"ModelError: The engine's {_DOWN} has the shape [0], not [48, 40]. It seems partitioned",
    "freed": f"ModelError: The engine's {_DOWN} has no values",
    "missing": f"ModelError: The engine has no {_DOWN}",
    "stale": "ModelError: The trained model has nothing for the engine's adapter.weight",
    "aliased": f"ModelError: The engine ties model.layers.0.mlp.down_proj.weight and {_DOWN}",
    "itself": "ModelError: The engine's lm_head.weight is a DTensor",
    "expanded": f"ModelError: The engine's {_DOWN} has elements that share memory",
    "overlapping": f"ModelError: The engine's {_DOWN} has elements that share memory",
    "sparse": f"ModelError: The engine's {_DOWN} has the layout torch.sparse_coo",
    "twice": f"UsageError: into() was given several tensors as {_DOWN}",
    "no such device": "UsageError: The device 'cuda:99' cannot be used",
    "disabled": "ModelError: The adapter 'default' is disabled",
    "rescaled": "ModelError: The adapter 'default' is rescaled",
    "no pairs": "UsageError: into() takes pairs",
    "swapped": f"CheckpointError: {_DOWN} differs between process 1 and process 3",
    "nan": f"CheckpointError: {_DOWN} in process 1 holds NaN",
    "overflow": f"CheckpointError: {_DOWN} in process 1 holds 1e+06, which overflows float16",
    "merge overflows": "CheckpointError: The merged model.layers.0.self_attn.q_proj.weight in process 1 holds",
    "offloaded": f"ModelError: {_DOWN} has no values",
    "swapped out": "ModelError: base_model.model.model.embed_tokens.weight has no values",
    "masters": "ModelError: The result depends on the fp32 master of",
    "other adapter": "ModelError: The adapter 'default' is no longer the active one",
    "mixed": "UsageError: Some processes called into() and others weights()",
    "options": "UsageError: The processes gave different options",
    "bucket": "UsageError: bucket_size is too small for 4 processes",
}


@pytest.mark.parametrize("name", _MISTAKES)
def test_one_mistake_stops_every_process_before_anything_is_written(root, name):
    assert in_every_process(root, name).startswith(_MISTAKES[name])


def test_a_mistake_names_its_process(root):
    assert in_every_process(root, "shape").endswith("(Found in process 1.)")
