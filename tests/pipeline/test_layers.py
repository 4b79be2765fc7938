import pytest
import torch
from safetensors.torch import save_file

import zero2hf
from tests.support import run_cli
from zero2hf.tensors import lazy


def test_verify_sums_up_by_layer(tmp_path, capsys, monkeypatch):
    monkeypatch.setattr(lazy, "BLOCK_ELEMENTS", 16)
    torch.manual_seed(0)
    names = [f"model.layers.{layer}.experts.{expert}.weight" for layer in (10, 2) for expert in (0, 1)]
    first = {name: torch.randn(8, 8) for name in (*names, "lm_head.weight")}
    second = {name: tensor.clone() for name, tensor in first.items()}
    second[names[0]][0] += 1  # one block of one tensor
    second["lm_head.weight"] *= 1e20
    paths = [tmp_path / name for name in ("a.safetensors", "b.safetensors")]
    for state, path in zip((first, second), paths, strict=True):
        save_file(state, path)

    layers = zero2hf.verify(*paths).layers
    counts = [("lm_head", 1, 0), ("model.layers.2", 2, 2), ("model.layers.10", 2, 1)]
    assert [(layer.name, layer.tensors, layer.unchanged) for layer in layers] == counts
    for layer in layers:
        ours, theirs = (
            torch.cat([t for n, t in each.items() if n.startswith(layer.name)]).double() for each in (first, second)
        )
        assert layer.relative_change == pytest.approx(float((theirs - ours).norm() / ours.norm()), rel=1e-12)
    assert "Unchanged: 3 of 5 tensors" in run_cli(capsys, "verify", *paths)[1]
    assert "relative change" not in run_cli(capsys, "verify", paths[0], paths[0])[1]
