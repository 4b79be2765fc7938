"""Exports of real DeepSpeed runs, loaded by sentence-transformers, against what the live models computed."""

import json
import shutil
import sys

import pytest
import sentence_transformers
import torch
from sentence_transformers import SentenceTransformer

import zero2hf
from tests.live.training.common import SENTENCES
from zero2hf import ModelError


def embeddings(model):
    """The prompt is the model's own default."""
    return torch.stack(
        [model.encode(SENTENCES[:4], task=task, convert_to_tensor=True) for task in ("query", "document")]
    )


def assert_embeds_as_trained(out, folder):
    live = torch.load(folder / "live.pt")
    torch.testing.assert_close(embeddings(SentenceTransformer(str(out))), live, rtol=0, atol=1e-5)
    assert (embeddings(SentenceTransformer(str(folder / "base"))) - live).abs().max() > 1e-3


def keep_only_deepspeeds_files(step):
    for path in step.iterdir():
        if not path.name.startswith(("global_step", "latest")):
            shutil.rmtree(path) if path.is_dir() else path.unlink()


@pytest.mark.parametrize("name", ["sentence-trainer", "dense", "routes", "static"])
def test_modules_and_prompts_are_kept(run, out, name):
    folder = run(name)
    assert not zero2hf.convert(folder / "step", out).warnings
    assert_embeds_as_trained(out, folder)
    assert zero2hf.verify(folder / "step", out).ok
    assert zero2hf.inspect(out).tensors


@pytest.mark.parametrize("from_hub", [False, True])
@pytest.mark.parametrize("name", ["dense-frozen", "dense-only", "routes-frozen"])
def test_frozen_modules_come_from_the_base(run, on_hub, out, name, from_hub):
    folder = run(name)
    with pytest.raises(ModelError, match="--base"):
        zero2hf.convert(folder / "step", out)
    keep_only_deepspeeds_files(folder / "step")
    zero2hf.convert(folder / "step", out, base=on_hub(folder / "base") if from_hub else folder / "base")
    assert_embeds_as_trained(out, folder)


@pytest.mark.parametrize("merge", [False, True])
@pytest.mark.parametrize("name", ["dense-lora", "dense-lora-alone"])
def test_an_adapter_loads_with_the_trained_dense_layer(run, out, name, merge):
    folder = run(name)
    zero2hf.convert(folder / "step", out, merge_lora=merge, base=folder / "base")
    assert (out / "adapter_config.json").exists() != merge
    assert_embeds_as_trained(out, folder)
    assert zero2hf.verify(folder / "step", out, base=folder / "base").ok


def test_an_adapter_gets_the_base_that_only_the_checkpoint_has(run, out):
    folder = run("dense-lora")
    config = json.loads((folder / "step/adapter_config.json").read_text())
    (folder / "step/adapter_config.json").write_text(json.dumps(config | {"base_model_name_or_path": None}))
    zero2hf.convert(folder / "step", out, config=folder / "base")
    assert_embeds_as_trained(out, folder)


@pytest.mark.parametrize("lost", ["modules.json", "1_Pooling/config.json", "2_Dense/model.safetensors"])
def test_verify_misses_no_file_of_a_module(run, out, lost):
    folder = run("dense")
    zero2hf.convert(folder / "step", out)
    (out / "zero2hf.json").unlink()
    assert zero2hf.verify(folder / "step", out).ok
    (out / lost).unlink()
    assert not zero2hf.verify(folder / "step", out).ok


def test_verify_asks_whether_the_base_of_an_adapter_alone_is_elsewhere(run, out):
    folder = run("dense-lora")
    zero2hf.convert(folder / "step", out, adapter_only=True)
    assert zero2hf.verify(folder / "step", out, base=folder / "base").ok
    assert not zero2hf.verify(folder / "step", out, base=run("dense") / "encoder").ok


def test_a_sweep_exports_the_modules_once(run, tmp_path, out):
    folder = run("sentence-trainer")
    shutil.move(folder / "step", folder / "run/checkpoint-2")
    zero2hf.sweep(folder / "run", out / "{step}")
    assert_embeds_as_trained(out / "2", folder)
    assert zero2hf.convert(folder / "run/checkpoint-2", out / "2").status == "already converted"


def test_the_loading_line_gives_a_cross_encoder(run, out):
    folder = run("cross-encoder")
    scope = {"sentence_transformers": sentence_transformers}
    exec(zero2hf.convert(folder / "step", out, config=folder / "base").load_with, scope)
    pairs = list(zip(SENTENCES[:2], SENTENCES[2:4], strict=True))
    scores = scope["model"].predict(pairs, activation_fn=torch.nn.Identity(), convert_to_tensor=True)
    torch.testing.assert_close(scores, torch.load(folder / "live.pt").flatten())


def test_pooling_that_nothing_records_is_asked_for(run, out):
    folder = run("dense")
    keep_only_deepspeeds_files(folder / "step")
    with pytest.raises(ModelError, match=r"how it pools\. Give --config"):
        zero2hf.convert(folder / "step", out, config=folder / "encoder")
    zero2hf.convert(folder / "step", out, config=folder / "base")
    assert_embeds_as_trained(out, folder)


@pytest.mark.parametrize(("name", "other"), [("dense", "sentence-trainer"), ("sentence-trainer", "dense")])
def test_the_modules_of_another_model_are_refused(run, out, name, other):
    folder = run(name)
    keep_only_deepspeeds_files(folder / "step")
    with pytest.raises(ModelError, match=r"modules\.json is not the trained model's"):
        zero2hf.convert(folder / "step", out, base=run(other) / "base")


def test_load_model_does_not_give_the_transformer_without_its_pooling(run):
    with pytest.raises(ModelError, match="only from a folder"):
        zero2hf.load_model(run("sentence-trainer") / "step")


def test_a_modules_config_that_was_cut_short_is_refused(run, out):
    step = run("sentence-trainer") / "step"
    (step / "1_Pooling/config.json").write_text("{")
    with pytest.raises(zero2hf.CheckpointError, match=r"1_Pooling/config\.json is damaged"):
        zero2hf.convert(step, out)


def test_a_module_may_not_lie_outside_the_folder(run, out):
    listing = run("dense") / "step/modules.json"
    listing.write_text(listing.read_text().replace("1_Pooling", "../base/1_Pooling"))
    with pytest.raises(zero2hf.Error, match="outside its folder"):
        zero2hf.convert(listing.parent, out)


def test_without_the_library_only_a_dense_layer_needs_the_extra(run, out, monkeypatch):
    pooled, dense = run("sentence-trainer"), run("dense")
    with monkeypatch.context() as patch:
        for name in [name for name in sys.modules if name.partition(".")[0] == "sentence_transformers"]:
            patch.setitem(sys.modules, name, None)
        with pytest.raises(ModelError, match=r"zero2hf\[sentence-transformers\]"):
            zero2hf.convert(dense / "step", out)
        zero2hf.convert(pooled / "step", out)
    assert_embeds_as_trained(out, pooled)
