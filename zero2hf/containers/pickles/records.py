"""Inert stand-ins for what a pickle would have imported, called or built."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any


@dataclass(frozen=True, slots=True)
class Global:
    module: str
    name: str


@dataclass(eq=False, repr=False, slots=True)
class Persistent:
    """A reference to something outside the pickle: for torch, a storage."""

    identifier: Any


@dataclass(eq=False, repr=False, slots=True)
class Instance:
    """An object as the pickle describes it, complete enough to be written back."""

    maker: Any
    arguments: tuple[Any, ...]
    by_new: bool = False  # `maker.__new__(maker, *arguments)` rather than a call
    keywords: dict[Any, Any] | None = None
    states: list[Any] | None = None
    elements: list[Any] | None = None
    entries: dict[Any, Any] | None = None

    @property
    def kind(self) -> str:
        return f"{self.maker.module}.{self.maker.name}" if isinstance(self.maker, Global) else ""


def children(value: Any) -> Iterable[Any]:
    if isinstance(value, dict):
        return (*value, *value.values())
    if isinstance(value, (list, tuple, set, frozenset)):
        return value
    if isinstance(value, Persistent):
        return (value.identifier,)
    if isinstance(value, Instance):
        if not (value.states or value.elements or value.entries or value.keywords):
            return (value.maker, *value.arguments)
        parts = (value.states or (), value.elements or (), children(value.entries), children(value.keywords))
        return (value.maker, *value.arguments, *(child for part in parts for child in part))
    return ()


def walk(root: Any) -> Iterator[Any]:
    """`root` and all that it holds, each once."""
    pending, seen = [root], {id(root)}
    while pending:
        yield (value := pending.pop())
        for child in children(value):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def as_mapping(value: Any) -> dict[Any, Any]:
    """The entries of a dict or of any subclass. `None` stands for a feature that was not used."""
    if isinstance(value, dict):
        return value
    if is_mapping(value):
        return value.entries or {}
    if value is None:
        return {}
    raise TypeError("something else stands where a dictionary belongs")


def is_mapping(value: Any) -> bool:
    if not isinstance(value, Instance):
        return isinstance(value, dict)
    if value.entries is not None or value.kind == "collections.defaultdict":
        return True
    # An empty one shows only by its name. Others of such a name keep their entries in an argument or in `data`.
    elsewhere = any(value.arguments) or any(isinstance(s, dict) and s.get("data") for s in value.states or ())
    return value.kind.endswith("Dict") and not elsewhere


def as_named(value: Any) -> dict[str, Any]:
    mapping = as_mapping(value)
    if not all(isinstance(name, str) for name in mapping):
        raise TypeError("something else stands where a name belongs")
    return mapping


def as_list(value: Any) -> list[Any]:
    if isinstance(value, Instance) and len(value.arguments) == 1:  # torch.Size, set
        value = value.arguments[0]
    if isinstance(value, (list, tuple, set, frozenset)):
        return list(value)
    if value is None:
        return []
    raise TypeError("something else stands where a list belongs")


def as_int(value: Any) -> int:
    if isinstance(value, Instance) and len(value.arguments) == 1:  # a member of an enum
        value = value.arguments[0]
    if isinstance(value, int) and 0 <= value < 2**63:
        return int(value)
    raise TypeError("something else stands where a size or count belongs")


def as_attributes(value: Any) -> dict[Any, Any]:
    """The `__dict__` of an object."""
    if isinstance(value, Instance) and value.states:
        return as_mapping(value.states[-1])
    raise TypeError("something else stands where an object belongs")


def scalar(value: Any) -> str | int | float | None:
    """`value` if it is safe to compare and print."""
    if isinstance(value, int):
        return value if abs(value) < 2**63 else None
    return value if isinstance(value, (str, float)) else None
