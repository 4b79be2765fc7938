"""A Hugging Face model or adapter on disk as a source, whoever wrote it."""

from __future__ import annotations

from contextlib import suppress
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.containers import hf_weights
from zero2hf.containers.safetensors_file import read_metadata
from zero2hf.core.model import Adapter, Model, Tensors, json_bytes
from zero2hf.core.results import Inspection, TensorInfo
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import absolute, is_file, read_json
from zero2hf.formats.base import Source, declared_class
from zero2hf.formats.huggingface import checks
from zero2hf.formats.huggingface.export import CONVERT_AGAIN, Export, SavedWeights, holds_export, read_export
from zero2hf.libraries import find_library, skeleton_of
from zero2hf.libraries.sentence_transformers.modules import MODULES_FILE, module_files
from zero2hf.libraries.side_files import HUB_PATTERNS, collect_side_files
from zero2hf.models import hub
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.models.training_names import packed_names
from zero2hf.options import ModelOptions
from zero2hf.tensors import Storage
from zero2hf.transforms import all_in

if TYPE_CHECKING:
    from zero2hf.libraries.skeleton import Skeleton


class HuggingFaceSource(Source[Export]):
    from_training = False
    pointers = ()

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return holds_export(folder)

    def read(self) -> Export:
        given = self.options.exported_adapter
        return read_export(self.location, absolute(given) if given else None, self.faults)

    @cached_property
    def _skeleton(self) -> Skeleton | None:
        return skeleton_of(self.checkpoint.config, self.model_options)

    def check_structure(self) -> None:
        export = self.checkpoint
        if export.model and export.model.is_whole:
            with self.faults.noting():
                checks.check_model(export.model, self._skeleton, self.faults, self.notes)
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
        names = list(self.checkpoint.weights)
        with suppress(ModelError):  # it has been reported
            if skeleton := self._skeleton:
                return {name for name in names if skeleton.target(name) in skeleton.buffers} | packed_names(names)
        return {name for name in names if "mask" in name.rpartition(".")[2]} | packed_names(names)

    def other_storages(self) -> list[Storage]:
        return [storage for part in self.checkpoint.parts for storage in part.recorded]

    def to_model(self, options: ModelOptions) -> Model:
        export = self.checkpoint
        if options.merge_lora or options.prefix or options.vocab_size:
            raise UsageError("--merge-lora, --prefix and --vocab-size are for training checkpoints. Leave them out.")
        config = export.config
        if given := options.config or options.base:
            config = hub.config_file(given, HUB_PATTERNS)
        files = {}
        if config and export.model:
            files = collect_side_files([export.model.folder, config.parent]) if options.needs_model else {}
            files["config.json"] = json_bytes(read_json(config))
        if is_file(self.location.tag / MODULES_FILE):
            files |= module_files(self.location.tag)

        def tensors(part: SavedWeights) -> Tensors:
            return Tensors(part.tensors, dtypes=all_in(part.tensors, options.dtype))

        def adapter(part: SavedWeights) -> Adapter:
            forms = {
                path.name: replace(tensors(form), metadata=read_metadata(path))
                for form in export.forms
                for path in form.files
                if form.folder == part.folder
            }
            return Adapter(
                export.adapter_name(part), tensors(part), read_json(part.folder / CONFIG_NAME), other_forms=forms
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
