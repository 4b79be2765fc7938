"""What the commands return. A format fills in what it knows, and the pipeline the rest."""

from __future__ import annotations

from dataclasses import dataclass, field
from pathlib import Path
from typing import Literal

ANY_FOLDER = "{folder}"


@dataclass(frozen=True, kw_only=True)
class Outcome:
    """What every command that writes reports."""

    status: str
    seconds: float = 0.0
    notes: tuple[str, ...] = ()
    warnings: tuple[str, ...] = ()


@dataclass(frozen=True)
class Push:
    """What became of an export on the Hub."""

    status: Literal["pushed", "already pushed", "dry run"]
    repository: str
    revision: str
    private: bool
    commit: str | None = None
    url: str | None = None

    def __str__(self) -> str:
        done = "would be pushed" if self.status == "dry run" else self.status
        return f"{done} to {self.repository}@{self.revision} ({'private' if self.private else 'public'})"


@dataclass(frozen=True, kw_only=True)
class Exported(Outcome):
    """What the commands that write a Hugging Face folder report."""

    checkpoint: Path
    step: int | None
    model_dir: Path | None
    adapter_dir: Path | None
    model_class: str | None
    """`None` where no class of transformers vouches for the names."""
    adapters: tuple[str, ...]
    dtype: str
    tensors: int
    files: dict[Path, int]
    """Each file of weights, and its size."""
    mapping: dict[str, str]
    """For Megatron, each tensor written and the one that it comes from."""
    extra_file: Path | None
    extra_tensors: tuple[str, ...]
    load_with: str
    """A line of Python that loads the result."""
    push: Push | None = None
    load_from_anywhere: str = field(default="", repr=False)  # the same line, with `ANY_FOLDER` for the export's


@dataclass(frozen=True, kw_only=True)
class Conversion(Exported):
    """What `convert` did, or with `dry_run` would do."""

    status: Literal["converted", "already converted", "dry run"] = "converted"


@dataclass(frozen=True, kw_only=True)
class Averaging(Exported):
    """What `average` did, or with `dry_run` would do. Its `checkpoint` is the last source."""

    status: Literal["averaged", "already averaged", "dry run"]
    sources: tuple[Path, ...]
    coefficients: tuple[float, ...]
    """Scaled to add up to 1."""


@dataclass(frozen=True, kw_only=True)
class Resharding(Outcome):
    """What `reshard` did, or with `dry_run` would do."""

    status: Literal["resharded", "already resharded", "dry run"] = "resharded"
    source: Path
    output_dir: Path
    format: str
    family: str | None
    """`None` where a Megatron checkpoint was resharded without one."""
    dtype: str
    tp: int
    pp: int
    ep: int
    files: dict[Path, int]
    """Each file but Megatron's tracker, and its size."""
    mapping: dict[str, tuple[str, ...]]
    """Each tensor written, and the Hugging Face tensors that it is made of, if a family says so."""
    megatron_args: tuple[str, ...] = ()
    """For Megatron's formats, the command-line arguments with which Megatron-LM builds this model and loads it."""
    etp: int = 1
    vpp: int = 1
    layers_per_stage: tuple[int, ...] = ()
    """In the order of the layers: the first virtual stage of every rank, then the second."""
    iteration: int | None = None
    vllm_command: str | None = None
    """For `vllm`, a shell command that serves the result."""
    world_size: int | None = None
    """For `zero`, as are the rest: how many processes resume."""
    stage: int | None = None
    global_batch: int | None = None
    """The samples of one optimizer step in the run so far."""
    micro_batch: int | None = None
    """With `accumulation`, what keeps `global_batch`. `None` where nothing does."""
    accumulation: int | None = None


@dataclass(frozen=True, kw_only=True)
class Stripping(Outcome):
    """What `strip` did, or with `dry_run` would do."""

    status: Literal["stripped", "already stripped", "dry run"] = "stripped"
    checkpoint: Path
    output_dir: Path | None
    """`None` in place."""
    bytes_before: int
    """Of the files with weights or optimizer state; likewise `bytes_after`."""
    bytes_after: int


@dataclass(frozen=True)
class TensorInfo:
    name: str
    shape: tuple[int, ...] | None
    """`None` where the checkpoint names a tensor but left it out."""
    dtype: str
    role: str | None = None
    """trained, frozen or buffer"""
    tied_to: str | None = None


@dataclass(frozen=True)
class BestStep:
    path: Path
    step: int | None
    metric: str
    value: float
    lowest: bool
    """Whether lower is better."""
    export: Path | None
    passed_over: str | None = None
    """Says which step logged a better value, if that one is gone, unfinished or was never saved."""


@dataclass(frozen=True)
class Inspection:
    """What `inspect` found. What does not apply, or cannot be told, is `None` or empty."""

    kind: Literal["checkpoint", "export", "run"]
    path: Path
    ok: bool = True
    """Whether it is whole, as far as metadata shows; `problems` says why not."""
    trainer: str | None = None
    format: str | None = None
    release: str | None = None
    stage: int | None = None
    ranks: int | None = None
    parallelism: dict[str, int] = field(default_factory=dict)
    """Of Megatron: the sizes tp, pp and ep."""
    step: int | None = None
    tags: tuple[str, ...] = ()
    finished: bool | None = None
    """By the trainer's marker files."""
    precision: str | None = None
    model_class: str | None = None
    trained_parameters: int | None = None
    frozen_parameters: int | None = None
    base_left_out: bool | None = None
    adapters: tuple[str, ...] = ()
    sizes: dict[str, int] = field(default_factory=dict)
    """Bytes by use: masters, moments and copies; of an export, weights."""
    output_bytes: int | None = None
    export: Path | None = None
    """The default output folder, if it holds an export that was finished. `verify` tells whether it is whole."""
    problems: tuple[str, ...] = ()
    hollow: tuple[Path, ...] = ()
    next_command: str | None = None
    tensors: tuple[TensorInfo, ...] = ()
    steps: tuple[Inspection, ...] = ()
    metrics: dict[str, float] = field(default_factory=dict)
    """What the Trainer logged: training's as last logged, and an evaluation only if it was of this very step."""
    diverged: str | None = None
    """How the log shows it. A run has diverged if its newest step has."""
    best: BestStep | None = None
    curves: dict[str, dict[int, float]] = field(default_factory=dict)
    """Of a run: every logged value, by metric and step."""
