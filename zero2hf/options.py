"""Every option, declared once for the command line and for Python, in one record for each part that takes any."""

from __future__ import annotations

import math
import os
import re
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, fields, replace
from decimal import Decimal
from typing import Any, ClassVar

from zero2hf.engine.pool import THREADS
from zero2hf.errors import UsageError
from zero2hf.tensors import BFLOAT16, FLOAT16, FLOAT32, DType
from zero2hf.text import fill, flag_of

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), BFLOAT16),
    **dict.fromkeys(("fp16", "float16", "half"), FLOAT16),
    **dict.fromkeys(("fp32", "float32", "float"), FLOAT32),
}


_CONFLICTS = {
    "best": ("tag",),
    "raw": ("merge_lora", "adapter_only", "no_model_check", "adapter", "adapter_dir", "adapter_dtype"),
    "merge_lora": ("adapter_only", "adapter_dir", "adapter_dtype"),
    "exclude_frozen_parameters": ("base",),
}
_NEEDS = {"revision": ("push_to_hub",), "public": ("push_to_hub",), "base_id": ("push_to_hub", "model_card")}
_MOST_THREADS = 1024


def _dtype(value: object) -> DType | None:
    text = str(value).lower().removeprefix("torch.")
    if text != "auto" and text not in _DTYPES:
        raise ValueError("Use auto, bf16, fp16 or fp32.")
    return _DTYPES.get(text)


def _size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B|B)?", str(value).strip().upper())
    if match:
        power = " KMGT".index(match[2] or " ")
        if nbytes := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power):
            return nbytes
    raise ValueError("Give a size such as 5GB, 500MiB or a number of bytes.")


def _is_count(value: object, least: int) -> bool:
    return isinstance(value, int) and not isinstance(value, bool) and value >= least


def _count(value: Any) -> Any:
    if not _is_count(value, 1):
        raise ValueError("Give a whole number, 1 or more.")
    return value


def require_steps(name: str, value: object) -> None:
    """For an argument that counts steps, and may be left out."""
    if value is not None and not _is_count(value, 1):
        raise UsageError(f"{flag_of(name)} cannot be {value}. Give a number of steps, 1 or more.")


def _threads(value: Any) -> Any:
    return min(_count(value), _MOST_THREADS)


def _stage(value: Any) -> Any:
    if not (_is_count(value, 1) and value <= 3):
        raise ValueError("Give 1, 2 or 3.")
    return value


def _layer_counts(value: Any) -> tuple[int, ...]:
    if not (isinstance(value, Sequence) and value and all(_is_count(number, 0) for number in value)):
        raise ValueError("Give each stage's number of layers.")
    return tuple(value)


def _several(value: Any) -> tuple[str, ...]:
    values = [value] if isinstance(value, (str, os.PathLike)) else value
    return tuple(str(os.fspath(each)) for each in values)


def _coefficients(value: Any) -> tuple[float, ...]:
    with suppress(TypeError, ValueError):
        numbers = tuple(map(float, () if isinstance(value, str) else value))
        if numbers and all(number > 0 for number in numbers) and math.isfinite(sum(numbers)):
            return numbers
    raise ValueError("Give a number above 0 for each source.")


def _name(value: Any) -> str:
    if not (isinstance(value, str) and value.strip()):
        raise ValueError("Give a name, or leave it out.")
    return value


def _hub_id(value: Any) -> str:
    if not re.fullmatch(r"(\w[\w.-]*/)?\w[\w.-]*", fill(_name(value), {"step": 0, "name": 0}), re.ASCII):
        raise ValueError("Give an id on the Hub, such as org/model.")
    return str(value)


def _branch(value: Any) -> str:
    name = fill(_name(value), {"step": 0, "name": 0})
    if re.search(r"[\x00- ~^:?*\[\\{}]|\.\.|//|^(refs/|[-./])|[./]$|^[0-9a-f]{40}$", name):
        raise ValueError("Give the name of a branch. It may hold {step} or {name}.")
    return str(value)


def _prefix(value: str) -> str:
    return value and value.removesuffix(".") + "."


@dataclass(frozen=True)
class Option:
    """The declaration of an option. Its name is that of the field which carries it."""

    commands: tuple[str, ...]  # and functions, that take it
    help: str | None  # None: for Python only
    parse: Callable[[Any], Any]  # raises `ValueError` with the remedy
    shown: str | None  # the default, in words
    argparse: dict[str, Any]

    def value_of(self, name: str, given: Any) -> Any:
        try:
            choices = self.argparse.get("choices")
            if choices and given not in choices:
                raise ValueError(f"Use one of: {', '.join(choices)}.")
            return self.parse(given)
        except ValueError as error:
            spelled = f"'{given}'" if isinstance(given, str) else given
            raise UsageError(f"{flag_of(name)} cannot be {spelled}. {error}") from None


def option(
    commands: str,
    help: str | None,
    default: Any = None,
    parse: Callable[[Any], Any] = lambda value: value,
    shown: str | None = None,
    **argparse: Any,
) -> Any:
    """A field of an options record. A default of `False` makes a flag, and one of `()` a repeatable option."""
    if default is False:
        argparse["action"] = "store_true"
    elif default == ():
        argparse["action"], parse = "append", _several
    elif parse in (_count, _threads, _stage, _layer_counts):
        argparse |= {"type": int, "metavar": "N"}
    return field(default=default, metadata={"option": Option(tuple(commands.split()), help, parse, shown, argparse)})


_EXPORTING = "convert sweep average"
_CONVERTING = f"{_EXPORTING} verify"
_MODELS = f"{_CONVERTING} reshard"
_WRITING = f"{_EXPORTING} reshard strip"
_ALL = f"{_WRITING} verify inspect open_checkpoint"
_ONE_CHECKPOINT = "convert reshard strip verify inspect open_checkpoint"


@dataclass(frozen=True)
class SourceOptions:
    """Which save is read, and which of its weights."""

    TITLE: ClassVar = "source"

    tag: str | None = option(_ONE_CHECKPOINT, "the tag to read", shown="the one in `latest`", aliases=["-t"])
    best: str | None = option(
        "convert reshard verify inspect",
        "of a run, the step with the best METRIC; min: or max: before it says which way",
        parse=_name,
        shown="none",
        metavar="METRIC",
    )
    also: tuple[str, ...] = option(_ONE_CHECKPOINT, "another folder with ranks of the same save", (), metavar="DIR")
    weights: str | None = option(
        f"{_MODELS} open_checkpoint live",
        "the fp32 masters or the 16-bit copy",
        shown="masters",
        choices=("masters", "module"),
    )
    exported_adapter: str | None = None  # where an export's adapter lies, if not in it


@dataclass(frozen=True)
class ModelOptions:
    """Which model the tensors are, and what is made of them."""

    TITLE: ClassVar = "model"

    config: str | None = option(
        f"{_MODELS} open_checkpoint",
        "where config.json and the tokenizer are",
        parse=os.fspath,
        shown="near the checkpoint",
        metavar="PATH_OR_ID",
    )
    base: str | None = option(
        _MODELS,
        "the same, and the source of frozen weights",
        parse=os.fspath,
        shown="the base that an adapter names",
        metavar="PATH_OR_ID",
        aliases=["--hf-dir"],
    )
    dtype: DType | None = option(
        f"{_EXPORTING} reshard open_checkpoint live", "auto, bf16, fp16 or fp32", parse=_dtype, shown="auto, as trained"
    )
    prefix: str | None = option(
        f"{_MODELS} live", "which sub-module is the model", parse=_prefix, shown="detected", metavar="P"
    )
    extra: tuple[str, ...] = option(
        f"{_EXPORTING} reshard live", "trained tensors that are no part of the model", (), metavar="PATTERN"
    )
    family: str | None = option(
        f"{_MODELS} live",
        "Megatron: the model's family, or a JSON table for it",
        parse=os.fspath,
        shown="detected",
        metavar="NAME_OR_FILE",
    )
    vocab_size: int | None = option(
        f"{_MODELS} live", "Megatron: the number of tokens, without padding", parse=_count, shown="the config's"
    )
    accept_difference: tuple[str, ...] = option(
        f"{_MODELS} live", "Megatron: go on although the two libraries differ in this setting", (), metavar="NAME"
    )
    no_model_check: bool = option(
        _CONVERTING, "keep the training names, for a class that transformers lacks or knows differently", False
    )
    trust_remote_code: bool = option(_CONVERTING, "run the model's own code files, to check the tensors", False)
    imports: tuple[str, ...] = option(f"{_MODELS} live", "a module that defines the model", (), metavar="MODULE")
    raw: bool = option(_EXPORTING, "no model: the state dict under its training names", False)
    exclude_frozen_parameters: bool = option("convert sweep", "only what was trained; implies --raw", False)
    allow_nonfinite: bool = option(f"{_MODELS} live", "accept NaN, infinity and a step that has diverged", False)

    merge_lora: bool = option(f"{_EXPORTING} reshard", "one plain model with the adapter merged in", False)
    adapter_only: bool = option("convert sweep", "the adapter without the model", False)
    adapter: str | None = option(
        f"{_CONVERTING} live", "only this one of several adapters", shown="all", metavar="NAME"
    )
    adapter_config: str | None = option(
        _CONVERTING, "adapter_config.json or its folder", parse=os.fspath, shown="near the checkpoint", metavar="PATH"
    )
    adapter_dtype: DType | None = option(
        "convert sweep", "of the adapter's tensors", parse=_dtype, shown="as PEFT saves them", metavar="DTYPE"
    )
    coefficients: tuple[float, ...] | None = option(
        "average", "how much each source counts", parse=_coefficients, shown="equally", metavar="C", nargs="+"
    )
    needs_model: bool = False  # set by a command that has no use for an adapter alone
    is_converted: bool = False  # set by `convert`, which writes a whole folder


@dataclass(frozen=True)
class OutputOptions:
    """The files of an export."""

    TITLE: ClassVar = "output"

    max_shard_size: int = option(f"{_EXPORTING} reshard", "of a weights file", 5 * 10**9, _size, "5GB", metavar="SIZE")
    format: str = option(
        _EXPORTING, "of the weights files", "safetensors", shown="safetensors", choices=("safetensors", "bin")
    )
    adapter_dir: str | None = option(
        "convert verify", "the adapter's folder", parse=os.fspath, shown="adapter/ in the model's", metavar="DIR"
    )


@dataclass(frozen=True)
class HubOptions:
    """Where an export is pushed, and its model card."""

    TITLE: ClassVar = "Hugging Face Hub"

    push_to_hub: str | None = option(
        _EXPORTING, "upload the export, in one commit", parse=_hub_id, shown="no upload", metavar="REPO"
    )
    revision: str = option(_EXPORTING, "the branch, which may hold {step}", "main", _branch, "main", metavar="BRANCH")
    public: bool = option(_EXPORTING, "make a new repository public instead of private", False)
    model_card: bool = option(_EXPORTING, "write a README.md into the export too, as a push does", False)
    base_id: str | None = option(
        _EXPORTING, "the base model's id on the Hub", parse=_hub_id, shown="as training named it", metavar="ID"
    )


@dataclass(frozen=True)
class LayoutRequest:
    """The layout that `reshard` is asked for. `None` leaves a choice to the source."""

    TITLE: ClassVar = "layout (each defaults to a Megatron source's)"

    format: str | None = option(
        "reshard",
        "torch_dist, torch, modelscope, vllm or zero",
        shown="torch_dist; zero with --world-size",
        metavar="F",
    )
    world_size: int | None = option("reshard", "zero: the number of GPUs to resume on", parse=_count, shown="as saved")
    stage: int | None = option("reshard", "zero: the stage to resume at", parse=_stage, shown="as saved")
    deepspeed_config: str | None = option(
        "reshard", "zero: the JSON config to resume with", parse=os.fspath, shown="the saved one", metavar="FILE"
    )
    layer_spec: str | None = option("reshard", "whose names the layers get", shown="te", choices=("te", "local"))
    tp: int | None = option("reshard live", "tensor-parallel size", parse=_count, shown="1")
    pp: int | None = option("reshard live", "pipeline-parallel size", parse=_count, shown="1")
    ep: int | None = option("reshard live", "expert-parallel size", parse=_count, shown="1")
    etp: int | None = option("reshard", "tensor-parallel size of the experts", parse=_count, shown="as --tp")
    experts: str | None = option(
        "reshard",
        "for --moe-grouped-gemm, or not",
        shown="grouped in te's rank files",
        choices=("grouped", "sequential"),
    )
    vpp: int | None = option("reshard", "virtual stages on each pipeline rank", parse=_count, shown="1")
    num_layers_per_pp_rank: Sequence[int] | None = option(
        "reshard live", "the layers of each stage", parse=_layer_counts, shown="equal stages", nargs="+"
    )
    padded_vocab_size: int | None = option("reshard", "rows of the embedding", parse=_count, shown="as Megatron pads")

    @property
    def resumes_zero(self) -> bool:
        """Whether it asks for a ZeRO checkpoint, by name or by an option that no other format has."""
        return self.format == "zero" or any((self.world_size, self.stage, self.deepspeed_config))

    def allow_only(self, file_format: str, *names: str) -> None:
        """Refuse what a format has no use for. A size of 1 asks for nothing, so every format takes it."""
        for name in (each.name for each in fields(self) if each.name not in ("format", *names)):
            if getattr(self, name) not in (None, 1):
                raise UsageError(f"{flag_of(name)} does not apply to the {file_format} format. Leave it out.")


@dataclass(frozen=True)
class GeneralOptions:
    """How a command runs."""

    TITLE: ClassVar = "general"

    dry_run: bool = option(_WRITING, "check and plan everything, but write nothing", False)
    force: bool = option(_WRITING, "go ahead where something would be lost", False)
    distributed: bool = option("convert reshard", "share the work among the processes of torchrun or srun", False)
    num_proc: int = option(_ALL, "the most threads that stream", THREADS, _threads, str(THREADS))
    quiet: bool = option(f"{_ALL} live", "print only warnings and errors", False)
    progress: bool = option(_ALL, None, False)
    bucket_size: int = option("live", None, 64 * 2**20, _size)  # the most that a process sends or receives at once
    same_run: bool = False  # the caller knows that what it exported there before is of this run

    @property
    def shows_progress(self) -> bool:
        return self.progress and not self.quiet


RECORDS: tuple[Any, ...] = (SourceOptions, ModelOptions, OutputOptions, HubOptions, LayoutRequest, GeneralOptions)


def declared(record: type, command: str) -> Iterator[tuple[str, Option]]:
    """The options of a record that a command takes."""
    for each in fields(record):
        if "option" in each.metadata and command in each.metadata["option"].commands:
            yield each.name, each.metadata["option"]


@dataclass(frozen=True)
class Options:
    """All that a command was given. It hands each part its own record."""

    source: SourceOptions
    model: ModelOptions
    output: OutputOptions
    hub: HubOptions
    layout: LayoutRequest
    general: GeneralOptions

    @staticmethod
    def parse(command: str, given: Mapping[str, Any]) -> Options:
        values = {name: value for name, value in given.items() if value is not None}
        if "hf_dir" in values:
            values.setdefault("base", values.pop("hf_dir"))
        if "safe_serialization" in values:
            values.setdefault("format", "safetensors" if values.pop("safe_serialization") else "bin")
        known = {name: each for record in RECORDS for name, each in declared(record, command)}
        if unknown := sorted(values.keys() - known.keys()):
            raise UsageError(f"There is no option '{unknown[0]}' here. Use one of: {', '.join(sorted(known))}.")
        values = {name: known[name].value_of(name, value) for name, value in values.items()}
        if values.get("exclude_frozen_parameters"):
            values["raw"] = True
        for name, others in _CONFLICTS.items():
            if values.get(name) and (other := next(filter(values.get, others), None)):
                raise UsageError(f"{flag_of(name)} and {flag_of(other)} do not go together. Leave one out.")

        for name, needed in _NEEDS.items():
            if values.get(name) and not any(map(values.get, needed)):
                raise UsageError(f"{flag_of(name)} is for {flag_of(needed[0])}. Give both, or leave it out.")

        def filled(record: type[Any]) -> Any:
            return record(**{name: values[name] for name, _ in declared(record, command) if name in values})

        return Options(*map(filled, RECORDS))

    def changed(self, **changes: Any) -> Options:
        """A copy with other values, in whichever records have them."""
        records = {}
        for name, record in vars(self).items():
            records[name] = replace(record, **{key: value for key, value in changes.items() if hasattr(record, key)})
        return Options(**records)
