"""What DeepSpeed's config says about the place of each element in the ranks' flat tensors."""

from __future__ import annotations

import math
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from typing import Any, TypeVar

from zero2hf.containers.pickles.records import as_mapping, is_mapping, scalar
from zero2hf.formats.deepspeed.read.partitions import striped_length
from zero2hf.tensors import DType, Shape

Item = TypeVar("Item")

_SUB_GROUP_SIZE = 10**9
_ALIGNMENT_BYTES = 16
_FIRST_WITH_ROUND_ROBIN_AT_STAGE_1 = (0, 13, 0)


def round_robin(items: Sequence[Item], ranks: int) -> list[Item]:
    """The order that `round_robin_gradients` gives a group."""
    return [item for first in range(min(ranks, len(items))) for item in items[first::ranks]]


@dataclass(frozen=True)
class Config:
    """DeepSpeed's config, from a pickle or from JSON. As for DeepSpeed, "auto" stands for the default."""

    entries: Mapping[Any, Any]
    release: tuple[int, ...]

    def section(self, key: str) -> dict[Any, Any]:
        return as_mapping(value) if is_mapping(value := self.entries.get(key)) else {}

    def get(self, *path: str) -> Any:
        value: Any = self.entries
        for key in path:
            value = as_mapping(value).get(key) if is_mapping(value) else None
        return None if value == "auto" else value

    def is_on(self, *path: str) -> bool:
        return str(scalar(self.get(*path))).lower() in ("true", "1", "yes", "on")

    def number(self, *path: str) -> int | None:
        try:
            return int(float(str(scalar(self.get(*path)))))
        except (ValueError, OverflowError):
            return None

    @property
    def offload_device(self) -> Any:
        device = self.get("zero_optimization", "offload_optimizer", "device")
        return device or ("cpu" if self.is_on("zero_optimization", "cpu_offload") else "none")

    def has_bf16_optimizer(self, stage: int) -> bool:
        """Whether BF16_Optimizer runs in place of ZeRO's own. It neither reorders nor aligns."""
        in_bf16 = self.is_on("bf16", "enabled") or self.is_on("bfloat16", "enabled")
        accumulates_in_fp32 = self.get("data_types", "grad_accum_dtype") == "fp32"
        return stage == 1 and in_bf16 and accumulates_in_fp32 and self.offload_device == "none"

    def is_round_robin(self, stage: int) -> bool:
        applies = stage == 2 or (stage == 1 and self.release >= _FIRST_WITH_ROUND_ROBIN_AT_STAGE_1)
        wanted = self.is_on("zero_optimization", "round_robin_gradients")
        return applies and wanted and not self.has_bf16_optimizer(stage)

    def paddings(self, shapes: Mapping[str, Shape], stage: int, dtype: DType) -> list[int]:
        """Below stage 3, the unused elements after each parameter of a group."""
        aligns = self.is_on("zero_optimization", "parameter_alignment") and not self.has_bf16_optimizer(stage)
        step = _ALIGNMENT_BYTES // dtype.itemsize if aligns else 1
        return [*(-math.prod(shape) % step for shape in list(shapes.values())[:-1]), 0]

    @property
    def sub_group_size(self) -> int:
        size = self.number("zero_optimization", "sub_group_size")
        return _SUB_GROUP_SIZE if size is None else size

    def sub_groups(
        self, shapes: Mapping[str, Shape], dtypes: Mapping[str, DType], ranks: int
    ) -> Iterator[dict[str, Shape]]:
        """At stage 3, the parameters in each flat tensor of a group. Each has one dtype, and ends once it is full."""
        size = self.sub_group_size
        for dtype in sorted({dtypes[name] for name in shapes}, key=str):
            sub_group: dict[str, Shape] = {}
            length = 0
            for name in (name for name in shapes if dtypes[name] == dtype):
                sub_group[name] = shapes[name]
                length += striped_length({name: shapes[name]}, ranks)
                if length >= size:
                    yield sub_group
                    sub_group, length = {}, 0
            if sub_group:
                yield sub_group

    def holders(self, ranks: int, expert_ranks: int) -> list[range]:
        """For each expert rank, the data-parallel ranks over which its experts are partitioned."""
        count = ranks // expert_ranks
        if self.is_on("use_data_before_expert_parallelism"):
            return [range(each * count, (each + 1) * count) for each in range(expert_ranks)]
        return [range(each, ranks, expert_ranks) for each in range(expert_ranks)]
