"""Brings two checkpoints or exports under the same names, going by their files and never by `zero2hf.json`."""

from __future__ import annotations

import json
from dataclasses import dataclass, field, replace
from typing import Any

from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Model
from zero2hf.engine.blocks import storages_of
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.huggingface.side_files import config_differences
from zero2hf.formats.huggingface.source import Export, Part
from zero2hf.libraries import skeleton_of
from zero2hf.models.build import ModelBuilder
from zero2hf.models.hints import Hints
from zero2hf.models.peft.configs import CONFIG_NAME, DEFAULT
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.tensors import FLOAT32, LazyTensor
from zero2hf.text import count
from zero2hf.transforms import cast_model

Named = dict[str, LazyTensor]
_SCALING = ("r", "lora_alpha", "use_rslora", "rank_pattern", "alpha_pattern")


@dataclass
class Side:
    model: Named
    adapters: dict[str, tuple[Named, dict[str, Any]]]  # tensors and config, by name; a single one is `default`
    extras: Named
    config: dict[str, Any] = field(default_factory=dict)

    @property
    def tensors(self) -> Named:
        named = {
            key if name == DEFAULT else f"{name}/{key}": tensor
            for name, (tensors, _) in self.adapters.items()
            for key, tensor in tensors.items()
        }
        return self.model | named | self.extras


def _adapter_name(part: Part, export: Export) -> str:
    nested = any(other.folder.parent == part.folder for other in export.adapters)
    return DEFAULT if nested or len(export.adapters) == 1 else part.folder.name


def side_of_export(export: Export) -> Side:
    adapters = {_adapter_name(p, export): (p.tensors, read_json(p.folder / CONFIG_NAME)) for p in export.adapters}
    return Side(
        export.model.tensors if export.model else {},
        adapters,
        export.extras.tensors if export.extras else {},
        read_json(export.config) if export.config else {},
    )


def _side_of_assembly(assembly: Model) -> Side:
    single = len(assembly.adapters) == 1
    adapters = {DEFAULT if single else a.name: (dict(a.tensors.values), a.config) for a in assembly.adapters}
    return Side(
        dict(assembly.weights.values) if assembly.weights else {},
        adapters,
        dict(assembly.extras.values),
        json.loads(assembly.files.get("config.json", "{}")),
    )


def side_of_checkpoint(checkpoint: Checkpoint) -> Side:
    weights = clean_names(checkpoint.weights)
    return Side({name: weight.tensor for name, weight in weights.items() if weight.tensor}, {}, {})


def config_faults(left: Side, right: Side) -> list[str]:
    """Equal weights under another RoPE base or LoRA alpha are another model."""
    of_model = [f"The configs differ: {each}." for each in config_differences(left.config, right.config)]
    return of_model + [
        f"The adapter '{name}' has {key} = {ours.get(key)} on one side and {theirs.get(key)} on the other."
        for name in left.adapters.keys() & right.adapters.keys()
        for ours, theirs in [(left.adapters[name][1], right.adapters[name][1])]
        for key in _SCALING
        if (ours.get(key) or None) != (theirs.get(key) or None)
    ]


def pair_exports(left: Export, right: Export, options: Options) -> tuple[Side, Side]:
    sides = side_of_export(left), side_of_export(right)
    if sides[0].model.keys() != sides[1].model.keys():  # tied copies, or another release's names
        for side, config in zip(sides, (left.config or right.config, right.config or left.config), strict=True):
            if side.model and (skeleton := skeleton_of(config, options)):
                side.model = (skeleton).as_loaded(side.model)
    return sides


def _as_exported(checkpoint: Checkpoint, export: Export, hints: Hints, options: Options, notes: Notes) -> Model:
    """Convert the checkpoint, on paper, into the kind of thing that the export is."""
    has_adapter = bool(TrainingNames(clean_names(checkpoint.weights)).parsed)
    merged = has_adapter and not export.adapters
    if merged:
        notes.remark(f"{export.path} has no adapter, so it is compared with the checkpoint's adapter merged in.")
    options = replace(options, dtype=FLOAT32, merge_lora=merged, adapter_only=export.model is None, extra=("*",))
    if export.model and not merged and not options.base:  # what the checkpoint left out, the export may have
        options = replace(options, base=str(export.model.folder))
    elif export.config and not options.config:
        options = replace(options, config=str(export.config))
    try:
        return cast_model(ModelBuilder(checkpoint.location, hints, options, Notes(silent=True)).build(checkpoint))
    except ModelError:
        if not export.adapters or options.adapter_config:
            raise
    folder = min((part.folder for part in export.adapters), key=lambda folder: len(folder.parts))
    notes.remark(f"The adapter's config is taken from {folder}, so it is not compared.")
    options = replace(options, adapter_config=str(folder))
    return cast_model(ModelBuilder(checkpoint.location, hints, options, Notes(silent=True)).build(checkpoint))


def _pair_state_dicts(checkpoint: Checkpoint, theirs: Side, notes: Notes) -> tuple[Side, Side]:
    weights = checkpoint.weights
    ours = {name: t for name, t in checkpoint.tensors.items() if name in theirs.model or not weights[name].tied_to}
    filled = [name for name in theirs.model if name not in ours and (checkpoint.frozen_excluded or name in weights)]
    if filled:
        notes.warn(f"Not compared: {count(len(filled), 'frozen tensor')} that the checkpoint left out.")
    return Side(ours, {}, {}), replace(theirs, model={n: t for n, t in theirs.model.items() if n not in filled})


def pair_checkpoint_and_export(
    checkpoint: Checkpoint, export: Export, hints: Hints, options: Options, notes: Notes
) -> tuple[Side, Side]:
    theirs = side_of_export(export)
    if export.model and export.config is None:
        return _pair_state_dicts(checkpoint, theirs, notes)

    assembly = _as_exported(checkpoint, export, hints, options, notes)
    ours = _side_of_assembly(assembly)
    if export.model is None and not checkpoint.frozen_excluded:
        notes.warn("The export is an adapter alone, so whatever the checkpoint holds of the base was not compared.")
    if assembly.skeleton and ours.model.keys() != theirs.model.keys():
        ours.model = (assembly.skeleton).as_loaded(ours.model)
        theirs.model = (skeleton_of(export.config, options) or assembly.skeleton).as_loaded(theirs.model)
    exported = {path for part in export.parts for path in part.files}
    borrowed = [
        name for name, t in ours.model.items() if t.numel and {s.file.path for s in storages_of([t])} <= exported
    ]
    if borrowed:
        notes.warn(f"Not compared: {count(len(borrowed), 'frozen tensor')} that the checkpoint left out. Pass --base.")
    for name in borrowed:
        del ours.model[name]
        theirs.model.pop(name, None)
    for name, (tensors, _) in theirs.adapters.items():  # PEFT also saves frozen embeddings, if it has them
        ours_too = ours.adapters.get(name, ({}, {}))[0]
        theirs.adapters[name] = (
            {key: t for key, t in tensors.items() if key in ours_too or not key.endswith(".base_layer.weight")},
            theirs.adapters[name][1],
        )
    return ours, theirs
