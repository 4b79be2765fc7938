"""Reads and lays out `torch.distributed.checkpoint` (DCP) folders.

`.metadata` lists each tensor's chunks and where they lie. A `.distcp` file is `torch.save` zips end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Mapping, Sequence
from contextlib import suppress
from dataclasses import dataclass, field, replace
from itertools import accumulate, islice
from pathlib import Path, PurePath
from typing import Any, NamedTuple, Protocol, TypeVar

from zero2hf import limits
from zero2hf.containers import dcp_pickle
from zero2hf.containers.dcp_pickle import Box, Index
from zero2hf.containers.dcp_pickle import Item as Item
from zero2hf.containers.layout import FileLayout, Piece
from zero2hf.containers.pickles import pickler
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import (
    Global,
    Instance,
    as_attributes,
    as_int,
    as_list,
    as_mapping,
    as_named,
    scalar,
)
from zero2hf.containers.read_ahead import ReadAhead, Span
from zero2hf.containers.torch_file import TorchFile, read_zip
from zero2hf.containers.torch_records import as_shape
from zero2hf.containers.zip_reader import CENTRAL_MAGIC, Zip
from zero2hf.filesystems.files import MALFORMED, LimitExceeded, damaged, is_plain_name, opened, source_file
from zero2hf.tensors import LazyTensor, Shape, SourceFile, Storage, Stored, join

NAME = ".metadata"
_TAIL_MOST = 2**12  # what follows the values in the zip of a chunk
_PACKAGE = "torch.distributed.checkpoint"


class Chunk(NamedTuple):
    """A box of a tensor, and the item that holds it."""

    offsets: Shape
    sizes: Shape
    item: Item


class TensorMetadata(NamedTuple):
    dtype: str  # torch's name
    shape: Shape
    chunks: list[Chunk]


@dataclass(frozen=True)
class Metadata:
    """What `.metadata` lists, by key."""

    tensors: dict[str, TensorMetadata]
    objects: dict[str, Item]
    # Where each key stood in the nested state dict, if that was flattened.
    paths: dict[str, tuple[str | int, ...]] = field(default_factory=dict)
    saved_as: str | None = None  # the name of the folder at the time

    @property
    def items(self) -> list[tuple[str, Item]]:
        chunks = ((key, chunk.item) for key, tensor in self.tensors.items() for chunk in tensor.chunks)
        return [*chunks, *self.objects.items()]


def _offsets(value: Any) -> Shape:
    return tuple(map(as_int, as_list(value)))


def _item(value: Any) -> Item:
    if isinstance(value, Item):
        return value
    fields = as_attributes(value)
    if not isinstance(name := fields["relative_path"], str):
        raise TypeError("something else stands where a file's name belongs")
    if fields.get("transform_descriptors"):
        raise ValueError(f"it says that {name} is compressed or encrypted, which is not supported")
    return Item(name, as_int(fields["offset"]), as_int(fields["length"]))


def _index(value: Any) -> Index:
    if isinstance(value, Index):
        return value
    fields = as_attributes(value)
    if not isinstance(key := fields["fqn"], str):
        raise TypeError("something else stands where a name belongs")
    return Index(key, _offsets(fields.get("offset")))


def _box(value: Any) -> Box:
    if isinstance(value, Box):
        return value
    fields = as_attributes(value)
    return Box(_offsets(fields["offsets"]), as_shape(fields["sizes"]))


def _tensor_metadata(key: str, fields: dict[Any, Any], items: dict[tuple[str, Shape], Item]) -> TensorMetadata:
    properties = fields["properties"].states[-1]
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape, chunks = as_shape(fields["size"]), []
    for offsets, sizes in map(_box, as_list(fields["chunks"])):
        if not len(offsets) == len(sizes) == len(shape):
            raise ValueError(f"a chunk of {key} has another number of axes than the tensor")
        if (item := items.get((key, offsets))) is None:
            raise ValueError(f"it does not say where the chunk of {key} at {list(offsets)} is")
        chunks.append(Chunk(offsets, sizes, item))
    return TensorMetadata(dtype.name, shape, chunks)


def _paths(planner_data: Any) -> dict[str, tuple[str | int, ...]]:
    """Another planner than torch's own may keep anything here."""
    entries = planner_data.items() if isinstance(planner_data, dict) else ()
    return {
        key: path
        for key, path in entries
        if isinstance(path, tuple)
        and len(path) <= limits.NESTING
        and all(isinstance(scalar(part), (str, int)) for part in path)
        and ".".join(map(str, path)) == key
    }


def _saved_as(storage_meta: Any) -> str | None:
    with suppress(*MALFORMED):
        folder = as_attributes(storage_meta)["checkpoint_id"]
        return PurePath(folder if isinstance(folder, str) else folder.arguments[-1]).name
    return None


def _parse_metadata(data: bytes) -> Metadata:
    root = as_attributes(dcp_pickle.loads(data))
    items: dict[tuple[str, Shape], Item] = {
        _index(index): _item(info) for index, info in as_mapping(root["storage_data"]).items()
    }
    if not all(map(is_plain_name, {item.file for item in items.values()})):
        raise ValueError("it names a file outside its folder")
    entries = as_named(root["state_dict_metadata"])
    if len(entries) > limits.ENTRIES:
        raise LimitExceeded("its number of tensors", limits.ENTRIES)
    metadata = Metadata({}, {}, _paths(root.get("planner_data")), _saved_as(root.get("storage_meta")))
    listed = 0
    for key, entry in entries.items():
        if entry.kind.endswith("BytesStorageMetadata"):
            metadata.objects[key] = items[key, ()]
            continue
        listed += len(as_list(as_attributes(entry)["chunks"]))
        if listed > limits.PICKLE_OPERATIONS:  # many tensors can share one long list
            raise LimitExceeded("its number of chunks", limits.PICKLE_OPERATIONS)
        metadata.tensors[key] = _tensor_metadata(key, as_attributes(entry), items)
    return metadata


def read_metadata(path: Path) -> tuple[SourceFile, Metadata]:
    with opened(path) as (file, stream):
        if file.size > limits.PICKLE_BYTES:
            raise LimitExceeded("its pickle's size", limits.PICKLE_BYTES)
        return file, _parse_metadata(stream.read())


def require_whole(files: Mapping[str, Path], items: Iterable[Item]) -> None:
    """Refuse a `.distcp` file that ends before its last item."""
    ends: dict[str, int] = {}
    for name, offset, nbytes in items:
        if offset + nbytes > ends.get(name, -1):
            ends[name] = offset + nbytes
    for name, end in ends.items():
        if (size := source_file(files[name]).size) < end:
            raise damaged(files[name], f"it has {size:,} of {end:,} bytes, so it was probably truncated")


def _read_item(file: SourceFile, source: ReadAhead, key: str, item: Item, cache: PickleCache) -> TorchFile:
    try:
        archive = Zip(source, item.nbytes, item.offset)
    except ValueError as error:
        raise ValueError(f"no zip lies where {key} should be ({error})") from error
    found = read_zip(file, source, archive, cache)
    storages, records = (
        {name: replace(member, name=key) for name, member in members.items()}
        for members in (found.storages, found.records)
    )
    return TorchFile(file, found.root, storages, records, None)


def read_items(path: Path, items: Iterable[tuple[str, Item]], cache: PickleCache) -> dict[Item, TorchFile]:
    """Parse the zips of one `.distcp` file. Each comes with its key, which errors name."""
    with opened(path) as (file, stream):
        source = ReadAhead(stream, file.size)
        return {item: _read_item(file, source, key, item, cache) for key, item in items}


class _Template(NamedTuple):
    """What the zips of equal chunks have in common: all before their values, and the directory's entry for those."""

    head: bytes
    entry: tuple[bytes, bytes]  # on either side of the CRC
    entry_at: int  # from the end of the values
    tensor: Stored

    @staticmethod
    def of(source: ReadAhead, item: Item, tensor: LazyTensor) -> _Template | None:
        if not isinstance(tensor, Stored) or not (crc := tensor.storage.crc):
            return None
        storage = tensor.storage
        end = storage.offset + storage.nbytes
        if max(storage.offset - item.offset, item.offset + item.nbytes - end) > _TAIL_MOST:
            return None
        head = source.read(item.offset, storage.offset - item.offset)
        tail = source.read(end, item.offset + item.nbytes - end)
        name_at = tail.find(b"/data/0")
        at = tail.rfind(CENTRAL_MAGIC, 0, max(name_at, 0))
        if at < 0 or b"/data.pkl" not in head or tail[at + 16 : at + 20] != crc.to_bytes(4, "little"):
            return None
        return _Template(head, (tail[at : at + 16], tail[at + 20 : name_at + len("/data/0")]), at, tensor)

    def spans(self, item: Item) -> tuple[Span, Span]:
        entry = item.offset + len(self.head) + self.tensor.storage.nbytes + self.entry_at
        return (item.offset, len(self.head)), (entry, len(self.entry[0]) + 4 + len(self.entry[1]))

    def fit(self, file: SourceFile, key: str, item: Item, head: bytes, entry: bytes) -> Stored | None:
        crc, like = int.from_bytes(entry[16:20], "little"), self.tensor
        if head != self.head or (entry[:16], entry[20:]) != self.entry or not crc:
            return None
        storage = Storage(file, key, item.offset + len(head), like.storage.nbytes, crc)
        return Stored(storage, like.dtype, like.shape, like.offset)


class ChunkReader:
    """Finds the tensors in `.distcp` files. Of the chunks that have one dtype and shape, it parses only the first."""

    def __init__(self) -> None:
        self._cache = PickleCache()
        self._templates: dict[tuple[str, Shape, int], _Template | None] = {}

    def _parse(self, file: SourceFile, source: ReadAhead, key: str, dtype: str, chunk: Chunk) -> LazyTensor:
        found = _read_item(file, source, key, chunk.item, self._cache)
        tensor = found.tensor(found.root)
        if (tensor.shape, tensor.dtype.name) != (chunk.sizes, dtype):
            raise ValueError(f"its chunk of {key} is not of the shape and dtype that {NAME} gives")
        return tensor

    def read(self, path: Path, chunks: Iterable[tuple[str, str, Chunk]]) -> list[LazyTensor]:
        """The tensor of each chunk in one file. Each comes with its key and dtype, best in the file's order."""
        with opened(path) as (file, stream):
            source, wanted = ReadAhead(stream, file.size), []
            for key, dtype, chunk in chunks:
                if (kind := (dtype, chunk.sizes, chunk.item.nbytes)) not in self._templates:
                    tensor = self._parse(file, source, key, dtype, chunk)
                    self._templates[kind] = _Template.of(source, chunk.item, tensor)
                wanted.append((key, dtype, chunk, self._templates[kind]))
            spans = [span for _, _, chunk, template in wanted if template for span in template.spans(chunk.item)]
            found = iter(source.read_each(spans))
            return [
                (template and template.fit(file, key, chunk.item, next(found), next(found)))
                or self._parse(file, source, key, dtype, chunk)
                for key, dtype, chunk, template in wanted
            ]


class _Placed(Protocol):
    @property
    def offsets(self) -> Shape: ...

    @property
    def sizes(self) -> Shape: ...


AnyChunk = TypeVar("AnyChunk", bound=_Placed)


def join_chunks(
    key: str, shape: Shape, chunks: Sequence[AnyChunk], read: Callable[[AnyChunk], LazyTensor], axis: int = 0
) -> LazyTensor:
    """The tensor that `chunks` cover exactly, or `ValueError`. torch itself would load a gap as zeros."""
    if axis == len(shape):
        if len(chunks) != 1:
            raise ValueError(f"the chunks of {key} {'overlap' if chunks else 'leave a gap'}")
        return read(chunks[0])
    if len(chunks) == 1 and chunks[0].sizes[axis:] == shape[axis:] and not any(chunks[0].offsets[axis:]):
        return read(chunks[0])
    bands: dict[tuple[int, int], list[AnyChunk]] = {}
    for chunk in chunks:
        if 0 not in chunk.sizes:
            bands.setdefault((chunk.offsets[axis], chunk.sizes[axis]), []).append(chunk)
    end = 0
    for start, length in (*sorted(bands), (shape[axis], 0)):
        if start != end:
            problem = "leave a gap" if start > end else "overlap" if length else "reach beyond it"
            raise ValueError(f"the chunks of {key} {problem} at {min(start, end)} on axis {axis}")
        end += length
    return join([join_chunks(key, shape, bands[band], read, axis + 1) for band in sorted(bands)], axis)


def _object(name: str, state: Any = None) -> Instance:
    module, _, kind = f"{_PACKAGE}.{name}".rpartition(".")
    return Instance(Global(module, kind), (), by_new=True, states=None if state is None else [state])


def _size(shape: Shape) -> Instance:
    return Instance(Global("torch", "Size"), (shape,))


def dump_metadata(metadata: Metadata, dumps: Callable[[Instance], bytes] = pickler.dumps) -> bytes:
    """The pickle that torch would write as `.metadata`."""
    strided = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Instance(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    entries, storage_data = {}, {}

    def record(key: str, offsets: Instance | None, item: Item) -> None:
        index = _object("metadata.MetadataIndex", {"fqn": key, "offset": offsets, "index": None})
        where = {"relative_path": item.file, "offset": item.offset, "length": item.nbytes}
        storage_data[index] = _object("filesystem._StorageInfo", where)

    for key, tensor in metadata.tensors.items():
        chunks = []
        for offsets, sizes, item in tensor.chunks:
            chunks.append(_object("metadata.ChunkStorageMetadata", {"offsets": _size(offsets), "sizes": _size(sizes)}))
            record(key, _size(offsets), item)
        properties = _object(
            "metadata.TensorProperties", (Global("torch", tensor.dtype), strided, False, contiguous, False)
        )
        fields = {"properties": properties, "size": _size(tensor.shape), "chunks": chunks}
        entries[key] = _object("metadata.TensorStorageMetadata", fields)
    for key, item in metadata.objects.items():
        entries[key] = _object("metadata.BytesStorageMetadata")
        record(key, None, item)
    state: dict[str, Any] = {"state_dict_metadata": entries, "storage_data": storage_data}
    if metadata.paths:
        state["planner_data"] = metadata.paths
    if metadata.saved_as:
        state["storage_meta"] = _object("metadata.StorageMeta", {"checkpoint_id": metadata.saved_as, "modules": []})
    return dumps(_object("metadata.Metadata", state))


def distcp_layout(zips: Sequence[FileLayout]) -> FileLayout:
    """A `.distcp` file that holds `zips`."""
    starts = [0, *accumulate(layout.size for layout in zips)]
    placed = list(zip(starts, zips, strict=False))

    def closing(crcs: Sequence[int]) -> list[Piece]:
        remaining = iter(crcs)
        return [
            (start + offset, data)
            for start, layout in placed
            if layout.closing
            for offset, data in layout.closing(list(islice(remaining, len(layout.placements))))
        ]

    pieces = [(start + offset, data) for start, layout in placed for offset, data in layout.pieces]
    placements = [each._replace(offset=start + each.offset) for start, layout in placed for each in layout.placements]
    return FileLayout(starts[-1], pieces, placements, closing)
