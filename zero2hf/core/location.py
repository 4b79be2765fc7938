"""Where one saved state lies, and how its trainer arranges the folders around it."""

from __future__ import annotations

import os
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path

from zero2hf.tensors import DType

DEFAULT_OUTPUT = "hf"


VALUE_HEAD = ("v_head.*",)  # TRL's wrapper, under any trainer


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
    extras: tuple[str, ...] = VALUE_HEAD  # trained tensors that are rightly no part of the model
    prefix: str | None = None  # the model, when several sub-modules fit
    wraps: bool = False  # the model is always an attribute of something else
    dtype: DType | None = None  # of the export, whatever training used
    model_output: str | None = None  # where the trainer's other tools expect the result
    adapter_output: str | None = None
    megatron: bool = False  # its files hold Megatron's slices, not DeepSpeed's


@dataclass(frozen=True)
class Location:
    """One saved state of one model."""

    tag: Path  # the folder with the rank files
    trainer: Trainer
    siblings: tuple[str, ...] = ()  # the tags of other models in the same step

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
