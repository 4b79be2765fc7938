"""What `reshard` is asked for, and what each format makes of that."""

from __future__ import annotations

from collections.abc import Mapping
from dataclasses import dataclass, field

from zero2hf.containers.layout import FileLayout
from zero2hf.core.parallel import Layout
from zero2hf.tensors import DType

FORMATS = ("torch_dist", "torch", "modelscope", "vllm")


@dataclass(frozen=True)
class Plan:
    """All paths are relative to the output folder."""

    format: str
    family: str | None
    dtype: DType
    layout: Layout
    layers_per_stage: tuple[int, ...]  # in the order of the layers, virtual stages included
    files: Mapping[str, FileLayout]
    entry: str  # the file without which no loader takes the folder for a checkpoint
    folder: str | None = None  # holds nothing but files of the plan, and is replaced as a whole
    stale: tuple[str, ...] = ()  # glob patterns for the files of an earlier output, which must go
    rivals: tuple[str, ...] = ()  # and for those that stay, but which loaders would no longer find
    mapping: Mapping[str, tuple[str, ...]] = field(default_factory=dict)  # each tensor, and what it is made of
    load_args: tuple[str, ...] = ()  # for Megatron-LM, or for `vllm serve`
    load_env: Mapping[str, str] = field(default_factory=dict)
    etp: int = 1
    iteration: int | None = None
