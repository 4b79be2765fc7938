"""Compares what torch files hold besides weights, without knowing what it is."""

from __future__ import annotations

import hashlib
from collections.abc import Mapping
from functools import cache
from typing import Any, TypeVar

from zlib_ng import zlib_ng

from zero2hf.containers.pickles.records import Instance, Persistent, children
from zero2hf.containers.torch_file import TorchFile, is_class_source
from zero2hf.containers.torch_records import storage_reference
from zero2hf.filesystems.files import blaming, opened, read_at
from zero2hf.tensors import Storage

Key = TypeVar("Key")

_CHUNK_BYTES = 2**22


def _crc_of(storage: Storage) -> int:
    if storage.crc is not None:
        return storage.crc
    crc = 0
    with opened(storage.file.path) as (_, stream):
        for start in range(0, storage.nbytes, _CHUNK_BYTES):
            crc = zlib_ng.crc32(read_at(stream, storage.offset + start, min(_CHUNK_BYTES, storage.nbytes - start)), crc)
    return crc


def digests(entries: Mapping[Key, Any], file: TorchFile) -> dict[Key, str]:
    """For each entry, a text that is equal for equal records. A storage counts by its CRC, whatever its key."""
    known: dict[int, str] = {}
    storages = cache(file.list_storages)

    def visit(value: Any) -> str:
        if isinstance(value, Persistent):
            if is_class_source(value):
                return visit(value.identifier[1])
            key, kind, nbytes = storage_reference(value)
            return f"{kind} {nbytes} {_crc_of(storages()[key]) if nbytes else 0}"
        if not isinstance(value, (dict, list, tuple, set, frozenset, Instance)):
            return hex(value) if isinstance(value, int) else ascii(value)
        if id(value) not in known:
            known[id(value)] = "itself"
            parts = [type(value).__name__, *map(visit, children(value))]
            known[id(value)] = hashlib.sha256("\0".join(parts).encode()).hexdigest()
        return known[id(value)]

    with blaming(file.path):
        return {key: visit(value) for key, value in entries.items()}


def digest(root: Any, file: TorchFile) -> str:
    return digests({None: root}, file)[None]
