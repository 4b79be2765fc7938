"""Where one saved state lies, and how its trainer arranges the folders around it."""

from __future__ import annotations

import re
from dataclasses import dataclass
from pathlib import Path

from zero2hf.filesystems.buckets.paths import normalized
from zero2hf.filesystems.files import exists
from zero2hf.tensors import DType

DEFAULT_OUTPUT = "hf"
VALUE_HEAD = ("v_head.*",)  # TRL's wrapper, under any trainer


@dataclass(frozen=True)
class Trainer:
    """One trainer's way of arranging a step. Paths are relative to the step folder; `{tag}` is the tag's name."""

    name: str
    levels_up: int  # from the tag folder to the step folder; 0 where each tag is a step
    config: tuple[str, ...] = (".",)
    tokenizer: tuple[str, ...] = ()  # besides the folders of `config`
    adapter: tuple[str, ...] = (".",)
    finished: str | None = None  # a file that the trainer writes last; else a pointer such as `latest` tells
    always_points: bool = False  # a save that no pointer has reached is unfinished
    ordered_by_name: bool = False  # even where the steps' names follow no one pattern
    has_siblings: bool = False  # the tags beside it are other models of the same step
    is_final: bool = False  # saved once training has ended, and so newer than the numbered steps
    owns_run_folder: bool = False  # it takes whatever lies beside its steps for a step
    extras: tuple[str, ...] = VALUE_HEAD  # trained tensors that are rightly no part of the model
    prefix: str | None = None  # the model, when several sub-modules fit
    wraps: bool = False  # the model is always an attribute of something else
    dtype: DType | None = None  # of the export, whatever training used
    model_output: str | None = None  # where the trainer's other tools expect the result
    adapter_output: str | None = None


NO_TRAINER = Trainer("none", levels_up=0)
# Also TRL, LLaMA-Factory and ms-swift; axolotl and LLaVA keep their configs in the run folder.
HUGGING_FACE = Trainer(
    "Hugging Face Trainer",
    levels_up=1,
    config=(".", ".."),
    adapter=(".", ".."),
    finished="trainer_state.json",
    extras=(*VALUE_HEAD, "value_model.*", "critic_backbone.*"),
    prefix="policy.",
)


def is_trainers_step(folder: Path) -> bool:
    """Whether transformers' Trainer saved it, in whatever format."""
    markers = ("trainer_state.json", "training_args.bin")
    return bool(re.fullmatch(r"checkpoint-\d+", folder.name)) or any(exists(folder / name) for name in markers)


@dataclass(frozen=True)
class Location:
    """One saved state of one model."""

    tag: Path  # the folder with the rank files
    trainer: Trainer
    format: str | None  # its name among `formats.SOURCES`; None for a step whose files are gone or unreadable
    siblings: tuple[str, ...] = ()  # the tags of other models in the same step

    @property
    def step_folder(self) -> Path:
        return (self.tag, *self.tag.parents)[self.trainer.levels_up]

    def folders(self, patterns: tuple[str, ...]) -> list[Path]:
        paths = (self.step_folder / pattern.replace("{tag}", self.tag.name) for pattern in patterns)
        return list(dict.fromkeys(map(normalized, paths)))

    @property
    def home(self) -> Path:
        """The nearest folder above the step in which the trainer leaves other things alone."""
        run = self.step_folder.parent
        return run.parent if self.trainer.owns_run_folder else run

    @property
    def _owns_folder_of_tags(self) -> bool:
        return self.trainer.owns_run_folder and not self.trainer.levels_up

    def _for_this_model(self, folder: Path) -> Path:
        return folder / self.tag.name if self.siblings else folder

    @property
    def default_output(self) -> Path:
        """Where the export goes unless the user says. It outlives the step, except where the trainer expects it."""
        if self.trainer.model_output and not self.siblings:
            return self.step_folder / self.trainer.model_output
        if self._owns_folder_of_tags:  # its neighbour, such as a critic's, has the same tags
            return self.home / DEFAULT_OUTPUT / self.tag.parent.name / self.tag.name
        return self._for_this_model(self.home / DEFAULT_OUTPUT / self.step_folder.name)

    @property
    def output_in_step(self) -> Path | None:
        """Where the default output is also found, by hard links."""
        if self._owns_folder_of_tags:
            return self.tag.parent / DEFAULT_OUTPUT / self.tag.name
        if not self.trainer.levels_up or self.default_output.is_relative_to(self.step_folder):
            return None
        return self._for_this_model(self.step_folder / DEFAULT_OUTPUT)
