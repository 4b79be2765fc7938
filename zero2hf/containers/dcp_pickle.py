"""Reads and writes the pickle in `.metadata`, which on many ranks is two kinds of record, a million times over.

Each of those takes the pickle machine some forty operations. Here it is one match of a regular expression.
"""

from __future__ import annotations

import io
import pickle
import re
from collections.abc import Iterable
from functools import lru_cache
from itertools import chain
from typing import Any, NamedTuple

from zero2hf.containers.pickles import unpickler
from zero2hf.containers.pickles.records import Global, Instance
from zero2hf.filesystems.files import MALFORMED, LimitExceeded
from zero2hf.tensors import Shape

_GET = rb"(?:h.|j....)"
_INT = rb"(?:K.|M..|J...[\x00-\x7f]|\x8a\x05....[\x00-\x7f])"
_TEXT = rb"(?:h.|j....|\x8c[\x01-\x7f][\x20-\x7e]{1,127}\x94)"
_NEW = rb"\)\x81\x94\}\x94\("
_SIZE = rb"(G)(I\x85|II\x86|III\x87)\x94\x85\x94R\x94"
_MEMO_PER_OBJECT, _MEMO_PER_SIZE = 2, 3


def _pattern(text: bytes) -> re.Pattern[bytes]:
    parts = {b"G": _GET, b"I": _INT, b"T": _TEXT}
    return re.compile(re.sub(rb"[GIT]", lambda match: parts[match[0]], text), re.DOTALL)


_CHUNK = _pattern(_NEW + b"(G)" + _SIZE + b"(G)" + _SIZE + b"ub")
_INDEX_AND_INFO = _pattern(_NEW + b"(G)(T)(G)(?:I|N|G)(G)" + _SIZE + b"ub(G)" + _NEW + b"(G)(T)(G)(I)(G)(I)ub")
_TUPLES = (pickle.TUPLE1, pickle.TUPLE2, pickle.TUPLE3)
_INTS = re.compile(_INT, re.DOTALL)
_SIZE_CLASS = Global("torch", "Size")
_INFO_CLASS = Global("torch.distributed.checkpoint.filesystem", "_StorageInfo")


class Box(NamedTuple):
    """A `ChunkStorageMetadata`."""

    offsets: Shape
    sizes: Shape


class Index(NamedTuple):
    """A `MetadataIndex`."""

    key: str
    offsets: Shape


class Item(NamedTuple):
    """A `_StorageInfo`: a whole `torch.save` zip somewhere in a `.distcp` file."""

    file: str
    offset: int
    nbytes: int


def _int(code: bytes) -> int:
    return int.from_bytes(code[2 if code[0] == 0x8A else 1 :], "little")


@lru_cache(maxsize=2**14)
def _shape(code: bytes) -> Shape:
    return tuple(map(_int, _INTS.findall(code)))


class _Machine(unpickler.Machine):
    """Gives `Box`, `Index` and `Item` where the bytes are the usual ones, and otherwise the usual records.

    What such a record would have put in the memo is only counted, so a pickle that refers to it fails.
    """

    def __init__(self, data: bytes) -> None:
        super().__init__()
        self._data, self.stream = data, io.BytesIO(data)
        self._memoized = 0
        self._recalled: dict[bytes, Any] = {}
        self.flat: list[tuple[Any, ...]] = []  # the records that it made, in which nothing nests

    def _memoize(self, _: Any) -> None:
        self.memo[self._memoized] = self.stack[-1]
        self._memoized += 1

    def _put(self, index: int) -> None:
        raise ValueError("it numbers its memo itself")

    _binput = _long_binput = _put

    def _get(self, index: int) -> None:
        value = self.memo[index]
        name = value.name if type(value) is Global else None
        if not ((name == "ChunkStorageMetadata" and self._chunk()) or (name == "MetadataIndex" and self._entry())):
            self.stack.append(value)

    _binget = _long_binget = _get

    def key(self, key: Any) -> Any:
        return key if type(key) is Index else super().key(key)

    def _push(self, record: tuple[Any, ...]) -> None:
        self.stack.append(record)
        self.flat.append(record)

    def _recall(self, *codes: bytes) -> tuple[Any, ...]:
        """What a row of memo references stands for. The same rows recur."""
        row = b"".join(codes)
        if row not in self._recalled:
            self._recalled[row] = tuple(self.memo[_int(code)] for code in codes)
        found: tuple[Any, ...] = self._recalled[row]
        return found

    def _string(self, code: bytes) -> str:
        if code[0] != 0x8C:
            text = self.memo[_int(code)]
        elif code[1] == len(code) - 3:
            text = self.memo[self._memoized] = code[2:-1].decode()
            self._memoized += 1
        else:
            text = None
        if type(text) is not str:
            raise ValueError("something else stands where a name belongs")
        return text

    def _chunk(self) -> bool:
        if not (match := _CHUNK.match(self._data, self.stream.tell())):
            return False
        first, first_class, offsets, second, second_class, sizes = match.groups()
        if self._recall(first, first_class, second, second_class) != ("offsets", _SIZE_CLASS, "sizes", _SIZE_CLASS):
            return False
        self._memoized += _MEMO_PER_OBJECT + 2 * _MEMO_PER_SIZE
        self._push(Box(_shape(offsets), _shape(sizes)))
        self.stream.seek(match.end())
        return True

    def _entry(self) -> bool:
        if not (match := _INDEX_AND_INFO.match(self._data, self.stream.tell())):
            return False
        fqn, key, index, at, size, offsets, info, path, file, start, offset, length, nbytes = match.groups()
        expected = ("fqn", "index", "offset", _SIZE_CLASS, _INFO_CLASS, "relative_path", "offset", "length")
        if self._recall(fqn, index, at, size, info, path, start, length) != expected:
            return False
        self._memoized += _MEMO_PER_OBJECT
        self._push(Index(self._string(key), _shape(offsets)))
        self._memoized += _MEMO_PER_SIZE + _MEMO_PER_OBJECT
        self._push(Item(self._string(file), _int(offset), _int(nbytes)))
        self.stream.seek(match.end())
        return True


def loads(data: bytes) -> Any:
    """The records of a `.metadata`. Whatever is unusual about it is left to the general unpickler."""
    machine = _Machine(data)
    try:
        machine.run(machine.stream)
        unpickler.check_nesting(root := machine.stack.pop(), map(id, machine.flat))
        return root
    except LimitExceeded:
        raise
    except MALFORMED:
        return unpickler.loads(data)


class _Writer:
    """Spells records as Python's own pickler does at protocol 4, but shares only strings and globals."""

    def __init__(self) -> None:
        self.data = bytearray(pickle.PROTO + b"\4")
        self._shared: dict[str | Global, int] = {}
        self._memoized = 0

    def _memoize(self, code: bytes) -> None:
        self.data += code + pickle.MEMOIZE
        self._memoized += 1

    def _write_shared(self, value: str | Global) -> None:
        if value in self._shared:
            self.data += pickle.LONG_BINGET + self._shared[value].to_bytes(4, "little")
            return
        if isinstance(value, Global):
            self.write(value.module, value.name)
            self._memoize(pickle.STACK_GLOBAL)
        else:
            text = value.encode("utf-8", "surrogatepass")
            self._memoize(pickle.BINUNICODE + len(text).to_bytes(4, "little") + text)
        self._shared[value] = self._memoized - 1

    def _write_marked(self, values: Iterable[Any], end: bytes) -> None:
        self.data += pickle.MARK
        self.write(*values)
        self.data += end

    def write(self, *values: Any) -> None:
        for value in values:
            if isinstance(value, (str, Global)):
                self._write_shared(value)
            elif isinstance(value, Instance):
                self.write(value.maker, value.arguments)
                self._memoize(pickle.NEWOBJ if value.by_new else pickle.REDUCE)
                for state in value.states or ():
                    is_index = value.maker.name == "MetadataIndex"  # torch has its fields in this order
                    self.write(dict(sorted(state.items())) if is_index else state)
                    self.data += pickle.BUILD
            elif isinstance(value, dict):
                self._memoize(pickle.EMPTY_DICT)
                self._write_marked(chain.from_iterable(value.items()), pickle.SETITEMS)
            elif isinstance(value, list):
                self._memoize(pickle.EMPTY_LIST)
                self._write_marked(value, pickle.APPENDS)
            elif isinstance(value, tuple) and len(value) > len(_TUPLES):
                self._write_marked(value, pickle.TUPLE)
            elif isinstance(value, tuple) and value:
                self.write(*value)
                self._memoize(_TUPLES[len(value) - 1])
            else:  # a number or a constant, between the protocol and the stop
                self.data += pickle.dumps(value, 2)[2:-1]


def dumps(root: Instance) -> bytes:
    """A `.metadata` in the spelling that `loads` is fast for. In any other, a large one is beyond the limits."""
    writer = _Writer()
    writer.write(root)
    return bytes(writer.data + pickle.STOP)
