"""What `reshard` makes of each kind of source."""

from __future__ import annotations

import json
from dataclasses import replace
from pathlib import Path

from zero2hf.core.location import Location
from zero2hf.core.model import Document
from zero2hf.core.plan import Plan
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.huggingface.source import Export
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.families.configs import fitting_families
from zero2hf.formats.megatron.families.family import BUILT_IN, Family, family_of_config, named_family
from zero2hf.formats.megatron.families.from_hf import to_megatron
from zero2hf.formats.megatron.families.normalized_args import normalized_args
from zero2hf.formats.megatron.families.to_hf import refuse_deepspeed_options
from zero2hf.formats.megatron.folders import RELEASE
from zero2hf.formats.megatron.read.copies import check_copies
from zero2hf.formats.megatron.read.missing_tensors import warn_of_gaps
from zero2hf.formats.megatron.read.reader import read_megatron
from zero2hf.formats.megatron.state import State
from zero2hf.formats.megatron.write.modelscope import not_gpt3, plan_modelscope, plan_modelscope_of_model
from zero2hf.formats.megatron.write.padding import vocabulary_of
from zero2hf.formats.megatron.write.planning import plan_megatron, plan_release, with_family
from zero2hf.formats.vllm.target import plan_vllm
from zero2hf.libraries.side_files import HUB_PATTERNS, collect_side_files
from zero2hf.models import hub, model_folders
from zero2hf.models.hf_model import HfModel
from zero2hf.models.matching.completion import is_named
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, Options
from zero2hf.pipeline.load import read_checkpoint
from zero2hf.tensors import cast
from zero2hf.text import some
from zero2hf.transforms import cast_model

# An argument, and the keys under which a config has the same value.
_CONFIG_KEYS = {
    "hidden_size": ("hidden_size", "n_embd"),
    "num_layers": ("num_hidden_layers", "n_layer"),
    "num_attention_heads": ("num_attention_heads", "n_head"),
}


def _model_of_export(export: Export, options: Options, notes: Notes) -> HfModel:
    if export.faults:
        raise export.faults[0]
    if export.model is None or export.adapters:
        raise ModelError(f"{export.path} holds an adapter, which cannot be resharded. Merge it into its base.")
    if options.merge_lora or options.prefix or options.vocab_size:
        raise UsageError("--merge-lora, --prefix and --vocab-size are for training checkpoints. Leave them out.")
    origin = export.config
    if given := options.config or options.base:
        origin = hub.config_file(given, HUB_PATTERNS)
    if origin is None:
        raise ModelError(f"{export.path} has no config.json. Pass --config with the model's folder or Hub id.")
    if export.extras:
        notes.warn(f"Left out, as no part of the model: {some(export.extras.tensors)}.")
    files = collect_side_files([export.model.folder, origin.parent])
    return HfModel(export.model.tensors, read_json(origin), origin, export.path, files)


def _model_of_checkpoint(location: Location, options: Options, notes: Notes) -> HfModel:
    reading = replace(options, needs_model=True, family=options.family if location.trainer.megatron else None)
    checkpoint, assembler = read_checkpoint(location, reading, notes)
    assembly = cast_model(assembler.build(checkpoint))
    if assembly.adapters:
        raise ModelError(f"{location.tag} holds an adapter, which cannot be resharded. Pass --merge-lora.")
    if not assembly.skeleton or not assembly.weights:
        raise ModelError(f"transformers has no class for the model in {location.tag}. Pass --import.")
    if assembly.extras.values:
        notes.warn(f"Left out, as no part of the model: {some(assembly.extras.values)}.")
    files = {name: data for name, data in assembly.files.items() if name != "config.json"}
    return HfModel(
        assembly.weights.values,
        json.loads(assembly.files["config.json"]),
        assembly.config_path or location.tag,
        location.tag,
        files,
    )


def _plan_of_model(model: HfModel, request: LayoutRequest, options: Options, notes: Notes) -> Plan:
    if request.format == "vllm":
        return plan_vllm(model, request, options, notes)
    if request.format == "modelscope":
        return plan_modelscope_of_model(model, request, options, notes)
    return plan_release(to_megatron(model, options, notes), model.where, request, options, notes)


def _chosen(state: State, options: Options, notes: Notes) -> State:
    """The tensors that are to be written, in their dtype."""
    named = (name for name in state.tensors if is_named(name, options.extra))
    if unwanted := [name for name in named if not any(family.parts_of(name) for family in BUILT_IN.values())]:
        notes.warn(f"Left out, as no part of the model: {some(unwanted)}.")
        found = state.read_extra_states()
        whole_modules = tuple({name.partition(".")[0] + "." for name in unwanted} - {"decoder."})
        kept = {key: values for key, values in found.items() if not key.startswith(whole_modules)}
        state = replace(state, read_extra_states=lambda: kept)
    elif options.extra:
        notes.warn("--extra names no tensor that could be left out: those that a family knows always stay.")
    tensors = {name: tensor for name, tensor in state.tensors.items() if name not in unwanted}
    if dtype := options.dtype:
        tensors = {name: t if name.endswith(".expert_bias") else cast(t, dtype) for name, t in tensors.items()}
    return replace(state, tensors=tensors)


def _own_config(state: State, location: Location, options: Options, notes: Notes) -> tuple[Document, Path] | None:
    """Another model's config would have rows of this one's tokens cut off."""
    given = options.config or options.base
    if not (
        origin := model_folders.ModelFolders(location, replace(options, config=given), None, None, notes).find_config()
    ):
        return None
    document = read_json(origin)
    sizes = document.get("text_config") or document
    for name, keys in _CONFIG_KEYS.items():
        if (found := next((sizes[key] for key in keys if key in sizes), None)) != state.args.get(name):
            problem = f"{origin} is of another model: its {keys[0]} is {found}, not {state.args.get(name)}."
            if given:
                raise ModelError(f"{problem} Pass the right --config, or --vocab-size.")
            notes.warn(f"{problem} It is not used.")
            return None
    return document, origin


def _family_of(state: State, config: tuple[Document, Path] | None, named: str | None, where: Path) -> Family | None:
    """None is needed, but one is worth reporting."""
    if config:
        return family_of_config(*config, named) if named or config[0].get("model_type") in BUILT_IN else None
    fitting = [named_family(named)] if named else fitting_families(normalized_args(state.args, where))
    return fitting[0] if len(fitting) == 1 else None


def _plan_of_state(state: State, location: Location, request: LayoutRequest, options: Options, notes: Notes) -> Plan:
    where = location.tag
    refuse_deepspeed_options(options)
    if names.EMBEDDING not in state.tensors:
        raise ModelError(f"{where} lacks {names.EMBEDDING}. Use another step.")
    warn_of_gaps(state, where, notes)
    state = _chosen(state, options, notes)
    if unjoined := next((name for name in state.tensors if names.UNJOINED in name), None):
        raise ModelError(
            f"No rule says how {unjoined.partition(names.UNJOINED)[0]} in {where} is cut over tensor-parallel ranks. "
            "Leave it out with --extra, or have Megatron load the model and save it with --ckpt-format torch_dist."
        )
    if state.format == "modelscope":
        plan = plan_modelscope(state, where, request, options, notes)
    else:
        config = _own_config(state, location, options, notes)
        family = _family_of(state, config, options.family, where)
        rows, tokens = (
            state.tensors[names.EMBEDDING].shape[0],
            model_folders.vocabulary_of(config[0]) if config else None,
        )
        vocabulary = vocabulary_of(state.args, rows, options.vocab_size, tokens, where, notes)
        state.iteration = None if where.name == RELEASE else state.iteration
        plan = plan_megatron(state, vocabulary, where, request, options, notes)
        plan = with_family(plan, family) if family else plan
        if plan.iteration is not None:
            notes.remark("Optimizer and RNG state are not carried over: load with --no-load-optim --no-load-rng.")
    if not options.dry_run:
        check_copies(state.copies, options.num_proc)
    return plan


def plan_resharding(source: Location | Export, request: LayoutRequest, options: Options, notes: Notes) -> Plan:
    if isinstance(source, Export):
        return _plan_of_model(_model_of_export(source, options, notes), request, options, notes)
    if source.trainer.megatron and request.format != "vllm":
        state = read_megatron(source, options).state
        request = replace(request, format=request.format or state.format)
        from_modelscope, to_modelscope = state.format == "modelscope", request.format == "modelscope"
        # Anything else needs a family, to translate the arguments or to stand in for them.
        if from_modelscope == to_modelscope and (from_modelscope or "num_layers" in state.args):
            return _plan_of_state(state, source, request, options, notes)
        if to_modelscope and state.args.get("position_embedding_type") not in (None, "learned_absolute"):
            raise not_gpt3(source.tag)
        request = replace(request, tp=request.tp or state.layout.tp)
    plan = _plan_of_model(_model_of_checkpoint(source, options, notes), request, options, notes)
    if plan.format in ("torch", "torch_dist"):
        notes.remark("The result is a release: training from it starts at iteration 0, with a new optimizer.")
    return plan
