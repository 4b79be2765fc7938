"""Reads a pickle without importing or calling anything that it names.

`pickletools` decodes the operations; this module only builds containers and inert records from them.
The C unpickler is no option even with a restricted `find_class`: a few bytes make it allocate
gigabytes, or hash a tuple for ever.
"""

from __future__ import annotations

import io
import pickletools
from collections.abc import Callable
from typing import IO, Any, BinaryIO, cast

from zero2hf import limits
from zero2hf.containers.files import MALFORMED, LimitExceeded
from zero2hf.containers.records import Global, Instance, Persistent, children

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_CONTAINERS = (dict, list, tuple, set, frozenset, Instance, Persistent)
_KEY_PARTS = 256  # hashing walks a key each time, shared parts included
_COLLISIONS = 64


class _Machine:
    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.keys_by_hash: dict[int, set[Any]] = {}

    def run(self, stream: IO[bytes]) -> Any:
        handlers: dict[str, Callable[[Any], None]] = {}
        for number, (operation, argument, _) in enumerate(pickletools.genops(stream)):
            if number > limits.PICKLE_OPERATIONS:
                raise LimitExceeded("its pickle's number of operations", limits.PICKLE_OPERATIONS)
            name = operation.name
            if name in _LITERALS:
                self.stack.append(argument)
            elif name in _CONSTANTS:
                self.stack.append(_CONSTANTS[name])
            else:
                if name not in handlers:
                    if not hasattr(self, f"_{name.lower()}"):
                        raise ValueError(f"the operation {name} is not supported")
                    handlers[name] = getattr(self, f"_{name.lower()}")
                handlers[name](argument)
        return self.stack.pop()

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def last(self, count: int) -> list[Any]:
        return [self.stack.pop() for _ in range(count)][::-1]

    def key(self, key: Any) -> Any:
        """Let through only keys that are cheap to hash and do not pile up in one bucket."""
        if type(key) is str or (type(key) is int and abs(key) < 2**31):
            return key
        pending, parts = [key], 0
        while pending:
            part = pending.pop()
            parts += 1 + (part.bit_length() // 64 if isinstance(part, int) else 0)
            if isinstance(part, (tuple, frozenset)):
                parts += len(part)
                pending.extend(part if parts <= _KEY_PARTS else ())
            if parts > _KEY_PARTS:
                raise LimitExceeded("the size of a dictionary key", _KEY_PARTS)
        bucket = self.keys_by_hash.setdefault(hash(key), set())
        bucket.add(key)
        if len(bucket) > _COLLISIONS:
            raise LimitExceeded("the number of keys with one hash", _COLLISIONS)
        return key

    def extend(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Instance):
            target.elements = target.elements or []
            target = target.elements
        list.extend(target, items)

    def update(self, items: list[Any]) -> None:
        target = self.stack[-1]
        if isinstance(target, Instance):
            target.entries = target.entries or {}
            target = target.entries
        dict.update(target, zip(map(self.key, items[::2]), items[1::2], strict=True))

    def create(self, maker: Any, arguments: Any, by_new: bool = False, keywords: Any = None) -> None:
        if not isinstance(arguments, tuple) or not isinstance(keywords, (dict, type(None))):
            raise ValueError("an object has no list of arguments")
        self.stack.append(Instance(maker, arguments, by_new, keywords))

    def _proto(self, _: Any) -> None:
        pass

    _frame = _stop = _proto

    def _mark(self, _: Any) -> None:
        if len(self.outer) > limits.NESTING:
            raise LimitExceeded("its pickle's nesting", limits.NESTING)
        self.outer.append(self.stack)
        self.stack = []

    def _pop(self, _: Any) -> None:
        if self.stack:
            self.stack.pop()
        else:
            self.since_mark()

    def _pop_mark(self, _: Any) -> None:
        self.since_mark()

    def _dup(self, _: Any) -> None:
        self.stack.append(self.stack[-1])

    def _put(self, index: int) -> None:
        if not 0 <= index <= limits.PICKLE_OPERATIONS:
            raise LimitExceeded("a memo index", limits.PICKLE_OPERATIONS)
        self.memo[index] = self.stack[-1]

    _binput = _long_binput = _put

    def _memoize(self, _: Any) -> None:
        self.memo[len(self.memo)] = self.stack[-1]

    def _get(self, index: int) -> None:
        self.stack.append(self.memo[index])

    _binget = _long_binget = _get

    def _tuple(self, _: Any) -> None:
        items = self.since_mark()
        self.stack.append(tuple(items))

    def _tuple1(self, _: Any) -> None:
        self.stack[-1] = (self.stack[-1],)

    def _tuple2(self, _: Any) -> None:
        self.stack.append(tuple(self.last(2)))

    def _tuple3(self, _: Any) -> None:
        self.stack.append(tuple(self.last(3)))

    def _empty_list(self, _: Any) -> None:
        self.stack.append([])

    def _list(self, _: Any) -> None:
        items = self.since_mark()
        self.stack.append(items)

    def _append(self, _: Any) -> None:
        self.extend(self.last(1))

    def _appends(self, _: Any) -> None:
        self.extend(self.since_mark())

    def _empty_dict(self, _: Any) -> None:
        self.stack.append({})

    def _dict(self, _: Any) -> None:
        items = self.since_mark()
        self.stack.append({})
        self.update(items)

    def _setitem(self, _: Any) -> None:
        self.update(self.last(2))

    def _setitems(self, _: Any) -> None:
        self.update(self.since_mark())

    def _empty_set(self, _: Any) -> None:
        self.stack.append(set())

    def _additems(self, _: Any) -> None:
        items = self.since_mark()
        set.update(self.stack[-1], map(self.key, items))

    def _frozenset(self, _: Any) -> None:
        items = self.since_mark()
        self.stack.append(frozenset(map(self.key, items)))

    def _global(self, text: str) -> None:
        module, _, name = text.partition(" ")
        self.stack.append(Global(module, name))

    def _stack_global(self, _: Any) -> None:
        module, name = self.last(2)
        if not isinstance(module, str) or not isinstance(name, str):
            raise ValueError("a global has no name")
        self.stack.append(Global(module, name))

    def _reduce(self, _: Any) -> None:
        self.create(*self.last(2))

    def _newobj(self, _: Any) -> None:
        maker, arguments = self.last(2)
        self.create(maker, arguments, True)

    def _newobj_ex(self, _: Any) -> None:
        maker, arguments, keywords = self.last(3)
        self.create(maker, arguments, True, keywords)

    def _build(self, _: Any) -> None:
        state, target = self.stack.pop(), self.stack[-1]
        if not isinstance(target, Instance):
            raise ValueError("state is given to something that is no object")
        target.states = target.states or []
        target.states.append(state)

    def _binpersid(self, _: Any) -> None:
        self.stack[-1] = Persistent(self.stack[-1])


def _check_nesting(root: Any) -> None:
    level, seen = [root], {id(root)}
    visits = 0
    for _ in range(limits.NESTING):
        below = []
        for value in level:
            for child in children(value):
                visits += 1
                if isinstance(child, _CONTAINERS) and id(child) not in seen:
                    seen.add(id(child))
                    below.append(child)
            if visits > limits.PICKLE_OPERATIONS:  # many objects can share one long list of arguments
                raise LimitExceeded("its pickle's number of references", limits.PICKLE_OPERATIONS)
        if not below:
            return
        level = below
    raise LimitExceeded("its pickle's nesting", limits.NESTING)


def _load(stream: IO[bytes]) -> Any:
    try:
        root = _Machine().run(stream)
    except LimitExceeded:
        raise
    except MALFORMED as error:
        raise ValueError(f"its pickle is malformed ({str(error)[:100]})") from error
    _check_nesting(root)
    return root


def loads(data: bytes) -> Any:
    return _load(io.BytesIO(data))


class _Budgeted:
    """A file that refuses a read before allocating for it."""

    def __init__(self, stream: BinaryIO) -> None:
        self.stream, self.left = stream, limits.PICKLE_BYTES

    def read(self, nbytes: int) -> bytes:
        self.left -= nbytes
        if self.left < 0:
            raise LimitExceeded("its pickle's size", limits.PICKLE_BYTES)
        return self.stream.read(nbytes)

    def readline(self) -> bytes:
        line = self.stream.readline(self.left)
        self.left -= len(line)
        return line


def load(stream: BinaryIO) -> Any:
    """Read one pickle and leave `stream` just after it."""
    return _load(cast(IO[bytes], _Budgeted(stream)))
