"""Converts a draw's step, loads the export as a user would, and compares its outputs with the live model's."""

import json
import traceback
from pathlib import Path

import peft
import torch
import transformers
from safetensors.torch import load_file

import zero2hf
from zero2hf import convert, verify  # now, rather than in each fork

from .architectures import ARCHITECTURES
from .training import STEP

RIGHT, REFUSED, UNTRAINABLE, WRONG = "right", "rightly refused", "could not be trained", "wrong"
TOLERANCE = {"fp32": 1e-4, "bf16": 0.04}  # as a share of the largest logit


def _config_option(draw):
    return {"adapter_config": "given"} if draw.wrapping == "backbone" else {}


def _convert(draw):
    """With the options that a user cannot avoid: what no file of the step says."""
    options = {"merge_lora": draw.merge} | _config_option(draw)
    if draw.saver == "engine without frozen" and (not draw.method or draw.wrapping == "backbone"):
        options["base"] = "base"
    return convert(STEP, "out", **options)


def _convert_as_advised(draw):
    """Where no file names the head's class and the tensors fit several, the refusal asks for a config that does."""
    trained_as = ARCHITECTURES[draw.architecture].trained_as
    try:
        return _convert(draw)
    except zero2hf.ModelError as error:
        is_named = draw.saver == "trainer" or draw.settings.get("task_type")
        if is_named or not trained_as or "Set architectures" not in str(error):
            raise
    config = json.loads((STEP / "config.json").read_text()) | {"architectures": [trained_as.__name__]}
    (STEP / "config.json").write_text(json.dumps(config))
    return _convert(draw)


def _load_model(draw, folder):
    architecture = ARCHITECTURES[draw.architecture]
    if Path(folder).resolve() == Path("base").resolve():
        model = architecture.load(folder, draw.dtype)
        if draw.grown:
            model.resize_token_embeddings(draw.vocabulary, mean_resizing=False)
        return model
    (name,) = json.loads(Path(folder, "config.json").read_text())["architectures"]
    arguments = {key: value for key, value in architecture.arguments.items() if key != "num_labels"}
    model, report = getattr(transformers, name).from_pretrained(folder, output_loading_info=True, **arguments)
    assert not any(report.values()), report
    return model


def _loaded(draw, result):
    """Each way to load the export: an adapter goes on the base that it names, and on the exported one."""
    if not result.adapter_dir:
        yield _load_model(draw, result.model_dir)
        return
    stacked = draw.wrapping == "stacked"
    folder = result.adapter_dir / draw.adapter if (result.adapter_dir / draw.adapter).exists() else result.adapter_dir
    named = peft.PeftConfig.from_pretrained(folder).base_model_name_or_path
    for base in {Path(named), result.model_dir or Path(named)}:
        model = _load_model(draw, base)
        if draw.method == "XLORA":
            model.config.use_cache = False
        model = peft.PeftModel.from_pretrained(model, folder)
        if stacked:
            model.load_adapter(result.adapter_dir / "first", "first")
            model.base_model.set_adapter(["first", "default"])
        yield model


def _gap(draw, model, live):
    logits = draw.logits(model.to(draw.dtype))  # DeepSpeed casts all of a model, adapters and rotary frequencies too
    return float((logits - live["logits"]).abs().max() / live["logits"].abs().max())


def _lost(draw, live):
    """The frozen parameters that are in no file, and that loading does not compute again."""
    is_peft_model = draw.method and draw.wrapping not in ("backbone", "injected")
    if draw.saver == "engine" or (draw.saver == "trainer" and not is_peft_model):
        return []
    files = [path for path in Path().rglob("*.safetensors") if path.parts[0] != "out"]
    kept = {row.to(draw.dtype).float().numpy().tobytes() for path in files for row in _rows(load_file(path))}
    computed = draw.settings.get("init_lora_weights") in ("pissa", "olora", "mica") or "kasa_config" in draw.settings
    return [
        name
        for name, value in live["frozen"].items()
        if not all(row.to(draw.dtype).float().numpy().tobytes() in kept for row in _rows({name: value}))
        and "ranknum" not in name
        and not (computed and ("base_layer" in name or "lora_B.default" in name))
    ]


def _rows(tensors):
    """Rows rather than tensors, since saving splits fused experts and joins a prompt's parts."""
    return (row for tensor in tensors.values() if tensor.numel() for row in torch.atleast_2d(tensor).flatten(0, -2))


def _verdict(draw):
    live = torch.load("live.pt")
    if _gap(draw, draw.build(), live) < 2 * TOLERANCE[draw.precision]:
        return UNTRAINABLE, "training hardly changed the outputs"
    try:
        result = _convert_as_advised(draw)
    except zero2hf.Error as error:
        return (REFUSED if _lost(draw, live) else WRONG), f"refused: {error}"
    torch.manual_seed(draw.seed + 1)  # what loading initialises at random must not be right by chance
    gap = max(_gap(draw, model, live) for model in _loaded(draw, result))
    if not gap < TOLERANCE[draw.precision]:
        return WRONG, f"the logits differ by {gap:.2g}; in no file: {_lost(draw, live)[:2]}"
    verification = verify(STEP, "out", **_config_option(draw))
    if not verification.ok:
        return WRONG, f"verify fails a right export: {(*verification.faults, *verification.differences)[:2]}"
    return RIGHT, ""


def write_verdict(draw):
    try:
        outcome, why = _verdict(draw)
    except Exception:
        outcome, why = WRONG, traceback.format_exc()[-700:]
    Path("verdict.json").write_text(json.dumps({"outcome": outcome, "why": why}))
