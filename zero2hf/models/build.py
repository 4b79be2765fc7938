"""Decides what a checkpoint exports as: a model, adapters, both, or a bare state dict."""

from __future__ import annotations

import json
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path

from zero2hf.core.checkpoint import Checkpoint, Role, Weights, main_dtype
from zero2hf.core.location import Location
from zero2hf.core.model import Adapter, Document, Model, Tensors, json_bytes
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import read_json
from zero2hf.libraries import classes_of, library_of
from zero2hf.libraries.side_files import collect_data_files
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.libraries.transformers.special_tokens import aligned_configs
from zero2hf.models import adapter_base, raw
from zero2hf.models.adapter_names import unwrapped
from zero2hf.models.composite import build_parts
from zero2hf.models.hints import Hints
from zero2hf.models.matching import submodule
from zero2hf.models.matching.base_weights import require_equal_ties, require_last_layers, require_only_frozen_absent
from zero2hf.models.matching.completion import Completed, Completer, is_named
from zero2hf.models.matching.match import Fit
from zero2hf.models.matching.model_class import AmbiguousClass, Chooser
from zero2hf.models.matching.prefix import guess_prefix
from zero2hf.models.matching.sizes import buildable, resize
from zero2hf.models.matching.unchecked import complete_unchecked
from zero2hf.models.model_folders import Base, ModelFolders
from zero2hf.models.peft.adapter_set import AdapterSet, beside_model, holds_changed_base, require_repeatable
from zero2hf.models.peft.adapters import AdapterParts, base_name
from zero2hf.models.peft.replication import replicated_config, replicated_layers
from zero2hf.models.training_names import SplitWeights, TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import BFLOAT16, Shape
from zero2hf.text import some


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
        return dict(classes.skeleton(classes.declared, buildable(read_json(origin)), BFLOAT16, origin).shapes)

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
        job = _Job(checkpoint, adapter_set, hints, options, notes)
        return job.run(options.needs_model or options.merge_lora or (bool(options.base) and not options.adapter_only))


def _with_tokenizers_ids(model: Model, skeleton: Skeleton | None) -> Model:
    """`model` with the special tokens of its tokenizer in its configs, as the Trainer put them there."""
    if not (aligned := aligned_configs(model.files)):
        return model
    if skeleton and "config.json" in aligned:
        skeleton = skeleton.with_document(json.loads(aligned["config.json"]))
    adapters = [replace(adapter, needs_exported_base=True) for adapter in model.adapters]
    return replace(model, skeleton=skeleton, adapters=adapters, files={**model.files, **aligned})


class _Job:
    """Builds the model of one config."""

    # What `_match` finds:
    fit: Fit | None  # None where no class has checked the names
    parts: SplitWeights
    adapters: list[AdapterParts]
    incomplete: bool  # the checkpoint lacks some of the model

    def __init__(
        self, checkpoint: Checkpoint, adapter_set: AdapterSet, hints: Hints, options: ModelOptions, notes: Notes
    ) -> None:
        self.checkpoint, self.adapter_set, self.options, self.notes = checkpoint, adapter_set, options, notes
        self.trainer = checkpoint.location.trainer
        self.forced = options.dtype or self.trainer.dtype
        self.dtype = self.forced or checkpoint.precision
        self.named_extras = (*self.trainer.extras, *options.extra)
        self.names = TrainingNames(clean_names(checkpoint.weights), adapter_set.method_prefixes())
        if not self.names.parsed:
            adapter_set.require_none_expected(self.names)
        named = self._adapter_config.get("base_model_name_or_path") or hints.base
        self.sources = ModelFolders(checkpoint.location, options, named, self._adapter_config.get("revision"), notes)

    @property
    def _adapter_config(self) -> Document:
        return self.adapter_set.main_config if self.names.parsed else {}

    def run(self, wants_model: bool) -> Model:
        """An adapter needs no config of its base, and so no network: one is fetched only for a model."""
        origin = self.sources.find_config()
        may_be_alone = bool(self.names.parsed) and not wants_model
        if may_be_alone:
            self._match(origin)
            changed = self._changed_beside_adapters()
            if self.adapters and (self.options.adapter_only or (self.incomplete and not changed)):
                self._check()
                return self._adapters_alone(changed, origin)
            if self.adapters and self.incomplete and not self.sources.named:
                raise ModelError(
                    f"Besides its adapter, the run trained {some(changed)}, and the rest of the base is not in the "
                    "checkpoint. Pass --base to export both: what --adapter-only gives is not the trained model."
                )
        if not may_be_alone or origin is None:
            origin = self.sources.require_config()
            if not (self.forced or self.checkpoint.records_precision) and (base := self.sources.require_base()):
                self.dtype = main_dtype(base.tensors.values())
            self._match(origin)
        try:
            self._check()
            return self._with_model(origin)
        except ModelError as error:
            if not self.fit or not self.fit.skeleton.is_from_newer_release:
                raise
            raise ModelError(f"{error} It was trained under transformers 5: try converting with that.") from error

    def _document(self, origin: Path) -> Document:
        document = read_json(origin)
        config_edits.require_plausible(document, origin)
        return replicated_config(self._adapter_config, document)

    def _is_extra(self, name: str) -> bool:
        return is_named(name, self.named_extras)

    def _choose(self, origin: Path, names: TrainingNames, adapter_config: Document) -> Fit | None:
        document = self._document(origin)
        classes = classes_of(origin, self.options, self.sources.folders, adapter_config)
        chooser = Chooser(self.checkpoint, names, adapter_config, self.options.prefix, self._is_extra)
        return chooser.choose(classes, document, self.dtype, origin) if classes else None

    def _match(self, origin: Path | None) -> None:
        """Sort the tensors by the config at `origin`. Without one, the named base's may serve if it is at hand."""
        if not self._match_around_submodule(origin):
            self._sort(self._choose(origin, self.names, self._adapter_config) if origin else self._fit_to_named_base())
        self.adapters = [] if self.options.raw else self.adapter_set.gather(self.parts, rescue=self.incomplete)

    def _fit_to_named_base(self) -> Fit | None:
        """For PEFT's rarer methods, whose keys only a model can confirm. Training may have built on that base."""
        if self.adapter_set.needs_skeleton and (folder := self.sources.named_on_this_machine()):
            with suppress(ModelError):
                fit = self._choose(folder / "config.json", self.names, self._adapter_config)
                return fit if fit and not fit.misplaced_adapters and not fit.strays else None
        return None

    def _sort(self, fit: Fit | None) -> None:
        self.fit, names = fit, self.names
        if fit:
            self.parts, self.incomplete = fit.parts, bool(fit.unfilled())
        else:
            prefix = names.peft_root() or guess_prefix(names.weights, self.options.prefix, self.trainer)
            self.parts = names.sort(prefix, lambda name: False)
            self.incomplete = self.parts.looks_incomplete(self.checkpoint.frozen_excluded)

    def _match_around_submodule(self, origin: Path | None) -> bool:
        """If PEFT wrapped only a sub-module of the model, go on as if its adapter had been put on the whole."""
        roots = submodule.wrapped_submodules(self.names, self.options.prefix, self.trainer)
        if roots and not origin and (folder := self.sources.named_on_this_machine()):
            origin = folder / "config.json"
        if not roots or not origin or self.options.raw:
            return False
        names = TrainingNames(submodule.without_wrappers(self.names.weights, roots), self.adapter_set.method_prefixes())
        try:
            fit = self._choose(origin, names, submodule.evidence_of_whole(self._adapter_config))
        except AmbiguousClass:
            raise
        except ModelError:
            return False  # matching what PEFT wrapped says more about why
        if fit and not submodule.surrounds(fit, roots, self.trainer):
            return False
        if not fit and not submodule.seems_surrounded(names.weights, roots, read_json(origin), self.trainer):
            return False
        if len(roots) > 1 and not self.options.adapter_config:
            raise ModelError(
                f"PEFT wraps {some(root[:-1] for root in roots)} apart, and a saved config describes only one. "
                "Pass --adapter-config with one whose targets, rank_pattern and alpha_pattern cover them all."
            )
        self.names = names
        self._sort(fit)
        inner, adapter_names = [root.removeprefix(self.parts.prefix) for root in roots], self.parts.adapter_names
        self.adapter_set.rewrite_configs(lambda config: submodule.widened(config, inner, adapter_names))
        return True

    def _check(self) -> None:
        if self.fit:
            rows = [row for adapter in self.adapters for rows in adapter.token_rows.values() for row in rows]
            self.fit = resize(self.fit, self.notes, least_tokens=1 + max(rows, default=-1))
        for adapter in self.adapters:
            self.adapter_set.check(adapter, self.fit)

    def _changed(self) -> Weights:
        """What training changed under the model's prefix, and no adapter's file holds.

        That includes the statistics of a batch norm, which change even while it is frozen.
        """
        base = self.parts.base
        lent = {base_name(key) for adapter in self.adapters for key in adapter.borrowed}
        norms = {name.rpartition(".")[0] for name in base if name.endswith(".num_batches_tracked")}
        return {
            name: weight
            for name, weight in base.items()
            if name not in lent
            and (weight.role is Role.TRAINED or (weight.role is Role.BUFFER and name.rpartition(".")[0] in norms))
        }

    def _changed_beside_adapters(self) -> list[str]:
        if self.fit:
            strays = set(self.fit.strays)
            return [name for name in self._changed() if name not in strays]
        return [name for name in self._changed() if not self._is_extra(name)]

    def _extras(self, leftovers: Weights) -> Tensors:
        extras = raw.as_trained(leftovers, self.forced)
        if unnamed := [name for name in extras.values if not self._is_extra(name)]:
            self.notes.warn(f"The export has no place for {some(unnamed)}. They are kept in a file beside it.")
        return extras

    def _packaged(self, model: Model) -> Model:
        return library_of(model.config_path).package(model, self.sources.folders, self.options, self.notes)

    def _adapters_alone(self, changed: list[str], origin: Path | None) -> Model:
        parts, notes = self.parts, self.notes
        for adapter in self.adapters:
            require_repeatable(adapter.config)
        self._require_sufficient_base(origin)
        if changed:
            notes.warn(f"The run also trained {some(changed)}, so this adapter alone is not the trained model.")
        if not self.options.adapter_only:
            why = "is quantised in" if parts.packed else "is frozen and not in"
            notes.remark(f"The base model {why} the checkpoint, so the adapter is exported alone.")
        beside = {parts.prefix + parts.wrapped[name]: w for name, w in self._changed().items() if not w.tied_to}
        adapters = [self.adapter_set.export(each, parts.tensors, self.fit, self.dtype) for each in self.adapters]
        extras = self._extras(beside | parts.distinct_outside())
        return self._packaged(Model(self.dtype, adapters=adapters, extras=extras, config_path=origin))

    def _require_sufficient_base(self, origin: Path | None) -> None:
        """Refuse an adapter alone, unless that was asked for, if its base lacks what training added and froze."""
        base = self.sources.named_on_this_machine()
        rows = adapter_base.new_rows(self.sources, base, origin)
        lost = adapter_base.lost_head(self.adapters[0], base)
        if rows and not adapter_base.holds_rows(self.adapters, self.parts, rows):
            grown = f"Training had {rows.stop} tokens, but the embedding in {base} has {rows.start} rows"
            if adapter_base.knows_rows(self.adapters, self.sources, rows):
                self.notes.warn(f"{grown}: resize the base before loading the adapter, as AutoPeftModel does.")
            else:
                lost = f"{grown}. The new rows were frozen and are in no file."
        if lost and self.options.adapter_only:
            self.notes.warn(f"{lost} Set up or resize the base as training did before loading the adapter.")
        elif lost:
            raise ModelError(f"{lost} Set up or resize the base as training did, save it, and pass it as --base.")

    def _base(self, origin: Path) -> Base | None:
        """The base, which is downloaded only if the checkpoint lacks something."""
        checkpoint, options, parts = self.checkpoint, self.options, self.parts
        if self.fit and self.incomplete and not (checkpoint.frozen_on_request and options.base):
            require_only_frozen_absent(self.fit, checkpoint.frozen_on_request)
        base = self.sources.require_base() if self.incomplete else self.sources.base_at_hand()
        left_some_out = checkpoint.frozen_excluded or parts.packed or len(parts.tensors) < len(parts.base)
        if base and not (left_some_out or self.adapters or options.config or self.sources.is_near(origin)):
            if self.fit:
                require_last_layers(self.fit.place(parts.tensors), self.fit.unfilled(), origin)
            else:
                require_last_layers(parts.base, [name for name in base.tensors if name not in parts.base], origin)
        if not self.fit and self.incomplete and not base:
            absent = some(sorted({*parts.base.keys() - parts.tensors.keys(), *parts.packed})) or "any that were frozen"
            raise ModelError(f"The checkpoint was saved without some weights ({absent}). Pass --base.")
        return base and replace(base, tensors=replicated_layers(self._adapter_config, base.tensors))

    def _complete(self, origin: Path, base: Base | None, merged: AdapterParts | None) -> Completed:
        if self.fit:
            completer = Completer(self.fit, self.adapters, self.sources, self.named_extras, self.options, self.notes)
            return completer.complete(base)
        source = base if self.incomplete or self.checkpoint.may_lack_frozen else None
        return complete_unchecked(self.parts, self._document(origin), source, merged, self.named_extras, self.forced)

    def _with_model(self, origin: Path) -> Model:
        merged = self.adapters[0] if self.options.merge_lora else None
        if merged:
            holds_changed_base(merged, self.parts, merging=True)
        if self.fit and not self.checkpoint.records_ties:
            require_equal_ties(self.fit, self.checkpoint.location.tag)
            if merged:
                merged.share_tokens(self.fit.skeleton.ties)
        base = self._base(origin)
        done = self._complete(origin, base, merged)
        if self.options.raw:
            weights = raw.with_filled(self.checkpoint.weights, self.parts, done.by_training_name)
            return raw.state_dict(self.checkpoint, weights, self.forced, self.options, self.notes)
        own_class = self.fit.own_class if self.fit else None
        document = done.document | ({"architectures": [own_class]} if own_class else {})
        self._report_other_class(origin, document)
        is_as_base = base is not None and base.document.get("architectures") == document.get("architectures")
        files = collect_data_files(base.folder) if base and is_as_base else {}
        model = Model(
            self.dtype,
            done.tensors,
            done.skeleton,
            [] if merged else [self._adapter_on_model(adapter, done) for adapter in self.adapters],
            self._extras(done.leftovers),
            files | {"config.json": json_bytes(document)},
            recipe=json_bytes(merged.config.document) if merged else b"",
            config_path=origin,
        )
        model = self._packaged(model)
        if self.sources.lacks_trainers_config(origin):
            model = _with_tokenizers_ids(model, done.skeleton)
        return replace(model, skeleton=None) if own_class else model

    def _report_other_class(self, origin: Path, document: Document) -> None:
        config = read_json(origin)
        named, found = some(config.get("architectures") or ()), some(document.get("architectures") or ())
        if named and named != found and self.fit and self.fit.skeleton.name == found:
            self.notes.warn(f"{origin} says {named}, but the tensors are those of a {found}: exported as one.")

    def _adapter_on_model(self, adapter: AdapterParts, done: Completed) -> Adapter:
        result = self.adapter_set.export(adapter, done.by_training_name, self.fit, self.dtype)
        needs_exported_base = (
            not result.config.get("base_model_name_or_path")
            or bool(self.fit and self.fit.resized)
            or bool(self._changed_beside_adapters())
            or adapter_base.is_other_than_named(done, adapter, self.fit, self.sources)
        )
        result = replace(result, needs_exported_base=needs_exported_base)
        return beside_model(result, adapter, self.parts)
