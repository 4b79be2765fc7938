"""diffusers as a `Library`."""

from __future__ import annotations

import json
from collections.abc import Sequence
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.containers.hf_weights import LORA_FILE
from zero2hf.core.model import Adapter, Document, Model, json_bytes
from zero2hf.filesystems.files import read_json
from zero2hf.libraries.diffusers.lora import component_of, lora_file
from zero2hf.libraries.side_files import collect_code
from zero2hf.libraries.skeleton import Classes, Read, needing_extra, no_class, warn_unchecked
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions


class Diffusers:
    file_stem = "diffusion_pytorch_model"

    def claims(self, config: Path) -> bool:
        document = read_json(config)
        return "_class_name" in document and "architectures" not in document

    def classes(
        self, config: Path, document: Document, folders: Sequence[Path], options: ModelOptions, adapter_config: Document
    ) -> Classes | None:
        with needing_extra("diffusers", config):
            from zero2hf.libraries.diffusers.skeleton import DiffusersSkeleton, find_class

        found = find_class(document, folders if options.trust_remote_code else [], bool(options.imports))
        return Classes(DiffusersSkeleton, found) if found else None

    def package(self, model: Model, folders: Sequence[Path], options: ModelOptions, notes: Notes) -> Model:
        document = read_json(model.config_path) if model.config_path else {}
        keys = [key for adapter in model.adapters for key in adapter.tensors.values]
        component = component_of(document.get("_class_name"), keys)
        model = replace(model, adapters=[_with_lora_file(adapter, component, notes) for adapter in model.adapters])
        if model.weights is None:
            return replace(model, files={}, loader=_adapter_loader(model))

        document = json.loads(model.files["config.json"])
        document.pop("quantization_config", None)  # what is exported is never quantised
        files = {"config.json": json_bytes(document)}
        if model.config_path:
            files |= collect_code(files, [model.config_path.parent, *folders])
        if model.skeleton is None:
            warn_unchecked("diffusers", document["_class_name"], document, options, notes)
        loader = _model_loader(model, document, component)
        return replace(model, files=files, file_stem=self.file_stem, loader=loader)

    def load(self, model: Model, read: Read) -> Any:
        from zero2hf.libraries.diffusers.skeleton import DiffusersSkeleton

        if not isinstance(model.skeleton, DiffusersSkeleton) or model.weights is None:
            raise no_class("diffusers", model)
        return model.skeleton.instantiate(read(model.weights))


def _with_lora_file(adapter: Adapter, component: str, notes: Notes) -> Adapter:
    if tensors := lora_file(adapter, component):
        return replace(adapter, other_forms={LORA_FILE: tensors})
    notes.remark(f"The adapter '{adapter.name}' is more than LoRA factors, so PEFT loads it, not load_lora_weights.")
    return adapter


def _has_lora_files(model: Model) -> bool:
    return all(adapter.other_forms for adapter in model.adapters)


def _adapter_loader(model: Model) -> str:
    if not _has_lora_files(model):
        return "model = peft.PeftModel.from_pretrained(base_model, {adapter})"
    arguments = ["{adapter}"]
    if model.config_path and model.config_path.parent.name == "transformer_2":
        arguments.append("load_into_transformer_2=True")
    if any(str(each.config.get("init_lora_weights")).lower() in ("pissa", "olora") for each in model.adapters):
        arguments.append("low_cpu_mem_usage=False")  # or loading cannot repeat their change to the base
    return f"pipeline.load_lora_weights({', '.join(arguments)})"


def _model_loader(model: Model, document: Document, component: str) -> str:
    if document.get("auto_map"):
        load = "diffusers.AutoModel.from_pretrained({folder}, trust_remote_code=True)"
    elif model.skeleton and model.skeleton.model_class.__module__.startswith("diffusers."):
        load = f"diffusers.{model.skeleton.name}.from_pretrained({{folder}})"
    else:
        name = str(document["_class_name"])
        load = f"{name if name.isidentifier() else 'YourModel'}.from_pretrained({{folder}})"
    if not model.adapters:
        return f"model = {load}"
    if not _has_lora_files(model):
        return f"model = peft.PeftModel.from_pretrained({load}, {{adapter}})"
    return f'model = {load}; model.load_lora_adapter({{adapter}}, prefix="{component}", weight_name="{LORA_FILE}")'


LIBRARY = Diffusers()
