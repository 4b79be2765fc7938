"""A family: one table that says, in both directions, how a Megatron model is a transformers model."""

from __future__ import annotations

import re
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property
from itertools import accumulate
from pathlib import Path
from typing import Any

from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import absolute, is_file, read_json
from zero2hf.formats.base import Named
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families import tables
from zero2hf.formats.megatron.families.config_rules import RULES
from zero2hf.tensors import LazyTensor, join, narrow, permute, reshape, select, stack

_PLACEHOLDERS = {"layer": r"\d+", "expert": r"\d+", "kind": "weight|bias"}
_EXPERT_NUMBER = re.compile(r"(?<=\.experts\.)(\d+)\.")
_FIELDS = {
    **dict.fromkeys(("extends", "model_type", "architecture"), str),
    **dict.fromkeys(("tensors", "config", "fixed_config", "fixed_args"), dict),
    **dict.fromkeys(("rules", "unchecked_args", "required_args"), list),
    **dict.fromkeys(("transposed", "stacked_experts"), bool),
}


def _placeholders(template: str) -> list[str]:
    return sorted(re.findall(r"\{([^{}]*)\}", template))


def _pattern(template: str) -> re.Pattern[str]:
    text = re.escape(template)
    for name, pattern in _PLACEHOLDERS.items():
        text = text.replace(re.escape(f"{{{name}}}"), f"(?P<{name}>{pattern})")
    return re.compile(text)


def _filled(template: str, match: re.Match[str]) -> str:
    return re.sub(r"\{(\w+)\}", lambda name: match[name[1]], template)


def _group_rows(args: Args) -> tuple[int, int, int]:
    """The query, key and value rows of one group."""
    size = args["kv_channels"]
    return args["num_attention_heads"] // args["num_query_groups"] * size, size, size


def _runs(tensor: LazyTensor, lengths: Sequence[int]) -> list[LazyTensor]:
    if tensor.shape[:1] != (sum(lengths),):
        raise ValueError(f"it has the shape {list(tensor.shape)}, where {sum(lengths)} rows are expected")
    return [narrow(tensor, 0, end - length, length) for end, length in zip(accumulate(lengths), lengths, strict=True)]


def _regrouped(tensor: LazyTensor, groups: int) -> LazyTensor:
    """The first row of each of `groups` runs of rows, then the second of each, and so on."""
    rows = tensor.shape[0]
    by_group = reshape(tensor, (groups, rows // groups, tensor.numel // rows))
    return reshape(permute(by_group, 1, 0, 2), tensor.shape)


@dataclass(frozen=True)
class Family:
    """docs/megatron.md explains the fields."""

    model_type: str
    architecture: str
    tensors: dict[str, list[str]]
    config: dict[str, str] = field(default_factory=dict)
    fixed_config: dict[str, Any] = field(default_factory=dict)
    fixed_args: dict[str, Any] = field(default_factory=dict)
    rules: list[str] = field(default_factory=list)
    unchecked_args: list[str] = field(default_factory=list)
    required_args: list[str] = field(default_factory=list)
    transposed: bool = False
    stacked_experts: bool = False

    @cached_property
    def _by_ours(self) -> list[tuple[re.Pattern[str], list[str]]]:
        return [(_pattern(ours), theirs) for ours, theirs in reversed(self.tensors.items())]

    @cached_property
    def _by_theirs(self) -> list[tuple[re.Pattern[str], str]]:
        """A family's own rows outrank those that it inherits."""
        return [(_pattern(name), ours) for ours, theirs in reversed(self.tensors.items()) for name in theirs]

    def parts_of(self, name: str) -> list[str]:
        """The Hugging Face tensors that a Megatron tensor holds; none if the table does not know it."""
        for pattern, theirs in self._by_ours:
            if match := pattern.fullmatch(name):
                return [_filled(template, match) for template in theirs]
        return []

    def holder_of(self, name: str) -> str | None:
        """The Megatron tensor that holds a Hugging Face tensor."""
        for pattern, ours in self._by_theirs:
            if match := pattern.fullmatch(name):
                return _filled(ours, match)
        return None

    def _turned(self, name: str, tensor: LazyTensor) -> LazyTensor:
        is_turned = (self.transposed and ".linear_" in name) or (self.stacked_experts and ".experts." in name)
        return permute(tensor, 1, 0) if is_turned and len(tensor.shape) == 2 else tensor

    def _alternates(self, name: str) -> bool:
        """Whether the rows of the gate and the up projection take turns in the Hugging Face tensor."""
        return self.stacked_experts and ".experts." in name and ".linear_fc1." in name

    def split(self, name: str, tensor: LazyTensor, args: Args) -> list[LazyTensor]:
        """A Megatron tensor as its `parts_of`. Raises `ValueError`."""
        parts, count = [tensor], len(self.parts_of(name))
        if ".linear_qkv." in name:
            runs = _runs(tensor, _group_rows(args) * args["num_query_groups"])
            parts = [join(runs[index::3]) for index in range(3)]
            parts = parts if count == 3 else [join(parts)]
        elif self._alternates(name):
            parts = [_regrouped(tensor, 2)]
        elif count == 2:
            parts = _runs(tensor, [tensor.shape[0] // 2] * 2)
        return [self._turned(name, part) for part in parts]

    def fuse(self, name: str, parts: Sequence[LazyTensor], args: Args) -> LazyTensor:
        """The other way from `split`."""
        whole = join([self._turned(name, part) for part in parts])
        if self._alternates(name):
            return _regrouped(whole, whole.shape[0] // 2)
        if ".linear_qkv." not in name:
            return whole
        groups = args["num_query_groups"]
        runs = _runs(whole, [rows for rows in _group_rows(args) for _ in range(groups)])
        return join([run for group in range(groups) for run in runs[group::groups]])

    def stacked(self, tensors: Named, origins: dict[str, str]) -> tuple[Named, dict[str, str]]:
        """Tensors under the table's names as they are on disk, and an origin for each. Raises `ValueError`."""
        if not self.stacked_experts:
            return tensors, origins
        stacks: dict[str, dict[int, str]] = {}
        for name in tensors:
            number = _EXPERT_NUMBER.search(name)
            stacks.setdefault(_EXPERT_NUMBER.sub("", name), {})[int(number[1]) if number else 0] = name
        values: Named = {}
        for name, members in stacks.items():
            if max(members) >= len(members):
                raise ValueError(f"some of the experts of {name} are missing")
            values[name] = tensors.get(name) or stack([tensors[members[n]] for n in range(len(members))])
        return values, {name: origins[members[0]] for name, members in stacks.items()}

    def unstacked(self, tensors: Mapping[str, LazyTensor]) -> Named:
        """The other way from `stacked`."""
        values: Named = {}
        for name, tensor in tensors.items():
            if self.stacked_experts and ".experts." in name:
                values |= {
                    name.replace(".experts.", f".experts.{n}."): select(tensor, n) for n in range(tensor.shape[0])
                }
            else:
                values[name] = tensor
        return values


def _resolved(table: dict[str, Any]) -> dict[str, Any]:
    """A table on top of the one that it extends. Dictionaries are merged, and all else replaced.

    A key of `config` that is set to `None` is taken out.
    """
    own = {key: value for key, value in table.items() if key != "extends"}
    if "extends" not in table:
        return own
    parent = _resolved(tables.FAMILIES.get(table["extends"], tables.DECODER))
    merged = parent | {
        key: parent.get(key, {}) | value if isinstance(value, dict) else value for key, value in own.items()
    }
    return merged | {"config": {key: name for key, name in merged["config"].items() if name is not None}}


BUILT_IN = {name: Family(name, **_resolved(table)) for name, table in tables.FAMILIES.items()}
_NAMES = ", ".join(BUILT_IN)


def _check_rows(rows: dict[str, Any]) -> None:
    for ours, theirs in rows.items():
        counts = (1, 3) if ".linear_qkv." in ours else (1, 2) if ".linear_fc1." in ours else (1,)
        if not isinstance(theirs, list) or len(theirs) not in counts or not all(isinstance(n, str) for n in theirs):
            raise ValueError(f"{ours} needs a list of {' or '.join(map(str, counts))} names")
        used = _placeholders(ours)
        if used != sorted(_PLACEHOLDERS.keys() & used) or any(_placeholders(name) != used for name in theirs):
            raise ValueError(f"{ours} and its names need the same ones of {{layer}}, {{expert}} and {{kind}}")


def _from_file(path: Path) -> Family:
    table = read_json(path)
    try:
        for key, value in table.items():
            if not isinstance(value, _FIELDS.get(key, ())):
                raise ValueError(f"'{key}' is no field of a family, or has a value of the wrong type")
        if table.get("extends", "decoder") not in ("decoder", *BUILT_IN):
            raise ValueError(f"'extends' must be one of decoder, {_NAMES}")
        inherited = {"model_type": table["extends"]} if table.get("extends") in BUILT_IN else {}
        table = inherited | _resolved(table)
        if lacking := sorted({"model_type", "architecture", "tensors"} - table.keys()):
            raise ValueError(f"it lacks '{lacking[0]}'")
        family = Family(**table)
        if not all(
            isinstance(name, str)
            for name in (*family.rules, *family.unchecked_args, *family.required_args, *family.config.values())
        ):
            raise ValueError("'rules', 'config' and the lists of arguments hold only names")
        if unknown := [name for name in family.rules if name not in RULES]:
            raise ValueError(f"there is no rule '{unknown[0]}', only {', '.join(RULES)}")
        _check_rows(family.tensors)
    except ValueError as error:
        raise UsageError(f"{path} is not a family: {error}. See docs/megatron.md.") from error
    return family


def named_family(name: str) -> Family:
    if name in BUILT_IN:
        return BUILT_IN[name]
    if not is_file(path := absolute(name)):
        raise UsageError(f"--family cannot be '{name}'. Give a JSON file, or one of: {_NAMES}.")
    return _from_file(path)


def family_of_config(document: dict[str, Any], origin: Path, named: str | None) -> Family:
    model_type = str(document.get("model_type"))
    family = named_family(named) if named else BUILT_IN.get(model_type)
    if family is None:
        raise ModelError(
            f"{origin} is of the type '{model_type}', which has no Megatron family ({_NAMES}). "
            "Describe it in a file for --family."
        )
    if family.model_type != model_type:
        raise ModelError(
            f"{origin} is of the type '{model_type}', but --family is for '{family.model_type}'. Change one of them."
        )
    return family
