"""What `reshard` is asked for, and what each format makes of that."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field, fields

from zero2hf.containers.layout import FileLayout
from zero2hf.errors import UsageError
from zero2hf.formats.megatron.folders import Layout
from zero2hf.tensors import DType
from zero2hf.text import flag_of

FORMATS = ("torch_dist", "torch", "modelscope", "vllm")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


@dataclass(frozen=True)
class LayoutRequest:
    """`None` leaves a choice to the source."""

    format: str | None = None
    layer_spec: str | None = None
    tp: int | None = None
    pp: int | None = None
    ep: int | None = None
    etp: int | None = None
    vpp: int | None = None
    num_layers_per_pp_rank: Sequence[int] | None = None
    padded_vocab_size: int | None = None

    def __post_init__(self) -> None:
        if self.format not in (None, *FORMATS):
            raise UsageError(f"--format cannot be '{self.format}'. Use one of: {', '.join(FORMATS)}.")
        if self.layer_spec not in (None, "te", "local"):
            raise UsageError(f"--layer-spec cannot be '{self.layer_spec}'. Use te or local.")
        for name in ("tp", "pp", "ep", "etp", "vpp", "padded_vocab_size"):
            if (size := getattr(self, name)) is not None and not _is_count(size, 1):
                raise UsageError(f"{flag_of(name)} cannot be {size}. Give a whole number, 1 or more.")
        counts = self.num_layers_per_pp_rank
        if counts is not None and not (
            isinstance(counts, Sequence) and counts and all(_is_count(n, 0) for n in counts)
        ):
            raise UsageError(f"--num-layers-per-pp-rank cannot be {counts}. Give each stage's number of layers.")

    def allow_only(self, file_format: str, *names: str) -> None:
        """A size of 1 asks for nothing, so every format takes it."""
        for name in (each.name for each in fields(self) if each.name not in ("format", *names)):
            if getattr(self, name) not in (None, 1):
                raise UsageError(f"{flag_of(name)} does not apply to the {file_format} format. Leave it out.")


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
