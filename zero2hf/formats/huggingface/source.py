"""A Hugging Face model or adapter on disk as a source, whoever wrote it."""

from __future__ import annotations

import os
import re
from collections.abc import Collection
from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.containers import hf_weights
from zero2hf.containers.hf_weights import ADAPTER_ENTRIES, MODEL_ENTRIES, find_entry
from zero2hf.containers.safetensors_file import read_metadata
from zero2hf.core.checkpoint import Checkpoint, Role, Weight
from zero2hf.core.location import HUGGING_FACE, Location, Trainer
from zero2hf.core.model import Adapter, Model, Tensors, json_bytes
from zero2hf.core.results import Inspection, TensorInfo
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import absolute, exists, is_dir, is_file, matching, read_json, read_small
from zero2hf.formats.base import Named, Source, declared_class
from zero2hf.formats.huggingface import checks
from zero2hf.formats.huggingface.export import CONVERT_AGAIN, Export, SavedWeights, holds_export, read_export
from zero2hf.libraries import find_library, skeleton_of
from zero2hf.libraries.sentence_transformers.modules import MODULES_FILE, module_files
from zero2hf.libraries.side_files import HUB_PATTERNS, NOTICES, collect_code, collect_data_files, collect_side_files
from zero2hf.libraries.transformers.config import with_dtype
from zero2hf.models import hub
from zero2hf.models.peft.adapters import method_prefix
from zero2hf.models.peft.configs import CONFIG_NAME, REFERENCE, AdapterConfig
from zero2hf.models.peft.saved_keys import under_training_names
from zero2hf.models.training_names import packed_names
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, Storage
from zero2hf.transforms import all_in

if TYPE_CHECKING:
    from zero2hf.libraries.skeleton import Skeleton


def _buffers_among(names: Collection[str], skeleton: Skeleton | None) -> set[str]:
    if skeleton:
        return {name for name in names if skeleton.target(name) in skeleton.buffers} | packed_names(names)
    return {name for name in names if "mask" in name.rpartition(".")[2]} | packed_names(names)


def _side_files(export: Export, config: Path | None) -> dict[str, bytes]:
    """What goes with the weights, and is no state of a trainer."""
    tag = export.location.tag
    folders = [*([tag] if is_dir(tag) else []), *([config.parent] if config else [])]
    files = collect_side_files(folders)
    if is_dir(tag):
        paths = [tag / name for name in matching(tag, NOTICES)]
        files |= collect_data_files(tag) | {
            str(path.relative_to(tag)): read_small(path) for path in paths if is_file(path)
        }
    configs = files | ({"config.json": read_small(config)} if config else {})
    return files | collect_code(configs, folders)


class HuggingFaceSource(Source[Export]):
    from_training = False
    pointers = ()

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return holds_export(folder)

    @classmethod
    def trainer_of(cls, folder: Path) -> Trainer | None:
        """The Trainer, if it finished `folder` as a step and its weights are real. Otherwise it is no step."""
        entries = [find_entry(folder, names) for names in (MODEL_ENTRIES, ADAPTER_ENTRIES)]
        if (
            not any(entries)
            or not exists(folder / str(HUGGING_FACE.finished))
            or not re.fullmatch(r"checkpoint-\d+", folder.name)
        ):
            return None
        is_hollow = any(entry and hf_weights.has_placeholders(entry) for entry in entries)
        return None if is_hollow else replace(HUGGING_FACE, levels_up=0)

    def read(self) -> Export:
        given = self.options.exported_adapter
        return read_export(self.location, absolute(given) if given else None, self.faults)

    @cached_property
    def _skeleton(self) -> Skeleton | None:
        return skeleton_of(self.checkpoint.config, self.model_options)

    def check_structure(self) -> None:
        skeleton = None
        with self.faults.noting():
            skeleton = self._skeleton
        self._check(skeleton)

    def _check(self, skeleton: Skeleton | None) -> None:
        export = self.checkpoint
        if export.model and export.model.is_whole:
            with self.faults.noting():
                checks.check_model(export.model, skeleton, self.faults, self.notes)
                self._check_file_names(export.model)
        for adapter in export.adapters:
            with self.faults.noting():
                checks.check_adapter(adapter, self.faults)
        checks.check_side_files(export, self.faults, self.notes)

    def _check_file_names(self, model: SavedWeights) -> None:
        """Each library looks for the weights under its own name."""
        config = self.checkpoint.config
        if not (library := config and find_library(config)):
            return
        stems = (library.file_stem,) if library.file_stem else ("model", "pytorch_model")
        if not (entry := hf_weights.find_entry(model.folder, hf_weights.MODEL_ENTRIES)) or entry.name.startswith(stems):
            return
        self.faults.add([f"The library of {config} does not load {entry.name}. {CONVERT_AGAIN}"])

    def buffers(self) -> set[str]:
        skeleton = None
        with suppress(ModelError):  # it has been reported
            skeleton = self._skeleton
        return _buffers_among(self.checkpoint.weights, skeleton)

    def other_storages(self) -> list[Storage]:
        return [storage for part in self.checkpoint.parts for storage in part.recorded]

    def _adapters_on_base(self, options: ModelOptions) -> Model:
        """The adapters go the way of those that a trainer saved without their base."""
        export, tensors = self.checkpoint, Named()
        if not export.adapters:
            raise ModelError(
                f"{self.location.tag} holds no adapter. To merge one into it, give the adapter's folder as the source "
                "and this model as --base. Otherwise leave out the options that concern one."
            )
        self._check(self._skeleton)
        top = min((part.folder for part in export.adapters), key=lambda folder: len(folder.parts))
        if len(export.adapters) > 1 and not any(part.folder.parent == top for part in export.adapters):
            top = top.parent  # none is called `default`
        for part in export.adapters:
            config = AdapterConfig(read_json(part.folder / CONFIG_NAME), part.folder / CONFIG_NAME, in_checkpoint=True)
            name, prefixes = export.adapter_name(part), list(filter(None, [method_prefix(config)]))
            if name != REFERENCE or options.adapter == name:
                tensors |= under_training_names(part.tensors, config.document, prefixes, name)
        folder = self.location.tag if is_dir(self.location.tag) else self.location.tag.parent
        trainer = replace(self.location.trainer, config=(".",), adapter=(os.path.relpath(top, folder),))
        alone = Checkpoint(
            Location(folder, trainer, self.location.format),
            {name: Weight(tensor, Role.TRAINED, tensor.dtype) for name, tensor in tensors.items()},
            export.precision,
            frozen_excluded=True,
            may_lack_frozen=True,
            records_ties=False,
            records_precision=False,
        )
        model = self.build(alone, replace(options, base=options.base or (str(folder) if export.model else None)))
        return replace(model, extras=Tensors(export.extras.tensors)) if export.extras else model

    def _converted(self, model: Model, options: ModelOptions) -> Model:
        """`model` as `convert` writes it: checked, in its new dtype, and with all else that a loader may open."""
        export, config = self.checkpoint, model.config_path
        skeleton = skeleton_of(config, options, dtype=model.dtype)
        self._check(skeleton)
        if options.dtype and model.config.get("quantization_config"):
            raise ModelError(f"{config} describes a quantised model, which a cast would ruin. Leave out --dtype.")
        files = {} if options.raw else _side_files(export, config) | dict(model.files)
        if export.model is None or model.weights is None:
            return replace(model, files=files)

        packed, values = packed_names(model.weights.values), dict(model.weights.values)
        dtypes = {name: dtype for name, dtype in model.weights.dtypes.items() if name not in packed}
        if skeleton:
            dtypes |= {name: skeleton.dtype_of(own) for name in dtypes if (own := skeleton.target(name))}
            for tie in skeleton.ties:  # a .bin file lists a tied weight under each name, and safetensors under one
                first, *others = [name for name in tie if name in values] or [""]
                values = {
                    name: each for name, each in values.items() if name not in others or each is not values[first]
                }
        stem = library.file_stem if config and (library := find_library(config)) else None
        if options.dtype and "config.json" in files and not stem:  # only transformers records a dtype
            files["config.json"] = json_bytes(with_dtype(model.config, options.dtype))
        weights = Tensors(values, _buffers_among(values, skeleton), dtypes=dtypes)
        return replace(model, weights=weights, skeleton=None if options.raw else skeleton, files=files, file_stem=stem)

    def to_model(self, options: ModelOptions) -> Model:
        """Unless an adapter is to meet its base, the tensors keep their names, so any model will do."""
        export = self.checkpoint
        if options.prefix or options.vocab_size:
            raise UsageError("--prefix and --vocab-size are for training checkpoints. Leave them out.")
        gets_base = options.is_converted and options.base and export.adapters and not export.model
        if options.merge_lora or options.adapter or options.adapter_config or options.adapter_only or gets_base:
            return self._adapters_on_base(options)
        model = self._as_saved(options)
        return self._converted(model, options) if options.is_converted else model

    def _as_saved(self, options: ModelOptions) -> Model:
        export, config = self.checkpoint, self.checkpoint.config
        if given := options.config or options.base:
            config = hub.config_file(given, HUB_PATTERNS)
        files = {}
        if config and export.model:
            files = collect_side_files([export.model.folder, config.parent]) if options.needs_model else {}
            files["config.json"] = json_bytes(read_json(config))
        if is_file(self.location.tag / MODULES_FILE):
            files |= module_files(self.location.tag)

        def tensors(part: SavedWeights, dtype: DType | None = options.dtype) -> Tensors:
            return Tensors(part.tensors, dtypes=all_in(part.tensors, dtype))

        adapter_dtype = options.adapter_dtype or (None if export.model else options.dtype)

        def adapter(part: SavedWeights) -> Adapter:
            forms = {
                path.name: replace(tensors(form, adapter_dtype), metadata=read_metadata(path))
                for form in export.forms
                for path in form.files
                if form.folder == part.folder
            }
            return Adapter(
                export.adapter_name(part),
                tensors(part, adapter_dtype),
                read_json(part.folder / CONFIG_NAME),
                other_forms=forms,
            )

        return Model(
            options.dtype or export.precision,
            tensors(export.model) if export.model else None,
            adapters=list(map(adapter, export.adapters)),
            extras=tensors(export.extras) if export.extras else Tensors(),
            files=files,
            components={str(part.folder.relative_to(self.location.tag)): tensors(part) for part in export.components},
            config_path=config,
        )

    def describe(self, report: Inspection) -> tuple[Inspection, list[str]]:
        export = self.checkpoint
        tensors = [(name, tensor) for part in export.parts for name, tensor in part.tensors.items()]
        hollow = tuple(file.path for file in export.files if hf_weights.has_placeholders(file.path))
        self.faults.add(f"{path} is hollow. Convert the checkpoint." for path in hollow)
        report = replace(
            report,
            format="Hugging Face model" if export.config else "state dict" if export.model else "PEFT adapter",
            precision=export.precision.name if tensors else None,
            model_class=declared_class(export.config),
            adapters=tuple(part.folder.name for part in export.adapters),
            sizes={"weights": sum(tensor.nbytes for _, tensor in tensors)},
            hollow=hollow,
            tensors=tuple(TensorInfo(name, tensor.shape, tensor.dtype.name) for name, tensor in tensors),
        )
        return report, []
