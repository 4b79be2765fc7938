"""Reads a pickle without importing or calling anything that it names.

`pickletools` decodes the operations; this module only builds containers and inert records from them.
The C unpickler is no option even with a restricted `find_class`: a few bytes make it allocate
gigabytes, or hash a tuple for ever.
"""

from __future__ import annotations

import io
import pickle
import pickletools
from collections.abc import Callable, Iterable
from typing import IO, Any, BinaryIO, cast

from zero2hf import limits
from zero2hf.containers.pickles.records import Global, Instance, Persistent, children
from zero2hf.filesystems.files import MALFORMED, LimitExceeded

_CONSTANTS = {"NONE": None, "NEWTRUE": True, "NEWFALSE": False, "EMPTY_TUPLE": ()}
_LITERALS = frozenset(
    {"INT", "BININT", "BININT1", "BININT2", "LONG", "LONG1", "LONG4", "FLOAT", "BINFLOAT"}
    | {"STRING", "BINSTRING", "SHORT_BINSTRING", "UNICODE", "SHORT_BINUNICODE", "BINUNICODE", "BINUNICODE8"}
    | {"BINBYTES", "SHORT_BINBYTES", "BINBYTES8", "BYTEARRAY8"}
)
_CONTAINERS = (dict, list, tuple, set, frozenset, Instance, Persistent)
_KEY_PARTS = 256  # hashing walks a key each time, shared parts included
_COLLISIONS = 64
_OPERATIONS = {operation.code.encode("latin-1"): operation for operation in pickletools.opcodes}

# What an operation does with its argument (by default, push it), and how that is decoded or what it always is.
_Step = tuple[Callable[[Any], None] | None, Callable[[IO[bytes]], Any] | None, Any]


class Machine:
    """The pickle machine. Each operation is the method with its name in lower case."""

    def __init__(self) -> None:
        self.stack: list[Any] = []
        self.outer: list[list[Any]] = []
        self.memo: dict[int, Any] = {}
        self.keys_by_hash: dict[int, set[Any]] = {}
        self.operations = 0

    def run(self, stream: IO[bytes]) -> None:
        """Perform the operations up to STOP. `pickletools.genops` would take twice as long."""
        steps: dict[bytes, _Step] = {}
        read = stream.read
        for number in range(self.operations, limits.PICKLE_OPERATIONS + 1):
            if (code := read(1)) == pickle.STOP:
                self.operations = number
                return
            handler, decode, constant = steps.get(code) or steps.setdefault(code, self._step_for(code))
            argument = decode(stream) if decode else constant
            if handler:
                handler(argument)
            else:
                self.stack.append(argument)
        raise LimitExceeded("its pickle's number of operations", limits.PICKLE_OPERATIONS)

    def _step_for(self, code: bytes) -> _Step:
        if code not in _OPERATIONS:
            raise ValueError(f"the operation {code!r} is unknown" if code else "it has no end")
        name, argument = _OPERATIONS[code].name, _OPERATIONS[code].arg
        handler = getattr(self, f"_{name.lower()}", None)
        if not (handler or name in _LITERALS or name in _CONSTANTS):
            raise ValueError(f"the operation {name} is not supported")
        return handler, argument.reader if argument else None, _CONSTANTS.get(name)

    def changing(self) -> Any:
        """The value that the next operation adds to."""
        return self.stack[-1]

    def since_mark(self) -> list[Any]:
        items, self.stack = self.stack, self.outer.pop()
        return items

    def last(self, count: int) -> list[Any]:
        if len(items := self.stack[-count:]) < count:
            raise ValueError("an operation lacks an operand")
        del self.stack[-count:]
        return items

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
        target = self.changing()
        if isinstance(target, Instance):
            target.elements = target.elements or []
            target = target.elements
        list.extend(target, items)

    def update(self, items: list[Any]) -> None:
        target = self.changing()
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

    _frame = _proto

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
        set.update(self.changing(), map(self.key, items))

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
        arguments = self.stack.pop()
        self.create(self.stack.pop(), arguments)

    def _newobj(self, _: Any) -> None:
        maker, arguments = self.last(2)
        self.create(maker, arguments, True)

    def _newobj_ex(self, _: Any) -> None:
        maker, arguments, keywords = self.last(3)
        self.create(maker, arguments, True, keywords)

    def _build(self, _: Any) -> None:
        state, target = self.stack.pop(), self.changing()
        if not isinstance(target, Instance):
            raise ValueError("state is given to something that is no object")
        target.states = target.states or []
        target.states.append(state)

    def _binpersid(self, _: Any) -> None:
        self.stack[-1] = Persistent(self.stack[-1])


def check_nesting(root: Any, checked: Iterable[int] = ()) -> set[int]:
    """Enforce the limits, and return the ids of the containers in `root`. Those in `checked` are not entered."""
    level, seen = [root], {id(root), *checked}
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
            return seen
        level = below
    raise LimitExceeded("its pickle's nesting", limits.NESTING)


def _load(stream: IO[bytes]) -> Any:
    machine = Machine()
    try:
        machine.run(stream)
        root = machine.stack.pop()
    except LimitExceeded:
        raise
    except MALFORMED as error:
        raise ValueError(f"its pickle is malformed ({str(error)[:100]})") from error
    check_nesting(root)
    return root


def loads(data: bytes) -> Any:
    return _load(io.BytesIO(data))


class _Resumed(Machine):
    """Goes on where another machine stopped, and changes nothing of what that one built."""

    def __init__(self, paused: Machine) -> None:
        super().__init__()
        self.stack, self.outer, self.operations = list(paused.stack), [[{}]], paused.operations
        self._paused, self.borrowed = paused, set(map(id, paused.stack))

    def changing(self) -> Any:
        if id(self.stack[-1]) in self.borrowed:
            raise ValueError("it changes what it shares")
        return self.stack[-1]

    def _get(self, index: int) -> None:
        if index in self.memo:
            self.stack.append(self.memo[index])
            return
        if (value := self._paused.memo[index]) is self._paused.outer[0][0]:
            raise ValueError("it holds itself")
        self.borrowed.add(id(value))
        self.stack.append(value)

    _binget = _long_binget = _get

    def _memoize(self, _: Any) -> None:
        raise ValueError("it numbers its memo by counting")


class ParsedPrefix:
    """The first entries of a pickled dictionary, parsed once for all the pickles that begin with them.

    Whatever is unusual raises one of `MALFORMED`. `loads` then has the last word on that pickle.
    """

    def __init__(self, data: bytes) -> None:
        self._machine, stream = Machine(), io.BytesIO(data + pickle.STOP)
        self._machine.run(stream)
        ((root,),) = self._machine.outer
        if stream.tell() <= len(data) or root != {} or id(root) in check_nesting(self._machine.stack):
            raise ValueError("it is not the beginning of a dictionary")

    def complete(self, rest: bytes) -> Any:
        machine = _Resumed(self._machine)
        machine.run(io.BytesIO(rest))
        check_nesting(root := machine.stack.pop(), map(id, self._machine.stack))
        return root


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
