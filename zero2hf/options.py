"""The options of a conversion, checked once for the command line and for Python."""

from __future__ import annotations

import os
import re
from collections.abc import Collection, Mapping
from dataclasses import dataclass, fields
from decimal import Decimal
from typing import Any

from zero2hf.engine.pool import default_threads
from zero2hf.errors import UsageError
from zero2hf.tensors import BFLOAT16, FLOAT16, FLOAT32, DType
from zero2hf.text import flag_of

_DTYPES = {
    **dict.fromkeys(("bf16", "bfloat16"), BFLOAT16),
    **dict.fromkeys(("fp16", "float16", "half"), FLOAT16),
    **dict.fromkeys(("fp32", "float32", "float"), FLOAT32),
}
_CONFLICTS = {
    "raw": ("merge_lora", "adapter_only", "no_model_check", "adapter", "adapter_dir", "adapter_dtype"),
    "merge_lora": ("adapter_only", "adapter_dir", "adapter_dtype"),
    "exclude_frozen_parameters": ("base",),
}
_MOST_THREADS = 1024


def parse_dtype(name: str, value: object) -> DType | None:
    text = str(value).lower().removeprefix("torch.")
    if value is not None and text != "auto" and text not in _DTYPES:
        raise UsageError(f"{flag_of(name)} cannot be '{value}'. Use auto, bf16, fp16 or fp32.")
    return _DTYPES.get(text)


def _parse_size(value: object) -> int:
    match = re.fullmatch(r"(\d+(?:\.\d+)?) *(?:([KMGT])(I?)B|B)?", str(value).strip().upper())
    if match:
        power = " KMGT".index(match[2] or " ")
        if nbytes := int(Decimal(match[1]) * (1024 if match[3] else 1000) ** power):
            return nbytes
    raise UsageError(f"--max-shard-size cannot be '{value}'. Give a size such as 5GB, 500MiB or a number of bytes.")


def parse_threads(value: object) -> int:
    if value is None:
        return default_threads()
    if not isinstance(value, int) or value < 1:
        raise UsageError(f"--num-proc cannot be {value}. Give a number of threads, 1 or more.")
    return min(value, _MOST_THREADS)


def parse_many(value: Any) -> tuple[str, ...]:
    several = [value] if isinstance(value, (str, os.PathLike)) else value or ()
    return tuple(os.fspath(item) for item in several)


@dataclass(frozen=True)
class Options:
    """Each field is the long option of the same name; docs/commands.md describes them."""

    dtype: DType | None = None
    adapter_dtype: DType | None = None
    max_shard_size: int = 5 * 10**9
    format: str = "safetensors"
    tag: str | None = None
    also: tuple[str, ...] = ()
    weights: str | None = None
    config: str | None = None
    base: str | None = None
    family: str | None = None
    vocab_size: int | None = None
    adapter_config: str | None = None
    adapter_dir: str | None = None
    adapter: str | None = None
    adapter_only: bool = False
    merge_lora: bool = False
    raw: bool = False
    no_model_check: bool = False
    exclude_frozen_parameters: bool = False
    prefix: str | None = None
    extra: tuple[str, ...] = ()
    allow_nonfinite: bool = False
    trust_remote_code: bool = False
    imports: tuple[str, ...] = ()
    num_proc: int = 1
    distributed: bool = False
    dry_run: bool = False
    force: bool = False
    quiet: bool = False
    progress: bool = False

    @property
    def shows_progress(self) -> bool:
        return self.progress and not self.quiet

    @staticmethod
    def parse(given: Mapping[str, Any], allowed: Collection[str] | None = None) -> Options:
        values = {name: value for name, value in given.items() if value is not None}
        if "hf_dir" in values:
            values.setdefault("base", values.pop("hf_dir"))
        if "safe_serialization" in values:
            values.setdefault("format", "safetensors" if values.pop("safe_serialization") else "bin")
        if unknown := sorted(values.keys() - set(allowed or (field.name for field in fields(Options)))):
            raise UsageError(
                f"There is no option '{unknown[0]}' here. See the function's docstring for those it takes."
            )
        for name in values.keys() & {"dtype", "adapter_dtype"}:
            values[name] = parse_dtype(name, values[name])
        for name in values.keys() & {"config", "base", "family", "adapter_config", "adapter_dir"}:
            values[name] = os.fspath(values[name])
        for name in values.keys() & {"also", "extra", "imports"}:
            values[name] = parse_many(values[name])
        for name, choices in (("format", ("safetensors", "bin")), ("weights", ("masters", "module"))):
            if values.get(name, choices[0]) not in choices:
                raise UsageError(f"{flag_of(name)} cannot be '{values[name]}'. Use {' or '.join(choices)}.")
        if not isinstance(tokens := values.get("vocab_size", 1), int) or tokens < 1:
            raise UsageError(f"--vocab-size cannot be {tokens}. Give the number of tokens.")
        if "max_shard_size" in values:
            values["max_shard_size"] = _parse_size(values["max_shard_size"])
        if values.get("prefix"):
            values["prefix"] = values["prefix"].removesuffix(".") + "."
        if values.get("exclude_frozen_parameters"):
            values["raw"] = True
        values["num_proc"] = parse_threads(values.get("num_proc"))
        for name, others in _CONFLICTS.items():
            if values.get(name) and (other := next(filter(values.get, others), None)):
                raise UsageError(f"{flag_of(name)} and {flag_of(other)} do not go together. Leave one out.")
        return Options(**values)
