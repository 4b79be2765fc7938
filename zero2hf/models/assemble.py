"""Decides what a checkpoint exports as: a model, adapters, both, or a bare state dict."""

from __future__ import annotations

from collections.abc import Collection
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING, Any

from zero2hf.checkpoints.checkpoint import Checkpoint, Role, Weight, Weights
from zero2hf.checkpoints.trainers import M4, Location
from zero2hf.containers.files import read_json
from zero2hf.errors import CheckpointError, ModelError
from zero2hf.models import config_edits, raw
from zero2hf.models.adapter_checks import check_against_peft, check_by_names
from zero2hf.models.adapter_configs import DEFAULT, AdapterConfig, config_for, find_adapter_configs
from zero2hf.models.adapters import AdapterParts, adapter_tensors, base_name, gather_adapter
from zero2hf.models.assembly import Adapter, Assembly, Tensors
from zero2hf.models.completion import Completed, complete_checked, complete_unchecked, is_named
from zero2hf.models.hints import Hints
from zero2hf.models.merging import require_mergeable
from zero2hf.models.peft_names import METHOD_ATTRIBUTES, PEFT_PREFIX, unwrapped
from zero2hf.models.prefix import guess_prefix
from zero2hf.models.side_files import collect_code, collect_side_files, has_tokenizer
from zero2hf.models.sources import Sources
from zero2hf.models.training_names import Sorted, TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import Options
from zero2hf.tensors import BFLOAT16, LazyTensor, Shape
from zero2hf.text import count, some

if TYPE_CHECKING:
    from zero2hf.models.classes import Classes
    from zero2hf.models.fitting import Fit


class Assembler:
    """transformers is imported only once a model is really needed: it costs seconds."""

    def __init__(self, location: Location, hints: Hints, options: Options, notes: Notes) -> None:
        self._location, self._hints, self._options, self._notes = location, hints, options, notes
        self._named_extras = (*location.trainer.extras, *options.extra)
        self._forced = options.dtype or (BFLOAT16 if location.trainer is M4 else None)

    @cached_property
    def _configs(self) -> dict[str, AdapterConfig]:
        configs = find_adapter_configs(self._location, self._options.adapter_config)
        if not configs and self._hints.lora:
            document = self._hints.lora | {"base_model_name_or_path": self._hints.base}
            return {DEFAULT: AdapterConfig(document, self._location.tag, in_checkpoint=False)}
        return configs

    @cached_property
    def _main_config(self) -> dict[str, Any]:
        config = self._configs.get(self._options.adapter or DEFAULT) or next(iter(self._configs.values()), None)
        return config.document if config else {}

    @cached_property
    def _sources(self) -> Sources:
        named = self._main_config.get("base_model_name_or_path") or self._hints.base
        return Sources(self._location, self._options, named, self._main_config.get("revision"), self._notes)

    def _classes(self, origin: Path) -> Classes | None:
        if self._options.no_model_check:
            return None
        from zero2hf.models.classes import find_classes, import_modules

        import_modules(self._options.imports)
        code = [origin.parent, *self._sources.folders] if self._options.trust_remote_code else []
        return find_classes(read_json(origin), code, bool(self._options.imports), self._main_config.get("task_type"))

    @cached_property
    def _declared_shapes(self) -> dict[str, Shape]:
        origin = self._sources.find_config()
        classes = self._classes(origin) if origin else None
        if not origin or not classes or not classes.declared:
            return {}
        from zero2hf.models.blueprint import Blueprint

        return Blueprint(classes.declared, classes.config_class, read_json(origin), BFLOAT16, origin).shapes

    def shape_of(self, name: str) -> Shape | None:
        """The model's shape for a training name under any wrappers."""
        parts = unwrapped(name).split(".")
        tails = (".".join(parts[start:]) for start in range(len(parts)))
        return next((self._declared_shapes[tail] for tail in tails if tail in self._declared_shapes), None)

    def assemble(self, checkpoint: Checkpoint, need_model: bool = False) -> Assembly:
        options = self._options
        dtype = self._forced or checkpoint.precision
        if checkpoint.masters_lost and options.weights != "module":
            self._accept_lost_masters(checkpoint, exact=dtype == checkpoint.precision)
        if options.raw and not options.base:
            return self._raw(checkpoint, checkpoint.weights)

        names = TrainingNames(clean_names(checkpoint.weights), self._method_prefixes())
        if not names.parsed:
            self._require_no_adapter_expected(names)
        wants_model = need_model or options.merge_lora or (bool(options.base) and not options.adapter_only)
        origin = self._sources.require_config() if wants_model or not names.parsed else self._sources.find_config()
        parts, fit = self._sort(checkpoint, names, origin)
        incomplete = bool(fit.unfilled()) if fit else parts.looks_incomplete(checkpoint.frozen_excluded)
        adapters = [] if options.raw else self._gather(parts, rescue=incomplete)
        trained = _trained_beside(parts, adapters, fit, self._named_extras)

        alone = bool(adapters) and not wants_model and (options.adapter_only or (incomplete and not trained))
        if not alone and origin is None:
            if incomplete:
                self._require_base_for(trained)
            origin = self._sources.require_config()
            parts, fit = self._sort(checkpoint, names, origin)
            adapters = self._gather(parts, rescue=incomplete)
        if fit:
            from zero2hf.models.fitting import resize

            fit = resize(fit, self._notes)
        self._check(adapters, fit)
        if alone:
            return self._adapters_alone(parts, adapters, trained, fit, checkpoint)
        assert origin
        return self._with_model(checkpoint, parts, fit, adapters, origin, bool(trained))

    def _accept_lost_masters(self, checkpoint: Checkpoint, exact: bool) -> None:
        problem = f"{checkpoint.location.tag} has no *_optim_states.pt files, which hold the master weights"
        if not exact or self._options.weights == "masters":
            raise CheckpointError(f"{problem}. Restore them, or pass --weights module for the 16-bit copy.")
        self._notes.warn(f"{problem}. The {checkpoint.precision} copy that training used is exported.")

    def _raw(self, checkpoint: Checkpoint, weights: Weights) -> Assembly:
        if self._options.prefix:
            weights = {name: weight for name, weight in weights.items() if name.startswith(self._options.prefix)}
        if self._options.exclude_frozen_parameters:
            weights = raw.only_trained(weights)
        elif not self._options.base:
            raw.warn_of_absent(checkpoint, self._notes)
        tensors = raw.as_trained(weights, self._forced)
        if not tensors.values:
            raise CheckpointError(f"{checkpoint.location.tag} holds no tensor that these options select. Check them.")
        return Assembly(self._forced or checkpoint.precision, tensors)

    def _method_prefixes(self) -> list[str]:
        others = {config.method for config in self._configs.values()} - METHOD_ATTRIBUTES.keys()
        if not others:
            return []
        import peft.mapping

        return [prefix for method in others if (prefix := peft.mapping.PEFT_TYPE_TO_PREFIX_MAPPING.get(method))]

    def _require_no_adapter_expected(self, names: TrainingNames) -> None:
        options, tag = self._options, self._location.tag
        if wrapped := next((name for name in names.weights if ".base_layer." in name), None):
            raise ModelError(
                f"{wrapped} is wrapped by PEFT, but no adapter is recognised. Pass --adapter-config, or --raw."
            )
        if options.merge_lora or options.adapter_only or options.adapter or options.adapter_config:
            raise ModelError(f"{tag} holds no adapter. Leave out the options that concern one.")
        if self._configs and any(f".{PEFT_PREFIX}" in f".{name}" for name in names.weights):
            origin = next(iter(self._configs.values())).origin
            raise ModelError(f"{tag} holds no tensor of the adapter in {origin} that is recognised. Use --raw.")

    def _sort(self, checkpoint: Checkpoint, names: TrainingNames, origin: Path | None) -> tuple[Sorted, Fit | None]:
        if origin and (classes := self._classes(origin)):
            from zero2hf.models.fitting import Fitter

            fitter = Fitter(checkpoint, names, self._options.prefix, self._notes)
            fit = fitter.choose(classes, read_json(origin), self._forced or checkpoint.precision, origin)
            return fit.parts, fit
        prefix = names.peft_root() or guess_prefix(names.weights, self._options.prefix, self._location.trainer)
        return names.sort(prefix, lambda name: False), None

    def _gather(self, parts: Sorted, rescue: bool) -> list[AdapterParts]:
        options, names = self._options, list(parts.adapters)
        if names and options.adapter and options.adapter not in names:
            raise ModelError(
                f"The checkpoint has no adapter '{options.adapter}'. Give --adapter one of: {some(names, 9)}."
            )
        if options.merge_lora and len(names) != 1 and not (names and options.adapter):
            raise ModelError(
                f"The model has {count(len(names), 'adapter')} ({some(names, 9)}). Say which to merge with --adapter."
            )
        if names and (idle := sorted(self._configs.keys() - {DEFAULT, *names})):
            self._notes.warn(
                f"The adapter {some(idle)} was frozen and is not in the checkpoint, so it is not exported."
            )
        chosen = [options.adapter] if options.adapter and names else names
        configs = {name: config_for(name, names, self._configs, self._location) for name in chosen}
        return [gather_adapter(name, config, parts, rescue) for name, config in configs.items()]

    def _check(self, adapters: list[AdapterParts], fit: Fit | None) -> None:
        for adapter in adapters:
            if adapter.config.origin == self._location.tag and not adapter.config.document.get("target_modules"):
                adapter.config.document["target_modules"] = adapter.targets  # xtuner works them out as it starts
            check_by_names(adapter)
            checked = fit and fit.has_own_names(adapter.targets) and check_against_peft(adapter, fit.blueprint)
            if not checked and adapter.config.method not in METHOD_ATTRIBUTES:
                raise ModelError(
                    f"{adapter.config.origin} uses the method {adapter.config.method}, whose keys only PEFT can "
                    "confirm, on a model that transformers knows. Pass --config, or use --raw."
                )
            if self._options.merge_lora:
                require_mergeable(adapter)

    def _require_base_for(self, trained: Collection[str]) -> None:
        if not self._sources.named:
            raise ModelError(
                f"Besides its adapter, the run trained {some(trained)}, and the rest of the base is not in the "
                "checkpoint. Pass --base to export both, or --adapter-only."
            )

    def _side_files(self, origin: Path | None) -> dict[str, bytes]:
        files = collect_side_files(self._sources.folders)
        if origin and self._options.trust_remote_code:
            config = {"config.json": config_edits.to_bytes(read_json(origin))}
            files |= collect_code(files | config, [origin.parent, *self._sources.folders])
        return files

    def _adapter(
        self, adapter: AdapterParts, base: dict[str, LazyTensor], fit: Fit | None, checkpoint: Checkpoint
    ) -> Adapter:
        document = adapter.config.document | {"inference_mode": True}
        if fit and not document.get("task_type") and not document.get("auto_mapping"):
            model_class = fit.blueprint.model_class
            document["auto_mapping"] = {
                "base_model_class": model_class.__name__,
                "parent_library": model_class.__module__,
            }
        dtype = self._forced or checkpoint.precision
        return Adapter(adapter.name, adapter_tensors(adapter, base, dtype, self._options.adapter_dtype), document)

    def _require_repeatable(self, adapter: AdapterParts) -> None:
        config = adapter.config
        if config.changes_base and not config.repeats_change_on_load:
            raise ModelError(
                f"{config.origin} was initialised with {config.initialisation}, which changed the base weights in a "
                "way that loading cannot repeat, and the output would lack that base. Use --raw."
            )

    def _adapters_alone(
        self,
        parts: Sorted,
        adapters: list[AdapterParts],
        trained: list[str],
        fit: Fit | None,
        checkpoint: Checkpoint,
    ) -> Assembly:
        for adapter in adapters:
            self._require_repeatable(adapter)
        if trained:
            self._notes.warn(f"The run also trained {some(trained)}, so this adapter alone is not the trained model.")
        if statistics := [name for name in parts.base if name.endswith(".running_mean")]:
            self._notes.warn(
                f"Training may have changed {some(statistics)}, which an adapter cannot hold. --base keeps them."
            )
        if parts.packed:
            self._notes.remark("The base model is quantised in the checkpoint, so the adapter is exported alone.")
        elif not self._options.adapter_only:
            self._notes.remark("The frozen base model is not in the checkpoint, so the adapter is exported alone.")
        beside = {
            parts.prefix + parts.wrapped[name]: weight
            for name, weight in parts.base.items()
            if weight.role is Role.TRAINED and not weight.tied_to and not any(a.lends(name) for a in adapters)
        }
        files = {name: data for name, data in self._side_files(None).items() if name != "generation_config.json"}
        return Assembly(
            self._forced or checkpoint.precision,
            adapters=[self._adapter(adapter, parts.tensors, fit, checkpoint) for adapter in adapters],
            extras=self._extras(beside | _distinct_outside(parts)),
            files=files,
        )

    def _extras(self, leftovers: Weights) -> Tensors:
        extras = raw.as_trained(leftovers, self._forced)
        if unnamed := [name for name in extras.values if not is_named(name, self._named_extras)]:
            self._notes.warn(f"The export has no place for {some(unnamed)}. They are kept in a file beside it.")
        return extras

    def _with_model(
        self,
        checkpoint: Checkpoint,
        parts: Sorted,
        fit: Fit | None,
        adapters: list[AdapterParts],
        origin: Path,
        base_was_trained: bool,
    ) -> Assembly:
        options, dtype = self._options, self._forced or checkpoint.precision
        merged = adapters[0] if options.merge_lora else None
        outside = _distinct_outside(parts)
        if fit:
            done = complete_checked(fit, outside, adapters, merged, self._sources, self._named_extras, self._notes)
        else:
            incomplete = parts.looks_incomplete(checkpoint.frozen_excluded)
            done = complete_unchecked(
                parts, outside, merged, incomplete, self._sources, self._named_extras, self._forced
            )
        if options.raw:
            return self._raw(checkpoint, _with_filled(checkpoint.weights, parts, done))

        exported = []
        for adapter in adapters:
            holds_changed_base = self._holds_changed_base(adapter, parts, merged is not None)
            if not merged:
                result = self._adapter(adapter, done.by_training_name, fit, checkpoint)
                if holds_changed_base:  # or loading would change it a second time
                    result.config["init_lora_weights"] = True
                unnamed = not result.config.get("base_model_name_or_path")
                resized = bool(fit and fit.resized) or self._sources.named_differs(read_json(origin))
                exported.append(
                    replace(
                        result,
                        needs_exported_base=base_was_trained or holds_changed_base or unnamed or resized,
                    )
                )

        files = self._side_files(origin)
        if done.blueprint:
            files["config.json"] = config_edits.to_bytes(done.blueprint.document)
            if "generation_config.json" not in files and (derived := done.blueprint.generation_config()):
                files["generation_config.json"] = derived
        else:
            document = config_edits.with_dtype(read_json(origin), dtype)
            files["config.json"] = config_edits.to_bytes(config_edits.untied(document) if done.untied else document)
            self._warn_unchecked(origin)
        if not has_tokenizer(files):
            self._notes.remark(
                "No tokenizer was found beside the checkpoint; --config brings one from a folder or the Hub."
            )
        recipe = config_edits.to_bytes(merged.config.document) if merged else b""
        return Assembly(dtype, done.tensors, done.blueprint, exported, self._extras(done.leftovers), files, recipe)

    def _holds_changed_base(self, adapter: AdapterParts, parts: Sorted, merging: bool) -> bool:
        """PiSSA and its kin move part of the base into the adapter before training starts."""
        config = adapter.config
        if not config.changes_base:
            return False
        held = [f"{module}.weight" in parts.tensors for module in adapter.targets]
        if all(held):
            return True
        if merging or any(held):
            raise ModelError(
                f"{config.origin} was initialised with {config.initialisation}, which changed the base weights, and "
                "the checkpoint lacks that changed base. Export the adapter alone, or give --base the changed base "
                "with an --adapter-config whose init_lora_weights is true."
            )
        self._require_repeatable(adapter)
        return False

    def _warn_unchecked(self, origin: Path) -> None:
        document = read_json(origin)
        why = f"transformers does not know the model type '{document.get('model_type')}'"
        if self._options.no_model_check:
            why = "--no-model-check was given"
        advice = (
            "--trust-remote-code checks them and copies the model's code"
            if document.get("auto_map")
            else ("--import MODULE checks them against a class of your own")
        )
        self._notes.warn(f"The tensors keep their training names and were not checked, since {why}. {advice}.")


def _trained_beside(parts: Sorted, adapters: list[AdapterParts], fit: Fit | None, extras: Collection[str]) -> list[str]:
    """The base model's weights that training changed and that no adapter's file holds."""
    strays = set(fit.strays) if fit else set()
    lent = {base_name(key) for adapter in adapters for key in adapter.borrowed}
    return [
        name
        for name, weight in parts.base.items()
        if weight.role is Role.TRAINED and name not in strays and name not in lent and not is_named(name, extras)
    ]


def _distinct_outside(parts: Sorted) -> Weights:
    """What lies outside the model, less the other names of its own tensors."""
    inside = {
        *parts.tensors.values(),
        *(w.tensor for weights in parts.adapters.values() for w in weights.values()),
    }
    return {name: weight for name, weight in parts.outside.items() if weight.tensor not in inside}


def _with_filled(weights: Weights, parts: Sorted, done: Completed) -> Weights:
    """The training state dict with the base's weights under the names that they had in it."""
    present = clean_names(weights)
    filled = dict(weights)
    for name, tensor in done.by_training_name.items():
        full = parts.prefix + parts.training_name(name)
        if full not in present or present[full].tensor is None:
            filled[full] = Weight(tensor, Role.FROZEN, tensor.dtype)
    return filled
