"""Exports of real DeepSpeed runs, loaded by diffusers, against what the live models computed."""

import json
import shutil
import sys

import diffusers
import peft
import pytest
import torch
from safetensors.torch import load_file, save_file

import zero2hf
from tests.libraries.denoisers import COGVIDEOX, FLUX, UNET, VAE, WAN, build, denoise
from tests.support import assert_same, edit_json, tensors_in
from zero2hf import ModelError
from zero2hf.libraries import skeleton_of
from zero2hf.options import ModelOptions

CLASSES = {"wan": WAN, "cogvideox": COGVIDEOX, "flux": FLUX, "unet": UNET}
PIPELINES = {
    WAN: diffusers.WanPipeline,
    COGVIDEOX: diffusers.CogVideoXPipeline,
    FLUX: diffusers.FluxPipeline,
    UNET: diffusers.StableDiffusionPipeline,
}
LORAS = ["wan-lora", "cogvideox-lora", "flux-lora", "unet-lora", "flux-pissa"]


def class_of(folder):
    return CLASSES[folder.name.partition("-")[0]]


def load(folder, **options):
    name = json.loads((folder / "config.json").read_text())["_class_name"]
    model, report = getattr(diffusers, name).from_pretrained(folder, output_loading_info=True, **options)
    assert not any(report.values()), report
    return model


def assert_computes_as_trained(model, folder):
    live = torch.load(folder / "live.pt")
    with torch.no_grad():
        found = denoise(model.eval().to(live.dtype), class_of(folder), live.dtype)
        untrained = denoise(build(class_of(folder)).eval().to(live.dtype), class_of(folder), live.dtype)
    torch.testing.assert_close(found, live, rtol=0, atol=1e-5)
    assert (untrained - live).abs().max() > 1e-3


def pipeline_around(model):
    """A pipeline with no other model, which is all that loading a LoRA needs."""
    pipeline_class = PIPELINES[type(model).__name__]
    components = dict.fromkeys(pipeline_class._get_signature_keys(pipeline_class)[0])
    components |= {"unet" if "unet" in components else "transformer": model}
    return pipeline_class(**components | {"scheduler": diffusers.DDIMScheduler(steps_offset=1, clip_sample=False)})


def weights_files(folder):
    return {path.name: path.read_bytes() for path in folder.glob("*model*")}


@pytest.mark.parametrize("name", CLASSES)
def test_a_model_is_what_save_pretrained_writes(run, tmp_path, out, name):
    folder = run(name)
    zero2hf.convert(folder / "step", out, config=folder / "base")
    assert_computes_as_trained(load(out), folder)

    for limit in ("5GB", "3KB"):
        ours, real = tmp_path / f"ours-{limit}", tmp_path / f"real-{limit}"
        zero2hf.convert(folder / "step", ours, config=folder / "base", dtype="bf16", max_shard_size=limit)
        load(out, torch_dtype=torch.bfloat16).save_pretrained(real, max_shard_size=limit)
        assert weights_files(ours) == weights_files(real)
        assert (torch.float32 in {tensor.dtype for tensor in tensors_in(ours).values()}) == (name == "wan")


def test_modules_that_deepspeed_cast_are_saved_as_they_ran(run, out):
    folder = run("wan-bf16")
    zero2hf.convert(folder / "step", out, config=folder / "base")
    live = torch.load(next(folder.rglob("*model_states.pt")), weights_only=False)["module"]
    assert_same(tensors_in(out), live)


@pytest.mark.parametrize("base", ["pipeline", "subfolder", "hub", "hub subfolder"])
@pytest.mark.parametrize(("name", "component"), [("wan-frozen", "transformer"), ("unet-frozen", "unet")])
def test_frozen_weights_come_from_the_base(run, on_hub, out, name, component, base):
    folder = run(name)
    root = on_hub(folder / "base") if "hub" in base else folder / "base"
    zero2hf.convert(folder / "step", out, base=f"{root}/{component}" if "subfolder" in base else root)
    assert_computes_as_trained(load(out), folder)


def test_twin_models_of_a_pipeline_are_told_apart_only_where_it_matters(run, out):
    frozen, whole = run("wan-frozen"), run("wan")
    shutil.move(frozen / "base/transformer", frozen / "base/transformer_2")
    build(WAN, seed=1).save_pretrained(frozen / "base/transformer")
    with pytest.raises(ModelError, match=r"Give --base one of: \S+/transformer, \S+/transformer_2"):
        zero2hf.convert(frozen / "step", out, base=frozen / "base")
    zero2hf.convert(frozen / "step", out, base=frozen / "base/transformer_2")
    assert_computes_as_trained(load(out), frozen)
    zero2hf.convert(whole / "step", out, base=frozen / "base", force=True)
    assert_computes_as_trained(load(out), whole)


def test_the_config_that_the_training_script_saved_is_found(run, out):
    folder = run("unet")
    for name in ("unet", "unet_ema"):
        (folder / "step" / name).mkdir()
        shutil.copy(folder / "base/unet/config.json", folder / "step" / name)
    zero2hf.convert(folder / "step", out)
    assert_computes_as_trained(load(out), folder)


def test_a_config_of_another_size_is_refused(run, out):
    folder = run("flux")
    edit_json(folder / "base/transformer/config.json", num_single_layers=2)
    with pytest.raises(ModelError, match=r"single_transformer_blocks\.1"):
        zero2hf.convert(folder / "step", out, config=folder / "base")


@pytest.mark.parametrize("name", CLASSES)
def test_a_widened_input_layer_corrects_the_config(run, out, name):
    folder = run(name)
    config = next(path for path in folder.glob("base/*/config.json") if path.parent.name in ("transformer", "unet"))
    edit_json(config, in_channels=1)
    zero2hf.convert(folder / "step", out, config=folder / "base")
    assert_computes_as_trained(load(out), folder)


def test_the_output_of_flux_does_not_widen_with_its_input(tmp_path):
    model = build(FLUX)
    model.save_pretrained(tmp_path)
    model.x_embedder = torch.nn.Linear(4, 16)
    shapes = {name: tuple(tensor.shape) for name, tensor in model.state_dict().items()}
    document = skeleton_of(tmp_path / "config.json", ModelOptions()).with_trained_sizes(shapes).document
    assert (document["in_channels"], document["out_channels"]) == (4, 2)
    type(model).from_config(document).load_state_dict(model.state_dict())


@pytest.mark.parametrize("name", [*LORAS, "flux-lora-head"])
def test_a_merge_computes_as_trained(run, out, name):
    folder = run(name)
    zero2hf.convert(folder / "step", out, base=folder / "base", merge_lora=True)
    assert_computes_as_trained(load(out), folder)


@pytest.mark.parametrize("with_config", [True, False])
@pytest.mark.parametrize("name", LORAS)
def test_a_pipeline_loads_the_lora_with_its_alpha(run, out, name, with_config):
    folder = run(name)
    result = zero2hf.convert(folder / "step", out, adapter_only=True, config=folder / "base" if with_config else None)
    model = build(class_of(folder))
    exec(result.load_with, {"pipeline": pipeline_around(model)})
    assert_computes_as_trained(model, folder)


@pytest.mark.parametrize("name", ["flux-pissa", "flux-lora-head", "unet-lora"])
def test_the_loading_line_gives_the_trained_model(run, out, name):
    folder = run(name)
    scope = {"diffusers": diffusers, "peft": peft}
    exec(zero2hf.convert(folder / "step", out, base=folder / "base").load_with, scope)
    assert_computes_as_trained(scope["model"], folder)
    assert (out / "adapter/pytorch_lora_weights.safetensors").exists() == (name != "flux-lora-head")


@pytest.mark.parametrize("name", ["wan-bf16", "wan-frozen", "cogvideox-lora", "flux-lora"])
def test_an_export_verifies_and_is_inspected(run, out, name):
    folder = run(name)
    zero2hf.convert(folder / "step", out, **{"base": folder / "base"} if name != "flux-lora" else {})
    assert zero2hf.verify(folder / "step", out).ok
    assert zero2hf.inspect(out).tensors


def test_verify_notices_what_diffusers_would_load_wrongly(run, tmp_path, out):
    folder = run("wan-lora")
    zero2hf.convert(folder / "step", out)
    (out / "zero2hf.json").unlink()
    path = out / "pytorch_lora_weights.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(path).items()}, path)  # without alpha
    assert not zero2hf.verify(folder / "step", out).ok

    folder, out = run("wan"), tmp_path / "model"
    zero2hf.convert(folder / "step", out, config=folder / "base")
    (out / "zero2hf.json").unlink()
    (out / "diffusion_pytorch_model.safetensors").rename(out / "model.safetensors")
    assert "does not load model.safetensors" in zero2hf.verify(out).faults[0]
    assert not zero2hf.verify(folder / "step", out).ok


@pytest.mark.parametrize("name", ["cogvideox", "wan-frozen", "unet-lora", "flux-lora-head"])
def test_load_model_computes_as_trained(run, name):
    folder = run(name)
    assert_computes_as_trained(zero2hf.load_model(folder / "step", base=folder / "base"), folder)


def test_a_lora_without_its_alpha_is_refused(run, tmp_path, out):
    folder = run("unet-lora")
    saved = folder / "step/pytorch_lora_weights.safetensors"
    save_file({key: tensor.clone() for key, tensor in load_file(saved).items()}, saved)
    with pytest.raises(ModelError, match="--adapter-config"):
        zero2hf.convert(folder / "step", out)
    peft.LoraConfig(r=2, lora_alpha=6, target_modules=["to_k", "conv1"]).save_pretrained(tmp_path / "lora")
    zero2hf.convert(folder / "step", out, adapter_config=tmp_path / "lora")
    model = build(UNET)
    pipeline_around(model).load_lora_weights(out)
    assert_computes_as_trained(model, folder)


def test_old_names_of_attention_blocks_load_as_in_diffusers(tmp_path):
    build(VAE).save_pretrained(tmp_path)
    path = tmp_path / "diffusion_pytorch_model.safetensors"
    old = {
        key.replace("to_q", "query").replace("to_out.0", "proj_attn"): t.clone() for key, t in load_file(path).items()
    }
    save_file(old, path)
    assert_same(skeleton_of(tmp_path / "config.json", ModelOptions()).load(old), load(tmp_path).state_dict())


def test_a_class_of_ones_own_is_checked_once_imported(run, tmp_path, out):
    folder = run("wan-frozen")
    edit_json(folder / "base/transformer/config.json", _class_name="OwnWan")
    source = tmp_path / "own_wan.py"
    source.write_text("import diffusers\n\nclass OwnWan(diffusers.WanTransformer3DModel):\n    pass\n")
    result = zero2hf.convert(folder / "step", out, base=folder / "base", imports=[str(source)])
    assert (result.model_class, result.warnings) == ("OwnWan", ())
    assert json.loads((out / "config.json").read_text())["_class_name"] == "OwnWan"
    assert_computes_as_trained(sys.modules["own_wan"].OwnWan.from_pretrained(out), folder)


@pytest.mark.parametrize("config", ["base", "base/transformer"])
def test_without_diffusers_the_extra_is_named(run, out, monkeypatch, config):
    folder = run("wan")
    monkeypatch.setitem(sys.modules, "diffusers", None)
    monkeypatch.delitem(sys.modules, "zero2hf.libraries.diffusers.skeleton", raising=False)
    with pytest.raises(ModelError, match=r"zero2hf\[diffusers\]"):
        zero2hf.convert(folder / "step", out, config=folder / config)
