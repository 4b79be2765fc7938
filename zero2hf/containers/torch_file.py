"""Reads the metadata of what `torch.save` writes, in the zip format and the one before it."""

from __future__ import annotations

import struct
from collections.abc import Iterator, Mapping
from dataclasses import dataclass, field
from functools import cached_property
from pathlib import Path
from typing import Any, BinaryIO

from zero2hf import limits
from zero2hf.containers.pickles import unpickler
from zero2hf.containers.pickles.cache import PickleCache, ZipRecord
from zero2hf.containers.pickles.records import Persistent, as_list, as_mapping, walk
from zero2hf.containers.read_ahead import ReadAhead
from zero2hf.containers.torch_records import TensorRecord, as_tensor, storage_reference
from zero2hf.containers.zip_reader import LOCAL_MAGIC, Directory, Extent, Templates, Zip
from zero2hf.filesystems.files import LimitExceeded, blaming, changed, opened
from zero2hf.tensors import LazyTensor, SourceFile, Storage, Stored, strided

LEGACY_MAGIC = 0x1950A86A20F9469CFC6C
LEGACY_VERSION = 1001
STORAGE_FOLDER = "data/"
MANY_MEMBERS = 256  # a directory of more is worth leaving unread
_LEADING_MEMBERS = 4  # torch puts the pickle and the byte order among these


@dataclass(frozen=True, eq=False)
class TorchFile:
    """A file's parsed pickle, and where its storages lie."""

    file: SourceFile
    root: Any = field(repr=False)  # may be shared with other files: never change it
    storages: Mapping[str, Storage] = field(repr=False)
    records: Mapping[str, Storage] = field(repr=False)  # a zip's other members, the pickle among them
    saved_as: str | None  # a zip's top folder: the stem of the file's name when it was written

    @property
    def path(self) -> Path:
        return self.file.path

    def tensor(self, value: Any) -> LazyTensor:
        with blaming(self.path):
            record = value if isinstance(value, TensorRecord) else as_tensor(value)
            storage = self.storages[record.key]
            whole = Stored(storage, record.dtype, (storage.nbytes // record.dtype.itemsize,))
            return strided(whole, record.shape, record.strides, record.offset)

    @property
    def is_lazy(self) -> bool:
        """Whether its directory was left unread. `storages` and `records` then read it at their first use."""
        return isinstance(self.storages, _LazyMembers)

    def list_storages(self) -> Mapping[str, Storage]:
        """`storages`, without keeping a directory that was left unread."""
        return _sort_members(self.file, self.saved_as or "", self.extents())[0] if self.is_lazy else self.storages

    def extents(self, templates: Templates | None = None) -> dict[str, Extent]:
        """Where its members lie, by their names inside the top folder. None of that is kept.

        Pass the same `templates`, at first empty, for files that are alike.
        """
        if self.is_lazy:
            return _read_extents(self.file, templates)
        members = {**self.records, **{STORAGE_FOLDER + key: storage for key, storage in self.storages.items()}}
        return {name: (member.offset, member.nbytes, member.crc) for name, member in members.items()}


class _LazyMembers(Mapping[str, Storage]):
    """A zip's storages or records, listed at their first use."""

    def __init__(self, file: SourceFile, folder: str, of_storages: bool) -> None:
        self._file, self._folder, self._of_storages = file, folder, of_storages

    @cached_property
    def _listed(self) -> dict[str, Storage]:
        storages, records = _sort_members(self._file, self._folder, _read_extents(self._file))
        return storages if self._of_storages else records

    def __getitem__(self, key: str) -> Storage:
        return self._listed[key]

    def __iter__(self) -> Iterator[str]:
        return iter(self._listed)

    def __len__(self) -> int:
        return len(self._listed)


def read_torch_file(path: Path, cache: PickleCache | None = None, lazily: bool = False) -> TorchFile:
    """Parse a file of either format. `lazily` leaves a long zip directory unread until it is needed."""
    with opened(path) as (file, stream):
        source = ReadAhead(stream, file.size)
        start = source.read(0, min(file.size, len(LOCAL_MAGIC)))
        if start == LOCAL_MAGIC:
            return read_zip(file, source, Zip(source, file.size), cache or PickleCache(), lazily)
        if start.startswith(b"\x80"):
            return _read_legacy(file, stream, source)
        raise ValueError("it was not written by torch.save" if start else "it is empty")


def is_class_source(value: Persistent) -> bool:
    """Whether it refers to an `nn.Module` class's source code, as the format before zip does."""
    return isinstance(value.identifier, tuple) and value.identifier[:1] == ("module",)


def persistent_ids(root: Any) -> Iterator[Persistent]:
    return (value for value in walk(root) if isinstance(value, Persistent) and not is_class_source(value))


def _little_endian(source: ReadAhead, members: Directory) -> Directory:
    if (extent := members.extents.get("byteorder")) and ZipRecord(source, "byteorder", *extent).read() != b"little":
        raise ValueError("big-endian files are not supported")
    return members


def _read_extents(file: SourceFile, templates: Templates | None = None) -> dict[str, Extent]:
    with opened(file.path) as (now, stream):
        if (now.size, now.modified_ns, now.inode) != (file.size, file.modified_ns, file.inode):
            raise changed(file.path)
        source = ReadAhead(stream, file.size)
        return _little_endian(source, Zip(source, file.size).list_all(templates)).extents


def _sort_members(
    file: SourceFile, folder: str, extents: dict[str, Extent]
) -> tuple[dict[str, Storage], dict[str, Storage]]:
    storages: dict[str, Storage] = {}
    records: dict[str, Storage] = {}
    for name, extent in extents.items():
        kind = storages if name.startswith(STORAGE_FOLDER) else records
        kind[name.removeprefix(STORAGE_FOLDER)] = Storage(file, f"{folder}/{name}", *extent)
    return storages, records


def read_zip(file: SourceFile, source: ReadAhead, archive: Zip, cache: PickleCache, lazily: bool = False) -> TorchFile:
    lazily = lazily and archive.count > MANY_MEMBERS
    folder, extents = _little_endian(source, archive.list_first(_LEADING_MEMBERS) if lazily else archive.list_all())
    if lazily and not extents.get("data.pkl", (0, 0, None))[2]:
        return read_zip(file, source, archive, cache)
    root = cache.load(ZipRecord(source, f"{folder}/data.pkl", *extents["data.pkl"]))
    if lazily:
        return TorchFile(file, root, _LazyMembers(file, folder, True), _LazyMembers(file, folder, False), folder)
    return TorchFile(file, root, *_sort_members(file, folder, extents), folder)


def _read_legacy(file: SourceFile, stream: BinaryIO, source: ReadAhead) -> TorchFile:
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
        nbytes = sizes[key][1]
        if offset + 8 + nbytes > file.size:
            raise ValueError("it ends early, so it was probably truncated")
        storages[key] = Storage(file, key, offset + 8, nbytes)
        offset += 8 + nbytes
    lengths = source.read_each([(storage.offset - 8, 8) for storage in storages.values()])
    for key, length in zip(storages, lengths, strict=True):
        if struct.unpack("<q", length) != (sizes[key][0],):
            raise ValueError(f"the storage {key} does not have the length that the pickle gives")
    return TorchFile(file, root, storages, {}, None)
