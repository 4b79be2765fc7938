"""The names of an FSDP save's files, and how each trainer arranges the folders around them."""

from __future__ import annotations

import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zero2hf.containers import dcp, hf_weights
from zero2hf.containers.pickles.records import as_mapping, scalar
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core.location import HUGGING_FACE, Trainer, is_trainers_step
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, children_of, is_dir, is_file, list_folder, read_json, real_path
from zero2hf.text import some

RANK_METADATA = re.compile(r"__(?P<rank>\d{1,9})\.metadata")
DISTCP = re.compile(r"__(?P<rank>\d{1,9})_\d+(\.weights)?\.distcp")
SAFETENSORS_SHARD = re.compile(r"shard-(?P<rank>\d{1,9})-model-\d+-of-\d+\.safetensors")
VERL_RANK = re.compile(r"model_world_size_(?P<world>\d{1,9})_rank_(?P<rank>\d{1,9})\.pt")
ACCELERATE_FILE = re.compile(r"pytorch_model_fsdp(_(?P<model>\d{1,9}))?(_rank(?P<rank>\d{1,9}))?\.bin")
ACCELERATE_FOLDER = re.compile(r"pytorch_model_fsdp_\d+")
OPTIMIZER_FILE = re.compile(r"optimizer(_\d+)?(_rank\d+)?\.bin|optim_world_size_\d+_rank_\d+\.pt")
OPTIMIZER_FOLDER = re.compile(r"optim(izer)?s?(_?\d+|_states?)?")
VERL_TRACKER = "latest_checkpointed_iteration.txt"
LIGHTNING_META = "meta.pt"
_WEIGHTS_FILES = (RANK_METADATA, DISTCP, SAFETENSORS_SHARD, VERL_RANK, ACCELERATE_FILE)
_STEP_IN_NAME = re.compile(r"(?:step|checkpoint)[=_-](\d{1,18})")
_STATE_DICT_SUFFIXES = (".pt", ".pth", ".ckpt", ".bin")

_TORCH = Trainer("torch", levels_up=0, config=(".", ".."), adapter=(".", ".."))
_LIGHTNING = replace(_TORCH, name="Lightning", wraps=True)
_VERL = Trainer(
    "verl",
    levels_up=1,
    config=("{tag}/huggingface", "{tag}"),
    adapter=("{tag}/lora_adapter", "{tag}"),
    always_points=True,
    has_siblings=True,
)


def is_weights_name(name: str) -> bool:
    return name == dcp.NAME or any(pattern.fullmatch(name) for pattern in _WEIGHTS_FILES)


def holds_save(folder: Path) -> bool:
    """Also true of one that has lost files or is being saved, so that the reader can say which."""
    if OPTIMIZER_FOLDER.fullmatch(folder.name):
        return False
    return any(is_weights_name(name) and not is_dir(folder / name) for name in list_folder(folder))


def is_state_dict_file(path: Path) -> bool:
    """Whether it may be a whole save by itself, as `torch.save` of a full state dict and Lightning's `.ckpt` are."""
    return path.suffix in _STATE_DICT_SUFFIXES and not hf_weights.is_weights_name(path.name) and is_file(path)


@dataclass(frozen=True)
class Listing:
    """The files of one save by name, from its folder and those of other nodes."""

    folder: Path
    paths: dict[str, Path]

    @staticmethod
    def of(folders: Sequence[Path]) -> Listing:
        paths: dict[str, Path] = {}
        for folder in {real_path(folder): folder for folder in folders}.values():
            for path in children_of(folder):
                paths.setdefault(path.name, path)
        return Listing(folders[0], paths)

    def named(self, pattern: re.Pattern[str]) -> dict[Path, re.Match[str]]:
        return {path: match for name, path in self.paths.items() if (match := pattern.fullmatch(name))}

    def missing(self, names: Iterable[str]) -> CheckpointError:
        return CheckpointError(
            f"{self.folder} lacks {some(names, 6)}. If it is still being saved, try later. Otherwise restore what is "
            "missing, or add the folders on other nodes' disks with --also."
        )

    def require(self, names: Iterable[str]) -> None:
        if absent := [name for name in names if name not in self.paths]:
            raise self.missing(absent)

    @staticmethod
    def two_saves(first: Path, second: Path, why: str) -> CheckpointError:
        return CheckpointError(
            f"{first} and {second} are from two different saves: {why}. Move the files of the other save away."
        )


def _last_written(listing: Listing) -> str | None:
    """The file whose presence says that torch has finished, if there is one."""
    if listing.named(RANK_METADATA):
        return None
    return dcp.NAME if dcp.NAME in listing.paths or listing.named(DISTCP) else None


def trainer_of(tag: Path) -> Trainer:
    if is_file(tag):
        return replace(_LIGHTNING if tag.suffix == ".ckpt" else _TORCH, config=("..",), adapter=("..",))
    listing = Listing.of([tag])
    last = _last_written(listing)
    if listing.named(VERL_RANK):
        if re.fullmatch(r"global_step_\d+", tag.parent.name):
            return _VERL
        # verl's SFT trainer has one model, whose folder is the step.
        return replace(
            _VERL, levels_up=0, config=("huggingface", "."), adapter=("lora_adapter", "."), has_siblings=False
        )
    if ACCELERATE_FOLDER.fullmatch(tag.name):
        accelerate = Trainer("accelerate", levels_up=1, finished=last and f"{tag.name}/{last}")
        trainer = HUGGING_FACE if is_trainers_step(tag.parent) else accelerate
        return replace(trainer, has_siblings=True, owns_run_folder=_is_named_by_accelerate(tag.parent))
    if listing.named(ACCELERATE_FILE):
        trainer = HUGGING_FACE if is_trainers_step(tag) else Trainer("accelerate", levels_up=0)
        return replace(trainer, levels_up=0, owns_run_folder=_is_named_by_accelerate(tag))
    if LIGHTNING_META in listing.paths or tag.suffix == ".ckpt":
        return replace(_LIGHTNING, finished=LIGHTNING_META)
    if tag.name in ("model", "weights") and re.search(r"(step|epoch|iter|checkpoint|ckpt)\D?\d", tag.parent.name):
        return replace(_TORCH, levels_up=1, finished=last and f"{tag.name}/{last}")
    return replace(_TORCH, finished=last)


def _is_named_by_accelerate(step: Path) -> bool:
    return re.fullmatch(r"checkpoint_\d+", step.name) is not None and step.parent.name == "checkpoints"


def named_step(tag: Path) -> int | None:
    matches = (_STEP_IN_NAME.search(folder.name) for folder in (tag, tag.parent))
    return next((int(match[1]) for match in matches if match), None)


def step_in(root: Any) -> int | None:
    entries = as_mapping(root)
    return next((step for key in ("global_step", "step") if type(step := scalar(entries.get(key))) is int), None)


def stored_step(folder: Path) -> int | None:
    """The step count that the trainer saved beside the weights, or else put in the name."""
    if is_file(state := folder if is_file(folder) else folder / LIGHTNING_META):
        with blaming(state):
            return step_in(read_torch_file(state).root)
    step_folder = folder.parent if ACCELERATE_FOLDER.fullmatch(folder.name) else folder
    if is_file(state := step_folder / "trainer_state.json"):
        with blaming(state):
            return step_in(read_json(state))
    return named_step(folder)
