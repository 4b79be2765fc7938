"""Builds a sentence-transformers model: each of its modules from the tensors under that module's name."""

from __future__ import annotations

import re
from collections.abc import Callable, Iterator
from dataclasses import replace
from pathlib import Path

from zero2hf.containers.hf_weights import MODEL_ENTRIES, find_entry, read_weights
from zero2hf.core.checkpoint import Checkpoint, Role, Weights
from zero2hf.core.model import BASE_COMPONENT, Model, Tensors
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import is_dir, is_file
from zero2hf.libraries import skeleton_of
from zero2hf.libraries.sentence_transformers.library import LIBRARY
from zero2hf.libraries.sentence_transformers.modules import HUB_PATTERNS, MODULES_FILE, Module, read_modules
from zero2hf.libraries.side_files import collect_side_files
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models import hub, raw
from zero2hf.models.training_names import clean_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import LazyTensor
from zero2hf.text import some

Named = dict[str, LazyTensor]
_MODEL_CONFIGS = ("config.json", "generation_config.json")
_ATTRIBUTES = ("auto_model.", "model.")  # where a module holds its model of transformers, by release
_MODULE_PREFIX = re.compile(r"((?:model\.)?0\.(?:sub_modules\.\w+\.\d+\.)?model\.|(?:\w+\.)*\d+\.auto_model\.)")
_SAVED_FOLDER = "a folder that the trained model's save() wrote; its weights are not needed"


def _folder_of(name: str | None) -> Path | None:
    return hub.fetch_folder(name, HUB_PATTERNS, weights=False) if name else None


def find_modules_folder(checkpoint: Checkpoint, options: ModelOptions) -> Path | None:
    """The folder that lists the trained model's modules, if it is a model of sentence-transformers."""
    location = checkpoint.location
    near = location.folders(location.trainer.config)
    names = clean_names(checkpoint.weights)
    witness = next(filter(None, map(_MODULE_PREFIX.match, names)), None)
    # The base of a plain model may list modules too, and then says nothing of what was trained.
    is_numbered = witness or any(name.partition(".")[0].isdigit() for name in names)

    def folders() -> Iterator[Path | None]:
        yield near[0]
        yield _folder_of(options.config) if is_numbered else None
        yield from near[1:]
        yield _folder_of(options.base) if is_numbered else None

    found = next((folder for folder in folders() if folder and is_file(folder / MODULES_FILE)), None)
    if found is None and witness and not options.prefix:
        raise ModelError(
            f"{location.tag} holds a sentence-transformers model, but no {MODULES_FILE} says how it pools. "
            f"Give --config {_SAVED_FOLDER}. If the transformer alone is the model, pass --prefix {witness[1]}"
        )
    return found


class SentenceModelBuilder:
    """`folder` lists the modules, and `build` makes the model of one that wraps a model of transformers."""

    def __init__(
        self,
        checkpoint: Checkpoint,
        folder: Path,
        options: ModelOptions,
        notes: Notes,
        build: Callable[[Checkpoint, ModelOptions], Model],
    ) -> None:
        self._checkpoint, self._folder, self._build = checkpoint, folder, build
        self._options, self._notes = options, notes
        self._weights = clean_names(checkpoint.weights)
        self._modules = read_modules(folder)
        self._transformers = [module for module in self._modules if module.wraps_transformers]
        self._dtype = options.dtype or checkpoint.location.trainer.dtype or checkpoint.precision
        self._root = self._find_root()

    def _misfit(self, problem: str) -> ModelError:
        is_base = self._folder == _folder_of(self._options.base) and not self._options.config
        remedy = "Give --config" if is_base else f"Replace the modules' files in {self._folder} with those of"
        return ModelError(
            f"{self._folder / MODULES_FILE} is not the trained model's: {problem}. {remedy} {_SAVED_FOLDER}."
        )

    def _find_root(self) -> str | None:
        """What stands before the modules' names. `None` if training held only the transformer."""
        marks = [module.prefixes[0] + attribute for module in self._transformers for attribute in _ATTRIBUTES]
        pattern = re.compile(rf"((?:[^.]+\.)*?)(?:{'|'.join(map(re.escape, marks)) or '$^'})")
        roots: dict[str, bool] = {}  # whether anything under each was trained
        given = self._options.prefix or ""
        for name, weight in self._weights.items():
            if (match := pattern.match(name)) and name.startswith(given):
                roots[match[1]] = roots.get(match[1], False) or weight.role is Role.TRAINED
        candidates = [root for root, trained in roots.items() if trained] or list(roots)
        if len(candidates) > 1:
            listed = ", ".join(f"'{root}'" for root in sorted(candidates))
            raise ModelError(f"Several parts of the checkpoint could be the model: {listed}. Choose one with --prefix.")
        if candidates:
            return candidates[0]
        prefixes = tuple(given + module.prefixes[0] for module in self._modules)
        return given if any(name.startswith(prefixes) for name in self._weights) else None

    def _split(self) -> tuple[dict[Module, Weights], Weights]:
        """Each module's tensors, and those of no module."""
        owned: dict[Module, Weights] = {module: {} for module in self._modules}
        if self._root is None:
            if len(self._transformers) != 1:
                raise self._misfit("no tensor belongs to one of its modules")
            return owned, self._weights
        owners = {self._root + prefix: module for module in self._modules for prefix in module.prefixes}
        outside: Weights = {}
        for name, weight in self._weights.items():
            prefix = max((prefix for prefix in owners if name.startswith(prefix)), key=len, default=None)
            is_unlisted = re.match(rf"{re.escape(self._root)}\d+\.", name)
            if (prefix is None and is_unlisted) or (prefix and owners[prefix].has_weights is False):
                raise self._misfit(f"no module has a place for {name}")
            if prefix is None:
                outside[name] = weight
            elif prefix == self._root + owners[prefix].prefixes[0]:
                owned[owners[prefix]][name] = weight
        return owned, outside

    def _narrowed(self, name: str | None, module: Module) -> str | None:
        """--config or --base, as far as it concerns `module`."""
        folder = _folder_of(name) if module.path else None
        if folder and is_dir(folder / module.path):
            return f"{name}/{module.path}"
        return name if len(self._transformers) == 1 else None

    def _transformer(self, module: Module, weights: Weights, outside: Weights) -> Model:
        options, location = self._options, self._checkpoint.location
        if self._root is not None:
            prefixes = (self._root + module.prefixes[0] + attribute for attribute in _ATTRIBUTES)
            prefix = next((prefix for prefix in prefixes if any(name.startswith(prefix) for name in weights)), None)
            options = replace(options, prefix=prefix)
        if module.path:
            near = tuple(f"{folder}/{module.path}" for folder in location.trainer.config)
            location = replace(location, trainer=replace(location.trainer, config=near, tokenizer=(), adapter=near))
            options = replace(options, config=self._narrowed(options.config, module))
            options = replace(options, base=self._narrowed(options.base, module), needs_model=True)
            if not any(".lora_" in name for name in weights):  # another route may have the adapter
                options = replace(options, merge_lora=False, adapter=None, adapter_config=None)
            if self._options.base and not options.base and self._checkpoint.frozen_excluded:
                raise ModelError(
                    f"{self._options.base} has no {module.path} to fill in that module's frozen weights. "
                    "Give --base the whole sentence-transformers model that training started from."
                )
        model = self._build(replace(self._checkpoint, location=location, weights=weights | outside), options)
        if module.path and model.adapters:
            raise ModelError(f"An adapter on {module.path}, which has a folder of its own, needs --merge-lora.")
        return model

    def _saved(self, module: Module) -> Iterator[Named]:
        """The module's weights as the trainer saved them, and then the base's. ZeRO-3 leaves the former hollow."""
        location = self._checkpoint.location
        if entry := find_entry(location.folders(location.trainer.config)[0] / module.path, MODEL_ENTRIES):
            yield read_weights(entry)
        if self._options.base and self._checkpoint.may_lack_frozen:
            base = hub.fetch_folder(self._options.base, [module.file(name) for name in MODEL_ENTRIES], weights=False)
            if entry := find_entry(base / module.path, MODEL_ENTRIES):
                yield read_weights(entry)

    def _filled(self, module: Module, weights: Weights, skeleton: Skeleton | None) -> tuple[Named, set[str]]:
        """A module's tensors with the frozen ones, and the names that it needs. Without a skeleton, its files tell."""
        with_ties = skeleton.with_ties if skeleton else dict
        tensors = with_ties({name: weight.tensor for name, weight in weights.items() if weight.tensor})
        needed = set(skeleton.required if skeleton else weights)
        if skeleton and needed <= tensors.keys():
            return tensors, needed
        for saved in self._saved(module):
            needed.update(() if skeleton else saved)
            frozen = {name: tensor for name, tensor in saved.items() if tensor.numel and name in needed}
            tensors = with_ties(frozen | tensors)
            if tensors and needed <= tensors.keys():
                break
        return tensors, needed

    def _layer(self, module: Module, weights: Weights) -> Tensors:
        """The tensors of a module that holds its own, with frozen ones filled in."""
        prefix = (self._root or "") + module.prefixes[0]
        weights = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        config = self._folder / module.file("config.json")
        skeleton = skeleton_of(config, self._options) if module.path and is_file(config) else None
        tensors, needed = self._filled(module, weights, skeleton)

        missing = sorted(needed - tensors.keys()) or (["weights"] if module.has_weights and not tensors else [])
        if missing and not self._checkpoint.may_lack_frozen:
            raise self._misfit(f"the checkpoint lacks the {some(missing)} of its {module.path or module.kind}")
        if missing:
            raise ModelError(
                f"The checkpoint lacks the frozen {some(missing)} of {module.path or module.kind}. "
                "Give --base the whole sentence-transformers model that training started from."
            )
        for name, tensor in tensors.items():
            if skeleton and tensor.shape != skeleton.shapes.get(name):
                raise self._misfit(f"{config} has no place for {prefix}{name} of the shape {tensor.shape}")
        first_names = {tensor: name for name, tensor in reversed(tensors.items())}  # loading refuses a tied copy
        values = {name: tensor for name, tensor in tensors.items() if first_names[tensor] == name}
        buffers = {name for name in values if name in weights and weights[name].role is Role.BUFFER}
        return Tensors(values, buffers, dtypes=dict.fromkeys(values, self._dtype))

    def build(self) -> Model:
        owned, outside = self._split()
        models: dict[Module, Model] = {}
        for module in self._modules:
            if module.wraps_transformers:
                models[module], outside = self._transformer(module, owned[module], outside), {}
            elif module.has_weights is not False and (tensors := self._layer(module, owned[module])).values:
                files = {} if module.path else collect_side_files([self._folder])
                models[module] = Model(self._dtype, tensors, files=files)
        if self._options.merge_lora and not any(model.recipe for model in models.values()):
            raise ModelError(f"{self._checkpoint.location.tag} holds no adapter. Leave out --merge-lora.")

        model = next((model for module, model in models.items() if not module.path), Model(self._dtype))
        if model.adapters and model.weights and not self._options.needs_model:
            model = _with_base_in_subfolder(model)
        for module in (module for module in models if module.path):
            model = _with_component(model, module.path, models[module])
        model = replace(model, extras=_joined(model.extras, raw.as_trained(outside, self._options.dtype)))
        return LIBRARY.package(model, [self._folder], self._options, self._notes)


def _with_base_in_subfolder(model: Model) -> Model:
    """With the base's weights in the folder itself, sentence-transformers would load them without the adapter."""
    files = {name: content for name, content in model.files.items() if name not in _MODEL_CONFIGS}
    adapter = replace(model, weights=None, skeleton=None, files=files)
    return _with_component(adapter, BASE_COMPONENT, model)


def _joined(first: Tensors, second: Tensors) -> Tensors:
    buffers, dtypes = {*first.buffers, *second.buffers}, {**first.dtypes, **second.dtypes}
    return Tensors({**first.values, **second.values}, buffers, dtypes=dtypes)


def _with_component(model: Model, folder: str, component: Model) -> Model:
    assert component.weights
    return replace(
        model,
        components={**model.components, folder: component.weights},
        files={**model.files, **{f"{folder}/{name}": content for name, content in component.files.items()}},
        extras=_joined(model.extras, component.extras),
        recipe=model.recipe + component.recipe,
    )
