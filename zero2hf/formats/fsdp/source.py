"""FSDP's checkpoints as a source. Every run asks it about folders, so the readers are imported only when needed."""

from __future__ import annotations

import re
from collections import Counter
from dataclasses import replace
from functools import cached_property
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.containers import dcp
from zero2hf.core.location import Trainer
from zero2hf.core.model import Document, Model
from zero2hf.core.results import Inspection
from zero2hf.errors import UsageError
from zero2hf.filesystems.files import damaged, is_file, matching, read_json, read_line, source_file
from zero2hf.formats.base import Source
from zero2hf.formats.fsdp import folders
from zero2hf.models.hints import Hints, read_hints
from zero2hf.options import ModelOptions
from zero2hf.tensors import Storage

if TYPE_CHECKING:
    from zero2hf.formats.fsdp.reader import FsdpCheckpoint, FsdpReader


class FsdpSource(Source["FsdpCheckpoint"]):
    """One model's folder, with those of other nodes, or one file."""

    pointers = (folders.VERL_TRACKER,)

    @classmethod
    def detect(cls, folder: Path) -> bool:
        return folders.holds_save(folder)

    @classmethod
    def detect_file(cls, path: Path) -> bool:
        return folders.is_state_dict_file(path)

    @classmethod
    def trainer_of(cls, folder: Path) -> Trainer:
        return folders.trainer_of(folder)

    @classmethod
    def is_part(cls, path: Path) -> bool:
        return folders.is_weights_name(path.name)

    @classmethod
    def pointed_at(cls, pointer: Path) -> str | None:
        """verl's tracker is named like Megatron's."""
        if matching(pointer.parent, ["iter_*", "release"]) or not matching(pointer.parent, ["global_step_*"]):
            return None
        if not re.fullmatch(r"[0-9]{1,18}", text := read_line(pointer)):
            raise damaged(pointer, "it holds no step")
        return f"global_step_{int(text)}"

    @classmethod
    def stored_step(cls, folder: Path) -> int | None:
        return folders.stored_step(folder)

    def shared_folders(self) -> list[Path]:
        return [self.location.tag, *map(Path, self.options.also)]

    def holds_first_rank(self) -> bool:
        listing = self.reader.listing
        return dcp.NAME in listing.paths or not listing.named(folders.DISTCP)

    @cached_property
    def reader(self) -> FsdpReader:
        from zero2hf.formats.fsdp.reader import FsdpReader

        return FsdpReader(self.location, self.shared_folders()[1:], self.threads)

    @cached_property
    def hints(self) -> Hints:
        hints, path = read_hints(self.location, {}), self.location.tag / "lora_train_meta.json"
        settings = read_json(path) if is_file(path) else {}
        # verl writes 0 for what it does not know.
        if not all(isinstance(settings.get(key), (int, float)) and settings[key] > 0 for key in ("r", "lora_alpha")):
            return hints
        known: Document = {key: settings[key] for key in ("r", "lora_alpha", "task_type") if key in settings}
        return replace(hints, lora={"peft_type": "LORA", **known})

    def read(self) -> FsdpCheckpoint:
        return self.reader.read()

    def check_structure(self) -> None:
        self.reader.require_last_shard(self.checkpoint, self.model_options)

    def compare_copies(self) -> None:
        self.checkpoint.contents.compare_replicas()

    def other_storages(self) -> list[Storage]:
        return self.reader.other_storages(self.checkpoint)

    def holds_optimizer(self) -> bool:
        return bool(self.reader.optimizer_files.paths or self.checkpoint.contents.sizes["optimizer"])

    def to_model(self, options: ModelOptions) -> Model:
        if self.options.weights == "module":
            raise UsageError("FSDP saves one copy of the weights. Leave out --weights, and give --dtype to round them.")
        self.reader.require_last_shard(self.checkpoint, options)
        if options.raw:
            return self.build(self.checkpoint, options)
        return self.build(self.reader.for_model(self.checkpoint, self.hints, options, self.notes), options)

    def likely_model(self) -> Model | None:
        return super().likely_model() if self.checkpoint.has_model_names else None

    def describe(self, report: Inspection) -> tuple[Inspection, list[str]]:
        contents = self.checkpoint.contents
        sizes = contents.sizes + Counter(
            optimizer=sum(source_file(path).size for path in self.reader.optimizer_files.paths)
        )
        report = report if self.checkpoint.has_model_names else replace(report, trainer="torchtitan")
        return super().describe(replace(report, format=contents.format.value, ranks=contents.ranks, sizes=dict(sizes)))
