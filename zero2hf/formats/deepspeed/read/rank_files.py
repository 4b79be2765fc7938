"""The names of DeepSpeed's files, and which of them a tag holds."""

from __future__ import annotations

import math
import re
from collections.abc import Iterable, Sequence
from dataclasses import dataclass, replace
from enum import Enum
from pathlib import Path
from typing import NamedTuple

from zero2hf import limits
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import is_dir, list_folder, real_path
from zero2hf.text import ranges, some

UNIVERSAL_FOLDER = "zero"


class FileKind(Enum):
    """The names of the files. `rank` is data-parallel, `mp_rank` counts tensor and pipeline ranks."""

    MODEL = r"mp_rank_(?P<mp_rank>\d+)_model_states"
    RANK_MODEL = r"zero_pp_rank_(?P<rank>\d+)_mp_rank_(?P<mp_rank>\d+)_model_states"
    OPTIMIZER = r"(?:bf16_)?zero_pp_rank_(?P<rank>\d+)_mp_rank_(?P<mp_rank>\d+)_?optim_states"
    EXPERT = r"(?:layer_(?P<layer>\d+)_)?expert_(?P<expert>\d+)_mp_rank_(?P<mp_rank>\d+)_model_states"
    EXPERT_OPTIMIZER = r"expp_rank_(?P<rank>\d+)_mp_rank_(?P<mp_rank>\d+)_optim_states"
    LAYER = r"layer_(?P<layer>\d+)(?:-model_(?P<mp_rank>\d+))?-model_states"


_BY_RANK = (FileKind.RANK_MODEL, FileKind.OPTIMIZER, FileKind.EXPERT_OPTIMIZER)


class Slot(NamedTuple):
    """Which of a tag's files one is."""

    kind: FileKind
    mp_rank: int = 0
    rank: int = 0
    layer: int = 0
    expert: int = 0


def slot_of(stem: str) -> Slot | None:
    """The slot that a file's name, less `.pt`, stands for."""
    for kind in FileKind:
        if len(stem) < 256 and (match := re.fullmatch(kind.value, stem, re.ASCII)):
            return Slot(kind, **{key: int(text) for key, text in match.groupdict().items() if text})
    return None


def rank_file_kind(name: str) -> FileKind | None:
    slot = slot_of(name.removesuffix(".pt")) if name.endswith(".pt") else None
    return slot.kind if slot else None


def is_tag_folder(folder: Path) -> bool:
    return is_dir(folder) and any(map(rank_file_kind, list_folder(folder)))


def _is_ulysses(found: Sequence[tuple[Slot, Path]]) -> bool:
    """Whether `mp_rank` in the names is the sequence-parallel rank, as under Ulysses in DeepSpeed 0.18 and 0.19.

    It is then the data-parallel rank modulo some size, and the model is not split.
    """
    numbered = [slot for slot, _ in found if slot.kind in _BY_RANK]
    models = [path.parent for slot, path in found if slot.kind is FileKind.MODEL]
    largest = max((slot.mp_rank for slot in numbered), default=0)
    size = math.gcd(*(slot.rank - slot.mp_rank for slot in numbered))  # 0 if there is one sequence-parallel group
    return largest > 0 and not 0 < size <= largest and len(set(models)) == len(models)


@dataclass(frozen=True)
class RankFiles:
    """The files of one tag by their names alone, from its folder and those of other nodes."""

    folders: Sequence[Path]
    paths: dict[Slot, list[Path]]  # several where folders overlap
    ulysses: bool = False  # every slot's `mp_rank` is then 0, whatever its file's name says

    @staticmethod
    def find(folders: Iterable[Path]) -> RankFiles:
        distinct = list({real_path(folder): folder for folder in folders}.values())
        found = [
            (slot, folder / name)
            for folder in distinct
            for name in list_folder(folder)
            if name.endswith(".pt") and (slot := slot_of(name.removesuffix(".pt")))
        ]
        ulysses = _is_ulysses(found)
        paths: dict[Slot, list[Path]] = {}
        for slot, path in found:
            copies = paths.setdefault(slot._replace(mp_rank=0) if ulysses else slot, [])
            if copies and copies[-1].parent == path.parent:
                raise CheckpointError(
                    f"{path} and {copies[-1].name} are the same rank of two different saves. "
                    "Move the files of the older save away."
                )
            copies.append(path)
        order = sorted(paths, key=lambda slot: (slot.kind.name, slot[1:]))
        return RankFiles(distinct, {slot: paths[slot] for slot in order}, ulysses)

    def without(self, kind: FileKind) -> RankFiles:
        return replace(self, paths={slot: paths for slot, paths in self.paths.items() if slot.kind is not kind})

    def slots(self, kind: FileKind, mp_rank: int | None = None) -> list[Slot]:
        return [slot for slot in self.paths if slot.kind is kind and mp_rank in (None, slot.mp_rank)]

    def require(self, kind: FileKind, mp_rank: int, count: int) -> list[Slot]:
        """The files of ranks 0 to `count - 1`, and no others."""
        if not 0 < count <= limits.RANKS:
            raise CheckpointError(
                f"{self.folders[0]} claims {count:,} ranks, outside the limit of 1 to {limits.RANKS:,}. "
                "Check that it is an undamaged DeepSpeed checkpoint."
            )
        present = self.slots(kind, mp_rank)
        if surplus := [self.paths[slot][0] for slot in present if slot.rank >= count]:
            raise CheckpointError(
                f"{some(surplus)} cannot belong to this save, which has {count} ranks. It may be left from "
                "an earlier save under the same tag: move it away."
            )
        if absent := sorted(set(range(count)) - {slot.rank for slot in present}):
            plural = "s" if len(absent) > 1 else ""
            raise self.missing(
                f"rank{plural} {ranges(absent)} of {count}: {some(self._name(kind, mp_rank, rank) for rank in absent)}"
            )
        return present

    def missing(self, what: str) -> CheckpointError:
        return CheckpointError(
            f"{self.folders[0]} lacks {what}. Restore what is missing; if it lies on other nodes' disks, "
            "add their folders with --also."
        )

    def _name(self, kind: FileKind, mp_rank: int, rank: int) -> str:
        if kind is FileKind.MODEL:
            return f"mp_rank_{mp_rank:02}_model_states.pt"
        stem = f"zero_pp_rank_{rank}_mp_rank_" + ("*" if self.ulysses else f"{mp_rank:02}")
        if kind is FileKind.RANK_MODEL:
            return f"{stem}_model_states.pt"
        in_bf16 = any(self.paths[slot][0].name.startswith("bf16_") for slot in self.slots(kind))
        return f"{'bf16_' if in_bf16 else ''}{stem}_optim_states.pt"
