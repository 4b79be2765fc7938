"""Reads the metadata of what `torch.save` writes, in the zip format and the one before it."""

from __future__ import annotations

import hashlib
import struct
import threading
from collections.abc import Iterator
from dataclasses import dataclass, field
from pathlib import Path
from typing import Any, BinaryIO

from zlib_ng import zlib_ng

from zero2hf import limits
from zero2hf.containers import unpickler
from zero2hf.containers.files import LimitExceeded, blaming, opened, read_at
from zero2hf.containers.records import Persistent, as_list, as_mapping, children
from zero2hf.containers.torch_records import as_tensor, storage_reference
from zero2hf.containers.zip_reader import LOCAL_MAGIC, read_members
from zero2hf.tensors import LazyTensor, SourceFile, Storage, Stored, strided

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_VERSION = 1001


@dataclass(frozen=True, eq=False)
class TorchFile:
    file: SourceFile
    root: Any = field(repr=False)  # may be shared with other files: never change it
    storages: dict[str, Storage] = field(repr=False)
    records: dict[str, Storage] = field(repr=False)  # a zip's other members, the pickle among them
    saved_as: str | None  # a zip's top folder: the stem of the file's name when it was written

    @property
    def path(self) -> Path:
        return self.file.path

    def tensor(self, value: Any) -> LazyTensor:
        with blaming(self.path):
            record = as_tensor(value)
            storage = self.storages[record.key]
            whole = Stored(storage, record.dtype, (storage.nbytes // record.dtype.itemsize,))
            return strided(whole, record.shape, record.strides, record.offset)


class PickleCache:
    """Parses each distinct pickle once: at stage 3 most ranks repeat the same one."""

    def __init__(self) -> None:
        self._roots: dict[bytes, Any] = {}
        self._lock = threading.Lock()

    def loads(self, data: bytes) -> Any:
        digest = hashlib.sha256(data).digest()
        with self._lock:
            if digest not in self._roots:
                self._roots[digest] = unpickler.loads(data)
            return self._roots[digest]


def read_torch_file(path: Path, cache: PickleCache | None = None) -> TorchFile:
    with opened(path) as (file, stream):
        start = stream.read(len(LOCAL_MAGIC))
        stream.seek(0)
        if start == LOCAL_MAGIC:
            return _read_zip(file, stream, cache or PickleCache())
        if start.startswith(b"\x80"):
            return _read_legacy(file, stream)
        raise ValueError("it was not written by torch.save" if start else "it is empty")


def _is_class_source(value: Persistent) -> bool:
    """The format before zip refers to the source code of each `nn.Module` class as it does to a storage."""
    return isinstance(value.identifier, tuple) and value.identifier[:1] == ("module",)


def persistent_ids(root: Any) -> Iterator[Persistent]:
    pending, seen = [root], {id(root)}
    while pending:
        value = pending.pop()
        if isinstance(value, Persistent) and not _is_class_source(value):
            yield value
        for child in children(value):
            if id(child) not in seen:
                seen.add(id(child))
                pending.append(child)


def read_member(stream: BinaryIO, member: Storage) -> bytes:
    if member.nbytes > limits.PICKLE_BYTES:
        raise LimitExceeded("its pickle's size", limits.PICKLE_BYTES)
    data = read_at(stream, member.offset, member.nbytes)
    if member.crc is not None and zlib_ng.crc32(data) != member.crc:
        raise ValueError(f"{member.name} does not match its CRC-32")
    return data


def _read_zip(file: SourceFile, stream: BinaryIO, cache: PickleCache) -> TorchFile:
    members = read_members(file, stream)
    folder = next(iter(members), "").partition("/")[0]
    storages, records = {}, {}
    for name, member in members.items():
        top, _, inner = name.partition("/")
        if top != folder:
            raise ValueError("its zip has more than one top folder")
        if inner.startswith("data/"):
            storages[inner.removeprefix("data/")] = member
        else:
            records[inner] = member
    if "byteorder" in records and read_member(stream, records["byteorder"]) != b"little":
        raise ValueError("big-endian files are not supported")
    return TorchFile(file, cache.loads(read_member(stream, records["data.pkl"])), storages, records, folder)


def _read_legacy(file: SourceFile, stream: BinaryIO) -> TorchFile:
    if unpickler.load(stream) != LEGACY_MAGIC or unpickler.load(stream) != LEGACY_VERSION:
        raise ValueError("it was not written by torch.save")
    if as_mapping(unpickler.load(stream)).get("little_endian") is False:
        raise ValueError("big-endian files are not supported")
    root = unpickler.load(stream)
    keys = as_list(unpickler.load(stream))
    if len(keys) > limits.ENTRIES:
        raise LimitExceeded("its number of storages", limits.ENTRIES)
    sizes = {}
    for reference in persistent_ids(root):
        key, _, nbytes = storage_reference(reference)
        sizes[key] = reference.identifier[4], nbytes
    storages = {}
    offset = stream.tell()
    for key in keys:
        if not isinstance(key, str):
            raise ValueError("its list of storages is garbled")
        length, nbytes = sizes[key]
        if offset + 8 + nbytes > file.size:
            raise ValueError("it ends early, so it was probably truncated")
        if struct.unpack("<q", read_at(stream, offset, 8)) != (length,):
            raise ValueError(f"the storage {key} does not have the length that the pickle gives")
        storages[key] = Storage(file, key, offset + 8, nbytes)
        offset += 8 + nbytes
    return TorchFile(file, root, storages, {}, None)
