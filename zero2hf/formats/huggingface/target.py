"""Plans an export: where the model, each adapter and the other files go, and what they may replace."""

from __future__ import annotations

import os
from collections.abc import Iterator
from dataclasses import dataclass, field
from functools import cached_property, partial
from pathlib import Path

from zero2hf.containers import hf_weights
from zero2hf.containers.hf_weights import ADAPTER_FOLDER
from zero2hf.containers.layout import FileLayout
from zero2hf.core import manifest
from zero2hf.core.checkpoint import fingerprint
from zero2hf.core.manifest import Manifest, describe_source
from zero2hf.core.model import BASE_COMPONENT, Adapter, Document, Model, json_bytes
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import ANY_FOLDER, Conversion
from zero2hf.core.training_log import Metrics, TrainingLog
from zero2hf.errors import UsageError
from zero2hf.filesystems.files import absolute, children_of, real_path
from zero2hf.filesystems.local import is_writable
from zero2hf.formats.base import Target
from zero2hf.formats.huggingface.loading_line import loading_line
from zero2hf.formats.huggingface.weight_files import file_layout, model_files
from zero2hf.models.adapter_names import DEFAULT
from zero2hf.models.peft.configs import CONFIG_NAME
from zero2hf.tensors import DType
from zero2hf.text import flag_of

# The options that change what is written. Where the inputs come from shows in the fingerprint instead.
_RECORDED = (
    *("adapter_dtype", "max_shard_size", "format", "weights", "adapter", "adapter_only", "merge_lora", "raw"),
    *("no_model_check", "exclude_frozen_parameters", "prefix", "allow_nonfinite"),
)


@dataclass
class _Contents:
    """What one folder gets, wherever it is."""

    weights: dict[str, FileLayout] = field(default_factory=dict)
    entries: list[str] = field(default_factory=list)
    files: dict[str, bytes] = field(default_factory=dict)

    @cached_property
    def fingerprint(self) -> str:
        return fingerprint(placement.tensor for layout in self.weights.values() for placement in layout.placements)


def _is_among(folder: Path, others: list[Path]) -> bool:
    return real_path(folder) in map(real_path, others)


def _weights_in(folder: Path) -> list[str]:
    return [path.name for path in children_of(folder) if hf_weights.is_weights_name(path.name)]


def _stale(folder: Path, holds_model: bool, keeps_adapter: bool) -> list[str]:
    """The files of an earlier export that a loader would use along with the new one."""
    previous = Manifest.read(folder)
    names = _weights_in(folder) + list(filter(previous.is_weights, previous.names) if previous else ())
    if previous and not keeps_adapter and (inner := Manifest.read(folder / ADAPTER_FOLDER)):
        names += [f"{ADAPTER_FOLDER}/{name}" for name in (*filter(inner.is_weights, inner.names), manifest.NAME)]
    # Beside a model, an adapter's config makes transformers load an adapter on top of it.
    names += [name.rpartition("adapter_model")[0] + CONFIG_NAME for name in names if "adapter_model" in name]
    return names + [CONFIG_NAME] * holds_model


def _is_hollow(folder: Path, step: Path, name: str) -> bool:
    """Whether a file is hollow weights, or a config that describes nothing but those and is not the step's own."""
    if name.endswith("config.json") and not name.startswith("tokenizer"):
        weights = _weights_in(folder)
        return (
            real_path(folder) != real_path(step)
            and bool(weights)
            and all(_is_hollow(folder, step, each) for each in weights)
        )
    return hf_weights.is_weights_name(name) and hf_weights.is_hollow(folder / name)


@dataclass
class HuggingFaceTarget(Target[Conversion]):
    signs = ("model.safetensors*", "model-*-of-*", "*pytorch_model.bin*", "*pytorch_model-*", "*_model.safetensors*")
    is_exclusive = False
    needs_model = False

    @property
    def _trainers_folders(self) -> list[Path]:
        """Those that the trainer made for the result, as m4 does."""
        location = self.source.location
        names = (location.trainer.model_output, location.trainer.adapter_output)
        return [location.step_folder / name for name in names if name]

    def __post_init__(self) -> None:
        """m4's scripts take any weights in its folders for the plain model."""
        options = self.source.model_options
        special = next((name for name in ("merge_lora", "raw", "prefix") if getattr(options, name)), None)
        if special and _is_among(self.folder, self._trainers_folders):
            raise UsageError(
                f"{self.folder} is for the plain model, which {self.source.location.trainer.name}'s scripts "
                f"expect there. With {flag_of(special)}, give another OUTPUT_DIR."
            )

    def likely_folder(self, model: Model, force: bool) -> Folder | None:
        places = (self.folder, self.output or self.source.location.output_in_step)
        may_be_done = any(place and hf_weights.find_entry(place, hf_weights.MODEL_ENTRIES) for place in places)
        if model.weights is None or (may_be_done and not force):
            return None
        return Folder(self.folder, model_files(model.weights, self.options))

    def _places(self, model: Model, root: Path) -> tuple[Path | None, Path | None]:
        """The folders of the model and of the adapters."""
        location = self.source.location
        model_dir = root if model.weights or not model.adapters else None
        own = location.step_folder / location.trainer.adapter_output if location.trainer.adapter_output else None
        if not model.adapters:
            return model_dir, None
        if self.options.adapter_dir:
            adapter_dir = absolute(self.options.adapter_dir)
        elif model_dir is None:
            adapter_dir = root if self.output or not own else own
        else:
            adapter_dir = own if own and is_writable(own) else model_dir / ADAPTER_FOLDER
        if model_dir and _is_among(adapter_dir, [model_dir]):
            raise UsageError(f"{root} cannot hold both the model and the adapter. Give --adapter-dir another folder.")
        return model_dir, adapter_dir

    @staticmethod
    def _subfolder(adapter: Adapter, model: Model) -> str:
        """PEFT keeps `default` at the top and each other adapter in a subfolder of its name."""
        return "" if adapter.name == DEFAULT or len(model.adapters) == 1 else f"{adapter.name}/"

    def _lay_out(self, model: Model) -> tuple[_Contents, _Contents]:
        """The contents of the model's folder and of the adapters'."""
        file_format, main, adapters = self.options.format, _Contents(), _Contents()
        for adapter in model.adapters:
            inside = self._subfolder(adapter, model)
            adapters.weights[f"{inside}adapter_model.{file_format}"] = file_layout(adapter.tensors, file_format)
            for name, form in adapter.other_forms.items():
                adapters.weights[inside + name] = file_layout(form, "safetensors")
        adapters.entries = list(adapters.weights)
        if model.weights:
            # Only transformers records the number of parameters in an index.
            parameters = model.skeleton.model.num_parameters() if model.skeleton and not model.file_stem else None
            main.weights = model_files(model.weights, self.options, model.file_stem, parameters)
            main.entries = list(main.weights)[-1:]
        outermost = main if model.weights or not model.adapters else adapters
        outermost.files |= model.files
        for folder, tensors in model.components.items():
            stem = "model" if file_format == "safetensors" else "pytorch_model"
            outermost.weights[f"{folder}/{stem}.{file_format}"] = file_layout(tensors, file_format)
        outermost.entries = outermost.entries or list(outermost.weights)
        if model.extras.values:
            outermost.weights[hf_weights.EXTRA_FILE] = file_layout(model.extras, "safetensors")
        return main, adapters

    def _recorded_options(self, model: Model) -> Document:
        source = self.source
        given = vars(source.options) | vars(source.model_options) | vars(self.options)
        recorded = {name: given[name] for name in _RECORDED} | {"dtype": model.dtype}
        if accepted := source.model_options.accept_difference:
            recorded["accept_difference"] = sorted(accepted)
        if coefficients := source.model_options.coefficients:
            recorded["coefficients"] = list(coefficients)
        return {name: str(value) if isinstance(value, DType) else value for name, value in recorded.items()}

    @cached_property
    def _metrics(self) -> Metrics:
        """The step's own, by which its export can be told from another run's once the step is gone."""
        log = TrainingLog.in_folder(self.source.location.step_folder)
        return {} if log.step is None or self.source.model_options.coefficients else log.metrics_at(log.step)

    def _folders(self, model: Model, root: Path, main: _Contents, adapters: _Contents) -> Iterator[Folder]:
        """The adapters come before the model, whose presence says that all is done."""
        model_dir, adapter_dir = self._places(model, root)
        configs = {}
        for adapter in model.adapters:
            exported = str(model_dir or (adapter_dir or root) / BASE_COMPONENT)  # a library may keep it as a component
            base = {"base_model_name_or_path": exported, "revision": None} if adapter.needs_exported_base else {}
            configs[self._subfolder(adapter, model) + CONFIG_NAME] = json_bytes(adapter.config | base)
        for path, contents, files in ((adapter_dir, adapters, configs | adapters.files), (model_dir, main, main.files)):
            if path is None:
                continue
            holds_adapter = adapter_dir == path / ADAPTER_FOLDER
            source = describe_source(self.source.checkpoint, contents.fingerprint, self._metrics)
            options = self._recorded_options(model)
            is_trainers = _is_among(path, self._trainers_folders)
            yield Folder(
                path,
                {name: FileLayout.of_bytes(data) for name, data in files.items()} | contents.weights,
                contents.entries,
                stale=partial(_stale, path, contents is main, holds_adapter),
                is_expendable=(lambda _: True)
                if is_trainers
                else partial(_is_hollow, path, self.source.location.step_folder),
                manifest=Manifest.describe(path, contents.weights, files, source, options, model.recipe, holds_adapter),
            )

    def _bases(self, model: Model) -> Iterator[Path]:
        """The files of every folder that an adapter's base may be. A relative name depends on where it is loaded."""
        names = [each.config.get("base_model_name_or_path") for each in model.adapters if not each.needs_exported_base]
        if model.adapters and not model.weights:
            names.append(self.source.model_options.base)
        for name in filter(None, names):
            for root in (Path.cwd(), *self.source.location.step_folder.parents):
                folder = root / os.path.expanduser(str(name))
                if hf_weights.find_entry(folder, hf_weights.MODEL_ENTRIES):
                    yield from children_of(folder)

    def plan(self, model: Model) -> Plan[Conversion]:
        location = self.source.location
        main, adapters = self._lay_out(model)
        model_dir, adapter_dir = self._places(model, self.folder)
        in_step = None if self.output or self.options.adapter_dir else location.output_in_step
        outermost = model_dir or adapter_dir or self.folder
        places = ((adapter_dir, adapters), (model_dir, main))
        root = Path(ANY_FOLDER)
        anywhere = (root, adapter_dir and root / ADAPTER_FOLDER) if model_dir else (None, root)
        result = Conversion(
            checkpoint=location.tag,
            step=self.source.checkpoint.step,
            model_dir=model_dir,
            adapter_dir=adapter_dir,
            model_class=model.skeleton.name if model.skeleton else None,
            adapters=tuple(adapter.name for adapter in model.adapters),
            dtype=model.dtype.name,
            tensors=sum(len(part.values) for part in model.parts),
            files={path / name: each.size for path, part in places if path for name, each in part.weights.items()},
            mapping=dict(model.origins),
            extra_file=outermost / hf_weights.EXTRA_FILE if model.extras.values else None,
            extra_tensors=tuple(model.extras.values),
            load_with=loading_line(model, model_dir, adapter_dir, list(main.weights)),
            load_from_anywhere=loading_line(model, anywhere[0], anywhere[1], list(main.weights)),
        )
        return Plan(
            list(self._folders(model, self.folder, main, adapters)),
            result,
            links=list(self._folders(model, in_step, main, adapters)) if in_step else (),
            buffers=model.buffers,
            needs=set(self._bases(model)),
        )
