"""How each trainer arranges the folders around a save. To add one, add a row to `TRAINERS`."""

from __future__ import annotations

import re
from collections.abc import Callable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from typing import Any

from zero2hf.containers.pickles.records import as_attributes
from zero2hf.containers.torch_file import read_torch_file
from zero2hf.core.location import HUGGING_FACE, Trainer, is_trainers_step
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import blaming, exists, is_dir, matching
from zero2hf.tensors import BFLOAT16

M4_STATE = "accelerator_state"  # the folder of an m4 step that holds the tag
_ARGUMENTS = "training_args.bin"
_TRAINER_STEPS = "checkpoint-*"


def _named(pattern: str, path: Path) -> bool:
    return re.fullmatch(pattern, path.name) is not None


def _is_m4(tag: Path) -> bool:
    return tag.parent.name == M4_STATE and is_dir(tag.parent.parent / "unwrapped_model")


def _is_accelerate(tag: Path) -> bool:
    return _named(r"pytorch_model(_\d+)?", tag)


def _is_named_automatically(tag: Path) -> bool:
    """accelerate then sorts everything in `checkpoints/` by its number, and fails on a name without one."""
    return _is_accelerate(tag) and _named(r"checkpoint_\d+", tag.parent) and tag.parent.parent.name == "checkpoints"


def holds_final_model(folder: Path) -> bool:
    """Whether `Trainer.save_model` wrote to `folder`: it has the training arguments, and no state to resume."""
    if _named(r"(tmp-)?checkpoint-\d+", folder) or not exists(folder / _ARGUMENTS):
        return False
    is_step = exists(folder / "trainer_state.json") and matching(folder, ("scheduler.pt", "rng_state*.pth"))
    return not is_step


def lies_in_a_run(folder: Path) -> bool:
    """Whether `folder` is no Trainer's run itself, and lies beside the steps of one."""
    return not matching(folder, [_TRAINER_STEPS]) and bool(matching(folder.parent, [_TRAINER_STEPS]))


def training_arguments(folder: Path) -> Mapping[str, Any]:
    """Those that the Trainer saved into `folder`, if they can be read."""
    with suppress(CheckpointError), blaming(folder / _ARGUMENTS):
        return as_attributes(read_torch_file(folder / _ARGUMENTS).root)
    return {}


def ends_with_best_step(folder: Path) -> bool:
    """Whether the Trainer that saved into `folder` had `load_best_model_at_end`."""
    return training_arguments(folder).get("load_best_model_at_end") is True


def _is_openrlhf(tag: Path) -> bool:
    signs = (tag / "metric.json", tag.parent / f"{tag.name}_hf")
    return _named("_actor|_critic", tag.parent) or any(map(exists, signs))


M4 = Trainer(
    "m4",
    levels_up=2,
    config=("unwrapped_model",),
    tokenizer=("tokenizer",),
    adapter=("unwrapped_adapter",),
    finished="finished-saving",
    has_siblings=True,
    dtype=BFLOAT16,
    model_output="unwrapped_model",
    adapter_output="unwrapped_adapter",
)
_FINAL_MODEL = replace(
    HUGGING_FACE,
    levels_up=0,
    config=("..",),
    adapter=("..",),
    finished=None,
    always_points=True,
    is_final=True,
)
_FINAL_MODEL_IN_SUBFOLDER = replace(_FINAL_MODEL, config=("..", "../.."), adapter=("..", "../.."))
_ACCELERATE = Trainer("accelerate", levels_up=1, finished="latest", has_siblings=True)
_XTUNER = Trainer(
    "xtuner",
    levels_up=0,
    config=(".", ".."),
    adapter=(".", ".."),
    extras=("projector.*", "visual_encoder.*"),
    prefix="llm.",
)
_OPENRLHF = Trainer(
    "OpenRLHF",
    levels_up=0,
    config=("../{tag}_hf", "../../{tag}_hf", ".", ".."),
    adapter=("../{tag}_hf", "../../{tag}_hf", ".", ".."),
    extras=("score.*", "value_head.*"),
    owns_run_folder=True,  # it counts every folder there against `max_ckpt_num`, and deletes the oldest
)
PLAIN = Trainer("DeepSpeed", levels_up=0, config=(".", ".."), adapter=(".", ".."))

# The first whose test accepts a tag folder is its trainer.
TRAINERS: tuple[tuple[Callable[[Path], bool], Trainer], ...] = (
    (_is_m4, M4),
    (_is_named_automatically, replace(_ACCELERATE, owns_run_folder=True)),
    (_is_accelerate, _ACCELERATE),
    (lambda tag: holds_final_model(tag.parent) and lies_in_a_run(tag.parent), _FINAL_MODEL_IN_SUBFOLDER),
    (lambda tag: holds_final_model(tag.parent), _FINAL_MODEL),
    (lambda tag: is_trainers_step(tag.parent), HUGGING_FACE),
    (lambda tag: tag.name == "checkpoint", Trainer("Lightning", levels_up=1, finished="latest", wraps=True)),
    (lambda tag: _named(r"(iter|epoch)_\d+\.pth", tag), _XTUNER),
    (_is_openrlhf, _OPENRLHF),
)


def trainer_of(tag: Path) -> Trainer:
    return next((trainer for owns, trainer in TRAINERS if owns(tag)), PLAIN)
