"""How each trainer arranges the folders around DeepSpeed's files. To add one, add a row to `TRAINERS`."""

from __future__ import annotations

import re
from pathlib import Path

from zero2hf.core.location import VALUE_HEAD, Location, Trainer
from zero2hf.filesystems.files import exists, is_dir
from zero2hf.formats.megatron.folders import is_iteration
from zero2hf.formats.megatron.modelscope_folder import holds_modelscope, root_of
from zero2hf.tensors import BFLOAT16


def _named(pattern: str, path: Path) -> bool:
    return re.fullmatch(pattern, path.name) is not None


def _is_m4(tag: Path) -> bool:
    return tag.parent.name == "accelerator_state" and is_dir(tag.parent.parent / "unwrapped_model")


def _is_hugging_face(tag: Path) -> bool:
    markers = ("trainer_state.json", "training_args.bin")
    return _named(r"checkpoint-\d+", tag.parent) or any(exists(tag.parent / name) for name in markers)


def _is_openrlhf(tag: Path) -> bool:
    signs = (tag / "metric.json", tag.parent / f"{tag.name}_hf")
    return _named("_actor|_critic", tag.parent) or any(map(exists, signs))


M4 = Trainer(
    "m4",
    _is_m4,
    levels_up=2,
    config=("unwrapped_model",),
    tokenizer=("tokenizer",),
    adapter=("unwrapped_adapter",),
    finished="finished-saving",
    dtype=BFLOAT16,
    model_output="unwrapped_model",
    adapter_output="unwrapped_adapter",
)
# Also TRL, LLaMA-Factory and ms-swift; axolotl and LLaVA keep their configs in the run folder.
HUGGING_FACE = Trainer(
    "Hugging Face Trainer",
    _is_hugging_face,
    levels_up=1,
    config=(".", ".."),
    adapter=(".", ".."),
    finished="trainer_state.json",
    extras=(*VALUE_HEAD, "value_model.*", "critic_backbone.*"),
    prefix="policy.",
)
ACCELERATE = Trainer("accelerate", lambda tag: _named(r"pytorch_model(_\d+)?", tag), 1, finished="latest")
XTUNER = Trainer(
    "xtuner",
    lambda tag: _named(r"(iter|epoch)_\d+\.pth", tag),
    levels_up=0,
    config=(".", ".."),
    adapter=(".", ".."),
    extras=("projector.*", "visual_encoder.*"),
    prefix="llm.",
)
MEGATRON = Trainer("Megatron", is_iteration, levels_up=0, config=(".", ".."), extras=(), megatron=True)
MODELSCOPE = (
    Trainer("ModelScope", lambda tag: root_of(tag) != tag and holds_modelscope(tag), 1, extras=(), megatron=True),
    Trainer("ModelScope", holds_modelscope, levels_up=0, extras=(), megatron=True),
)
TRAINERS = (
    MEGATRON,
    *MODELSCOPE,
    M4,
    ACCELERATE,
    HUGGING_FACE,
    Trainer("Lightning", lambda tag: tag.name == "checkpoint", levels_up=1, finished="latest", wraps=True),
    XTUNER,
    Trainer(
        "OpenRLHF",
        _is_openrlhf,
        levels_up=0,
        config=("../{tag}_hf", "../../{tag}_hf", ".", ".."),
        adapter=("../{tag}_hf", "../../{tag}_hf", ".", ".."),
        extras=("score.*", "value_head.*"),
    ),
    Trainer("DeepSpeed", lambda tag: True, levels_up=0, config=(".", ".."), adapter=(".", "..")),
)


def location_of(tag: Path, siblings: tuple[str, ...] = ()) -> Location:
    return Location(tag, next(trainer for trainer in TRAINERS if trainer.owns(tag)), siblings)
