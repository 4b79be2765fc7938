"""Folders that hold several models: a diffusers pipeline, or the modules of a sentence-transformers model."""

from __future__ import annotations

from collections.abc import Callable, Iterator, Sequence
from dataclasses import replace
from pathlib import Path

from zero2hf.core.checkpoint import Checkpoint, Role
from zero2hf.core.manifest import Manifest
from zero2hf.core.model import Document, Model
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import absolute, is_dir, is_file, list_folder
from zero2hf.libraries import find_library, skeleton_of
from zero2hf.libraries.diffusers.library import LIBRARY as DIFFUSERS
from zero2hf.libraries.diffusers.lora import is_for_diffusers, saved_lora_config
from zero2hf.libraries.skeleton import Skeleton
from zero2hf.models import hub
from zero2hf.models.adapter_names import unwrapped
from zero2hf.models.hints import Hints
from zero2hf.models.sentence_models import SentenceModelBuilder, find_modules_folder
from zero2hf.models.training_names import TrainingNames, clean_names
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import FLOAT32
from zero2hf.text import flag_of, some

BuildOne = Callable[[Checkpoint, Hints, ModelOptions], Model]
_PROVENANCE = ("_name_or_path", "_diffusers_version")


def build_parts(checkpoint: Checkpoint, hints: Hints, options: ModelOptions, notes: Notes, build: BuildOne) -> Model:
    """`build` makes the model of one config, and is called for each that the checkpoint holds."""
    if not options.raw and (folder := find_modules_folder(checkpoint, options)):
        return SentenceModelBuilder(
            checkpoint, folder, options, notes, lambda part, own: build(part, hints, own)
        ).build()

    config, base = (_narrowed(option, checkpoint, options) for option in ("config", "base"))
    options = replace(options, config=config, base=base)
    checkpoint = _with_saved_config(checkpoint, options)
    location = checkpoint.location
    if not hints.lora and not options.adapter_config:
        saved = map(saved_lora_config, location.folders(location.trainer.adapter))
        hints = replace(hints, lora=next(filter(None, saved), None))
    model = build(checkpoint, hints, options)
    if model.config_path is None and any(map(is_for_diffusers, model.adapters)):
        return DIFFUSERS.package(model, [], options, notes)
    if model.config_path and DIFFUSERS.claims(model.config_path) and model.dtype == checkpoint.precision:
        return _in_trained_dtypes(model, checkpoint)
    return model


def _in_trained_dtypes(model: Model, checkpoint: Checkpoint) -> Model:
    """DeepSpeed casts even the modules that diffusers keeps in float32, so they computed with rounded weights."""
    if model.weights is None:
        return model
    wide = {weight.tensor for weight in checkpoint.weights.values() if weight.dtype == FLOAT32}
    dtypes = {
        name: model.dtype if dtype == FLOAT32 and model.weights.values[name] not in wide else dtype
        for name, dtype in model.weights.dtypes.items()
    }
    return replace(model, weights=replace(model.weights, dtypes=dtypes))


def _holds_model(folder: Path) -> bool:
    return is_file(folder / "config.json") and find_library(folder / "config.json") is not None


def _subfolders(folder: Path) -> list[Path]:
    names = list_folder(folder) if is_dir(folder) else []
    return [folder / name for name in names if is_dir(folder / name) and is_file(folder / name / "config.json")]


def _tails(name: str) -> Iterator[str]:
    parts = name.split(".")
    return (".".join(parts[start:]) for start in range(len(parts)))


def _best_fitting(folders: Sequence[Path], checkpoint: Checkpoint, options: ModelOptions) -> list[Skeleton]:
    """The models in `folders` that have a place for the most trained tensors, then for the most of their shapes."""
    evidence = TrainingNames(clean_names(checkpoint.weights)).evidence()
    evidence = {name: weight for name, weight in evidence.items() if name.startswith(options.prefix or "")}
    trained = {name: weight for name, weight in evidence.items() if weight.role is Role.TRAINED} or evidence
    scores: dict[Skeleton, tuple[int, int]] = {}
    failures = []
    for folder in sorted(folders, key=lambda folder: not DIFFUSERS.claims(folder / "config.json")):
        is_settled = any(placed == len(trained) for placed, _ in scores.values())
        if is_settled and not DIFFUSERS.claims(folder / "config.json"):
            break  # and save the seconds that importing the text encoders takes
        try:
            skeleton = skeleton_of(folder / "config.json", options)
        except ModelError as error:
            failures.append(error)
            continue
        shapes = skeleton.shapes if skeleton else {}
        placed = [(weight, shapes[tail]) for name, weight in trained.items() for tail in _tails(name) if tail in shapes]
        if skeleton and placed:
            alike = sum(weight.tensor is not None and weight.tensor.shape == shape for weight, shape in placed)
            scores[skeleton] = len(placed), alike
    if failures and not scores:
        raise failures[0]
    return [skeleton for skeleton, score in scores.items() if score == max(scores.values())]


def _is_complete(checkpoint: Checkpoint, skeleton: Skeleton) -> bool:
    held = (unwrapped(name) for name, weight in clean_names(checkpoint.weights).items() if weight.tensor)
    return {tail for name in held for tail in _tails(name)}.issuperset(skeleton.required)


def _settings(skeleton: Skeleton) -> Document:
    return {key: value for key, value in skeleton.document.items() if key not in _PROVENANCE}


def _narrowed(option: str, checkpoint: Checkpoint, options: ModelOptions) -> str | None:
    """The value of --config or --base, with the trained model's subfolder if it names a pipeline."""
    name: str | None = getattr(options, option)
    if not name or is_file(absolute(name)) or _holds_model(hub.fetch_folder(name, ["config.json"], weights=False)):
        return name
    folders = list(filter(_holds_model, _subfolders(hub.fetch_folder(name, ["*/config.json"], weights=False))))
    if not any(DIFFUSERS.claims(folder / "config.json") for folder in folders):
        return name
    best = _best_fitting(folders, checkpoint, options)
    are_alike = all(_settings(skeleton) == _settings(best[0]) for skeleton in best)
    if len(best) == 1 or (best and are_alike and (option == "config" or _is_complete(checkpoint, best[0]))):
        return f"{name.rstrip('/')}/{best[0].origin.parent.name}"
    if not best and not options.no_model_check:
        raise ModelError(
            f"None of the models in {name} ({some((folder.name for folder in folders), 9)}) is known to have the "
            f"trained tensors. Give {flag_of(option)} the folder of the model that was trained."
        )
    candidates = [skeleton.origin.parent for skeleton in best] or folders
    raise ModelError(
        f"{name} is a pipeline, and the tensors do not tell which of its models was trained. "
        f"Give {flag_of(option)} one of: {some((f'{name}/{folder.name}' for folder in candidates), 9)}."
    )


def _with_saved_config(checkpoint: Checkpoint, options: ModelOptions) -> Checkpoint:
    """diffusers' training scripts save the model, config included, in a subfolder of each step."""
    location = checkpoint.location
    if options.config or any(map(_holds_model, location.folders(location.trainer.config))):
        return checkpoint
    saved = [
        folder
        for folder in _subfolders(location.step_folder)
        if not folder.name.endswith("_ema") and not Manifest.read(folder) and DIFFUSERS.claims(folder / "config.json")
    ]
    if len(saved) > 1:
        saved = [skeleton.origin.parent for skeleton in _best_fitting(saved, checkpoint, options)]
    if len(saved) != 1:
        return checkpoint
    return replace(checkpoint, location=replace(location, trainer=replace(location.trainer, config=(saved[0].name,))))
