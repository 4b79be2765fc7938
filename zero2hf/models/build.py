"""Decides what a checkpoint exports as: a model, adapters, both, or a bare state dict."""

from __future__ import annotations

from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.core.checkpoint import Checkpoint, Role, Weights
from zero2hf.core.location import Location
from zero2hf.core.model import Adapter, Model, Tensors, json_bytes
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.libraries import classes_of, library_of
from zero2hf.libraries.side_files import count_tokens
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.models import raw
from zero2hf.models.composite import build_parts
from zero2hf.models.hints import Hints
from zero2hf.models.matching.completion import Completed, complete_checked, complete_unchecked, is_named
from zero2hf.models.matching.prefix import guess_prefix
from zero2hf.models.model_folders import ModelFolders
from zero2hf.models.peft.adapter_set import AdapterSet, holds_changed_base, require_repeatable
from zero2hf.models.peft.adapters import AdapterParts, base_name
from zero2hf.models.peft.names import unwrapped
from zero2hf.models.training_names import SplitWeights, TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import BFLOAT16, DType, Shape
from zero2hf.text import some

if TYPE_CHECKING:
    from zero2hf.models.matching.match import Fit


class ModelBuilder:
    """A library is imported only once a model is really needed: it costs seconds."""

    def __init__(self, location: Location, hints: Hints, options: ModelOptions, notes: Notes) -> None:
        self._location, self.hints, self._options, self._notes = location, hints, options, notes

    @cached_property
    def _declared_shapes(self) -> dict[str, Shape]:
        sources = ModelFolders(self._location, self._options, self.hints.base, None, self._notes)
        origin = sources.find_config()
        classes = classes_of(origin, self._options, sources.folders) if origin else None
        if not origin or not classes or not classes.declared:
            return {}
        return dict(classes.skeleton(classes.declared, read_json(origin), BFLOAT16, origin).shapes)

    def shape_of(self, name: str) -> Shape | None:
        """The model's shape for a training name under any wrappers."""
        parts = unwrapped(name).split(".")
        tails = (".".join(parts[start:]) for start in range(len(parts)))
        return next((self._declared_shapes[tail] for tail in tails if tail in self._declared_shapes), None)

    def build(self, checkpoint: Checkpoint) -> Model:
        options, notes = self._options, self._notes
        if options.raw and not options.base:
            forced = options.dtype or self._location.trainer.dtype
            return raw.state_dict(checkpoint, checkpoint.weights, forced, options, notes)
        return build_parts(checkpoint, self.hints, options, notes, self._build_one)

    def _build_one(self, checkpoint: Checkpoint, hints: Hints, options: ModelOptions) -> Model:
        """The model of one config. The arguments are narrowed to it, and so stand in for the builder's own."""
        location, notes = checkpoint.location, self._notes
        adapter_set = AdapterSet(location, hints, options, notes)
        names = TrainingNames(clean_names(checkpoint.weights), adapter_set.method_prefixes())
        if not names.parsed:
            adapter_set.require_none_expected(names)
        adapter_config = adapter_set.main_config if names.parsed else {}
        named = adapter_config.get("base_model_name_or_path") or hints.base
        sources = ModelFolders(location, options, named, adapter_config.get("revision"), notes)
        job = _Job(checkpoint, names, adapter_set, sources, options.dtype or location.trainer.dtype, options, notes)
        return job.run(options.needs_model or options.merge_lora or (bool(options.base) and not options.adapter_only))


class _Job:
    parts: SplitWeights
    fit: Fit | None
    adapters: list[AdapterParts]
    incomplete: bool

    def __init__(
        self,
        checkpoint: Checkpoint,
        names: TrainingNames,
        adapter_set: AdapterSet,
        sources: ModelFolders,
        forced: DType | None,
        options: ModelOptions,
        notes: Notes,
    ) -> None:
        self.checkpoint, self.names, self.adapter_set, self.sources = checkpoint, names, adapter_set, sources
        self.forced, self.dtype, self.options, self.notes = forced, forced or checkpoint.precision, options, notes
        self.named_extras = (*checkpoint.location.trainer.extras, *options.extra)

    def run(self, wants_model: bool) -> Model:
        """An adapter needs no config of its base, and so no network: one is fetched only for a model."""
        origin = self.sources.find_config()
        may_be_alone = bool(self.names.parsed) and not wants_model
        if may_be_alone:
            self._sort(origin)
            trained = self._trained_beside_adapters()
            if self.adapters and (self.options.adapter_only or (self.incomplete and not trained)):
                self._check()
                return self._adapters_alone(trained, origin)
            if self.adapters and self.incomplete and not self.sources.named:
                raise ModelError(
                    f"Besides its adapter, the run trained {some(trained)}, and the rest of the base is not in the "
                    "checkpoint. Pass --base to export both, or --adapter-only."
                )
        if not may_be_alone or origin is None:
            origin = self.sources.require_config()
            self._sort(origin)
        try:
            self._check()
            return self._with_model(origin)
        except ModelError as error:
            if not self.fit or not self.fit.skeleton.is_from_newer_release:
                raise
            raise ModelError(f"{error} It was trained under transformers 5: try converting with that.") from error

    def _sort(self, origin: Path | None) -> None:
        names, prefix = self.names, self.options.prefix
        adapter_config = self.adapter_set.main_config if names.parsed else {}
        if origin and (classes := classes_of(origin, self.options, self.sources.folders, adapter_config)):
            from zero2hf.models.matching.model_class import Chooser

            self.fit = Chooser(self.checkpoint, names, prefix, self.notes).choose(
                classes, read_json(origin), self.dtype, origin
            )
            self.parts, self.incomplete = self.fit.parts, bool(self.fit.unfilled())
        else:
            prefix = names.peft_root() or guess_prefix(names.weights, prefix, self.checkpoint.location.trainer)
            self.parts, self.fit = names.sort(prefix, lambda name: False), None
            self.incomplete = self.parts.looks_incomplete(self.checkpoint.frozen_excluded)
        self.adapters = [] if self.options.raw else self.adapter_set.gather(self.parts, rescue=self.incomplete)

    def _check(self) -> None:
        if self.fit:
            from zero2hf.models.matching.match import resize

            self.fit = resize(self.fit, self.notes)
        for adapter in self.adapters:
            self.adapter_set.check(adapter, self.fit)

    def _trained(self) -> Weights:
        """What training changed under the model's prefix, and no adapter's file holds."""
        lent = {base_name(key) for adapter in self.adapters for key in adapter.borrowed}
        return {name: w for name, w in self.parts.base.items() if w.role is Role.TRAINED and name not in lent}

    def _trained_beside_adapters(self) -> list[str]:
        strays = set(self.fit.strays) if self.fit else set()
        named = () if self.fit else self.named_extras
        return [name for name in self._trained() if name not in strays and not is_named(name, named)]

    def _statistics(self) -> list[str]:
        """Batch norm changes these even in a frozen model."""
        return [name for name in self.parts.base if name.endswith(".running_mean")]

    def _extras(self, leftovers: Weights) -> Tensors:
        extras = raw.as_trained(leftovers, self.forced)
        if unnamed := [name for name in extras.values if not is_named(name, self.named_extras)]:
            self.notes.warn(f"The export has no place for {some(unnamed)}. They are kept in a file beside it.")
        return extras

    def _adapters_alone(self, trained: list[str], origin: Path | None) -> Model:
        parts, notes = self.parts, self.notes
        for adapter in self.adapters:
            require_repeatable(adapter.config)
        if trained:
            notes.warn(f"The run also trained {some(trained)}, so this adapter alone is not the trained model.")
        if statistics := self._statistics():
            notes.warn(f"Training may have changed {some(statistics)}, which no adapter holds. --base keeps them.")
        if not self.options.adapter_only:
            why = "is quantised in" if parts.packed else "is frozen and not in"
            notes.remark(f"The base model {why} the checkpoint, so the adapter is exported alone.")
        beside = {parts.prefix + parts.wrapped[name]: w for name, w in self._trained().items() if not w.tied_to}
        adapters = [self.adapter_set.export(each, parts.tensors, self.fit, self.dtype) for each in self.adapters]
        extras = self._extras(beside | parts.distinct_outside())
        model = self._packaged(Model(self.dtype, adapters=adapters, extras=extras, config_path=origin))
        tokens = count_tokens(model.files)
        has_rows = any(tensor.shape[:1] >= (tokens,) for each in self.adapters for tensor in each.whole(parts))
        if not has_rows and (added := self.sources.added_beyond_vocabulary(self.sources.named_on_this_machine())):
            notes.warn(f"{added} The adapter lacks the new rows, so resize the base as training did before loading it.")
        return model

    def _packaged(self, model: Model) -> Model:
        return library_of(model.config_path).package(model, self.sources.folders, self.options, self.notes)

    def _with_model(self, origin: Path) -> Model:
        merged = self.adapters[0] if self.options.merge_lora else None
        if merged:
            holds_changed_base(merged, self.parts, merging=True)
        if self.fit:
            done = complete_checked(self.fit, self.adapters, merged, self.sources, self.named_extras, self.notes)
        else:
            done = complete_unchecked(self.parts, merged, self.incomplete, self.sources, self.named_extras, self.forced)
        if self.options.raw:
            weights = raw.with_filled(self.checkpoint.weights, self.parts, done.by_training_name)
            return raw.state_dict(self.checkpoint, weights, self.forced, self.options, self.notes)
        document = done.skeleton.document if done.skeleton else read_json(origin)
        model = Model(
            self.dtype,
            done.tensors,
            done.skeleton,
            [] if merged else [self._adapter_on_model(adapter, done, origin) for adapter in self.adapters],
            self._extras(done.leftovers),
            {"config.json": json_bytes(config_edits.untied(document) if done.untied else document)},
            recipe=json_bytes(merged.config.document) if merged else b"",
            config_path=origin,
        )
        return self._packaged(model)

    def _adapter_on_model(self, adapter: AdapterParts, done: Completed, origin: Path) -> Adapter:
        result = self.adapter_set.export(adapter, done.by_training_name, self.fit, self.dtype)
        if holds_changed_base(adapter, self.parts, merging=False):  # or loading would change it a second time
            return replace(result, config=result.config | {"init_lora_weights": True}, needs_exported_base=True)
        resized = (self.fit and self.fit.resized) or self.sources.named_differs(read_json(origin))
        changed = self._trained_beside_adapters() or self._statistics() or resized
        return replace(result, needs_exported_base=bool(changed) or not result.config.get("base_model_name_or_path"))
