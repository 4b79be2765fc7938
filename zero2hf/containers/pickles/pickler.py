"""Writes containers and inert records back as a pickle.

`pickle.Pickler` imports every global to check it, which is what must not happen here. Like torch,
this writes protocol 2, so that `torch.load(weights_only=True)` accepts what it accepted before.
"""

from __future__ import annotations

import pickle
import re
import struct
from collections.abc import Callable, Iterable, Mapping
from itertools import islice
from typing import Any

from zero2hf.containers.pickles.records import Global, Instance, Persistent

_BATCH = 1000
_SETS = {f"{module}.{name}" for module in ("builtins", "__builtin__") for name in ("set", "frozenset")}
_START = pickle.PROTO + b"\x02"

Respell = Callable[[Persistent], Any]  # gives what to write in place of a reference


class _Writer:
    def __init__(self, respell: Respell = lambda reference: reference, first_index: int = 0) -> None:
        self.out, self.respell, self.first_index = bytearray(), respell, first_index
        self.memo: dict[int, tuple[int, Any]] = {}  # holds each value, so that its id is not reused

    def remember(self, value: Any) -> None:
        index = self.first_index + len(self.memo)
        self.out += pickle.LONG_BINPUT + struct.pack("<I", index)
        self.memo[id(value)] = index, value

    def recall(self, value: Any) -> None:
        self.out += pickle.LONG_BINGET + struct.pack("<I", self.memo[id(value)][0])

    def settle(self, value: Any) -> bool:
        """Remember what was just built, unless a cycle through its parts has built it already."""
        if id(value) not in self.memo:
            self.remember(value)
            return True
        self.out += pickle.POP
        self.recall(value)
        return False

    def marked(self, values: Iterable[Any], closing: bytes) -> None:
        self.out += pickle.MARK
        for value in values:
            self.write(value)
        self.out += closing

    def batches(self, values: Iterable[Any], closing: bytes) -> None:
        remaining = iter(values)
        while batch := list(islice(remaining, _BATCH)):
            self.marked(batch, closing)

    def entries(self, mapping: dict[Any, Any]) -> None:
        self.batches((part for item in mapping.items() for part in item), pickle.SETITEMS)

    def write(self, value: Any) -> None:
        if value is None or isinstance(value, (int, float)):
            self.out += pickle.dumps(value, 2)[2:-1]
        elif id(value) in self.memo:
            self.recall(value)
        elif isinstance(value, list):
            self.out += pickle.EMPTY_LIST
            self.remember(value)
            self.batches(value, pickle.APPENDS)
        elif isinstance(value, dict):
            self.out += pickle.EMPTY_DICT
            self.remember(value)
            self.entries(value)
        elif isinstance(value, Instance):
            self.instance(value)
        else:
            self.immutable(value)
            self.settle(value)

    def immutable(self, value: Any) -> None:
        if isinstance(value, str):
            data = value.encode("utf-8", "surrogatepass")
            self.out += pickle.BINUNICODE + struct.pack("<I", len(data)) + data
        elif isinstance(value, tuple):
            self.marked(value, pickle.TUPLE)
        elif isinstance(value, Persistent):
            is_reference = isinstance(respelled := self.respell(value), Persistent)
            self.write(respelled.identifier if is_reference else respelled)
            self.out += pickle.BINPERSID * is_reference
        elif isinstance(value, Global):
            self.name(value)
        elif isinstance(value, bytes):
            self.write(Instance(Global("_codecs", "encode"), (value.decode("latin1"), "latin1")))
        elif isinstance(value, (bytearray, set, frozenset)):
            content = bytes(value) if isinstance(value, bytearray) else list(value)
            self.write(Instance(Global("__builtin__", type(value).__name__), (content,)))
        else:
            raise TypeError(f"cannot pickle a {type(value).__name__}")

    def name(self, value: Global) -> None:
        outermost, *inner = value.name.split(".")
        if inner:  # protocol 2 has no dotted names
            owner = Global(value.module, ".".join([outermost, *inner[:-1]]))
            self.write(Instance(Global("__builtin__", "getattr"), (owner, inner[-1])))
        elif re.fullmatch(r"[\w.]*", value.module + value.name, re.ASCII):
            self.out += pickle.GLOBAL + f"{value.module}\n{value.name}\n".encode()
        else:  # nor any that are not ASCII
            self.write(value.module)
            self.write(value.name)
            self.out += pickle.STACK_GLOBAL

    def instance(self, value: Instance) -> None:
        self.write(value.maker)
        if value.kind in _SETS:  # a cycle may lead here again while the first list of members is still empty
            self.write(tuple(list(part) if isinstance(part, list) else part for part in value.arguments))
        else:
            self.write(value.arguments)
        if value.keywords is not None:
            self.write(value.keywords)
            self.out += pickle.NEWOBJ_EX
        else:
            self.out += pickle.NEWOBJ if value.by_new else pickle.REDUCE
        if self.settle(value):
            self.batches(value.elements or (), pickle.APPENDS)
            self.entries(value.entries or {})
            for state in value.states or ():
                self.write(state)
                self.out += pickle.BUILD


def dumps(root: Any) -> bytes:
    writer = _Writer()
    writer.write(root)
    return _START + writer.out + pickle.STOP


class DictStart:
    """The beginning of a dictionary's pickle, in `data`, for all those that have the same first entries."""

    def __init__(self, entries: Mapping[Any, Any], respell: Respell) -> None:
        writer = _Writer(respell)
        writer.write({})
        writer.marked((part for item in entries.items() for part in item), b"")
        self.data, self._memo_length = _START + writer.out, len(writer.memo)

    def rest(self, entries: Mapping[Any, Any], respell: Respell) -> bytes:
        writer = _Writer(respell, self._memo_length)
        for key, value in entries.items():
            writer.write(key)
            writer.write(value)
        return bytes(writer.out + pickle.SETITEMS + pickle.STOP)
