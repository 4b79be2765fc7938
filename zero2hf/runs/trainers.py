"""How each trainer arranges the folders around DeepSpeed's files. To add one, add a row to `TRAINERS`."""

from __future__ import annotations

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zero2hf.formats.megatron.folders import is_iteration
from zero2hf.formats.megatron.modelscope_folder import holds_modelscope, root_of
from zero2hf.tensors import BFLOAT16, DType

DEFAULT_OUTPUT = "hf"
_VALUE_HEAD = ("v_head.*",)  # TRL's wrapper, under any trainer


@dataclass(frozen=True)
class Trainer:
    """Paths are relative to the step folder; `{tag}` stands for the tag's name."""

    name: str
    owns: Callable[[Path], bool]  # given a tag folder
    levels_up: int  # from the tag folder to the step folder; 0 where each tag is a step
    config: tuple[str, ...] = (".",)
    tokenizer: tuple[str, ...] = ()  # besides the folders of `config`
    adapter: tuple[str, ...] = (".",)
    finished: str | None = None  # a file that the trainer writes last
    extras: tuple[str, ...] = _VALUE_HEAD  # trained tensors that are rightly no part of the model
    prefix: str | None = None  # the model, when several sub-modules fit
    wraps: bool = False  # the model is always an attribute of something else
    dtype: DType | None = None  # of the export, whatever training used
    model_output: str | None = None  # where the trainer's other tools expect the result
    adapter_output: str | None = None
    megatron: bool = False  # its files hold Megatron's slices, not DeepSpeed's


def _named(pattern: str, path: Path) -> bool:
    return re.fullmatch(pattern, path.name) is not None


def _is_m4(tag: Path) -> bool:
    return tag.parent.name == "accelerator_state" and os.path.isdir(tag.parent.parent / "unwrapped_model")


def _is_hugging_face(tag: Path) -> bool:
    markers = ("trainer_state.json", "training_args.bin")
    return _named(r"checkpoint-\d+", tag.parent) or any(os.path.exists(tag.parent / name) for name in markers)


def _is_openrlhf(tag: Path) -> bool:
    signs = (tag / "metric.json", tag.parent / f"{tag.name}_hf")
    return _named("_actor|_critic", tag.parent) or any(map(os.path.exists, signs))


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
    extras=(*_VALUE_HEAD, "value_model.*", "critic_backbone.*"),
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


@dataclass(frozen=True)
class Location:
    """One saved state of one model."""

    tag: Path  # the folder with the rank files
    trainer: Trainer
    siblings: tuple[str, ...] = ()  # the tags of other models in the same step

    @staticmethod
    def of(tag: Path, siblings: tuple[str, ...] = ()) -> Location:
        return Location(tag, next(trainer for trainer in TRAINERS if trainer.owns(tag)), siblings)

    @property
    def step_folder(self) -> Path:
        return (self.tag, *self.tag.parents)[self.trainer.levels_up]

    def folders(self, patterns: tuple[str, ...]) -> list[Path]:
        paths = (self.step_folder / pattern.replace("{tag}", self.tag.name) for pattern in patterns)
        return list(dict.fromkeys(Path(os.path.normpath(path)) for path in paths))

    @property
    def default_output(self) -> Path:
        if self.trainer.levels_up == 0:
            return self.tag.parent / DEFAULT_OUTPUT / self.tag.name
        if self.siblings:
            return self.step_folder / DEFAULT_OUTPUT / self.tag.name
        return self.step_folder / (self.trainer.model_output or DEFAULT_OUTPUT)
