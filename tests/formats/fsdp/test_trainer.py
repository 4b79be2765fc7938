"""A real Trainer under FSDP, with the callback."""

import pytest
from safetensors.torch import load_file

import zero2hf
from tests.support import assert_same, tensors_in


@pytest.mark.parametrize("name", ["trainer1", "trainer2"])
def test_the_callback_exports_the_gathered_model_and_a_sweep_strips(trainer_runs, name):
    folder = trainer_runs / name
    run, expected = folder / "run", load_file(folder / "gathered.safetensors")
    assert sorted(path.name for path in (folder / "exports").glob("[0-9]")) == ["1", "2", "3"]
    assert_same(tensors_in(folder / "exports" / "3"), expected)

    result = zero2hf.sweep(run, strip=True, config=folder / "base")
    assert [(step.step, step.stripped) for step in result.steps] == [(3, False), (2, False), (1, True)]
    assert_same(tensors_in(run / "hf" / "checkpoint-3"), expected)
    assert not list((run / "checkpoint-1").glob("optimizer*")) and list((run / "checkpoint-2").glob("optimizer*"))
    assert zero2hf.verify(run / "checkpoint-1", folder / "exports" / "1", config=folder / "base").ok

    (run / "checkpoint-3" / "trainer_state.json").unlink()
    assert zero2hf.convert(run, config=folder / "base").step == 2
