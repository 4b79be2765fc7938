"""Reads and lays out `torch.distributed.checkpoint` (DCP) folders.

`.metadata` lists each tensor's chunks and where they lie. A `.distcp` file is `torch.save` zips end to end.
"""

from __future__ import annotations

from collections.abc import Callable, Iterable, Sequence
from dataclasses import dataclass, replace
from itertools import accumulate, islice
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf.containers.layout import FileLayout, Piece
from zero2hf.containers.pickles import pickler, unpickler
from zero2hf.containers.pickles.cache import PickleCache
from zero2hf.containers.pickles.records import Global, Instance, as_attributes, as_int, as_list, as_mapping, as_named
from zero2hf.containers.read_ahead import ReadAhead
from zero2hf.containers.torch_file import TorchFile, read_zip
from zero2hf.containers.torch_records import as_shape
from zero2hf.containers.zip_reader import Zip
from zero2hf.filesystems.files import is_plain_name, opened
from zero2hf.tensors import LazyTensor, Shape, SourceFile, join

NAME = ".metadata"
_PACKAGE = "torch.distributed.checkpoint"


class Item(NamedTuple):
    """A whole `torch.save` zip somewhere in a `.distcp` file."""

    file: str
    offset: int
    nbytes: int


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

    @property
    def items(self) -> list[tuple[str, Item]]:
        chunks = ((key, chunk.item) for key, tensor in self.tensors.items() for chunk in tensor.chunks)
        return [*chunks, *self.objects.items()]


def _offsets(value: Any) -> Shape:
    return tuple(map(as_int, as_list(value)))


def _item(value: Any) -> Item:
    fields = as_attributes(value)
    name = fields["relative_path"]
    if not isinstance(name, str) or not is_plain_name(name):
        raise ValueError("it names a file outside its folder")
    if fields.get("transform_descriptors"):
        raise ValueError(f"it says that {name} is compressed or encrypted, which Megatron never does")
    return Item(name, as_int(fields["offset"]), as_int(fields["length"]))


def _tensor_metadata(key: str, fields: dict[Any, Any], items: dict[tuple[str, Shape], Item]) -> TensorMetadata:
    properties = fields["properties"].states[-1]
    dtype = properties["dtype"] if isinstance(properties, dict) else properties[0]
    shape, chunks = as_shape(fields["size"]), []
    for chunk in map(as_attributes, as_list(fields["chunks"])):
        offsets, sizes = _offsets(chunk["offsets"]), as_shape(chunk["sizes"])
        if not len(offsets) == len(sizes) == len(shape):
            raise ValueError(f"a chunk of {key} has another number of axes than the tensor")
        if (key, offsets) not in items:
            raise ValueError(f"it does not say where the chunk of {key} at {list(offsets)} is")
        chunks.append(Chunk(offsets, sizes, items[key, offsets]))
    return TensorMetadata(dtype.name, shape, chunks)


def read_metadata(path: Path) -> tuple[SourceFile, Metadata]:
    with opened(path) as (file, stream):
        root = as_attributes(unpickler.load(stream))
        items = {}
        for index, info in as_mapping(root["storage_data"]).items():
            fields = as_attributes(index)
            items[str(fields["fqn"]), _offsets(fields.get("offset"))] = _item(info)
        metadata = Metadata({}, {})
        for key, entry in as_named(root["state_dict_metadata"]).items():
            if entry.kind.endswith("BytesStorageMetadata"):
                metadata.objects[key] = items[key, ()]
            else:
                metadata.tensors[key] = _tensor_metadata(key, as_attributes(entry), items)
        return file, metadata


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


def join_chunks(
    key: str, shape: Shape, chunks: Sequence[Chunk], read: Callable[[Chunk], LazyTensor], axis: int = 0
) -> LazyTensor:
    """The tensor that `chunks` cover exactly, or `ValueError`. Megatron itself would load a gap as zeros."""
    if axis == len(shape):
        if len(chunks) != 1:
            raise ValueError(f"the chunks of {key} {'overlap' if chunks else 'leave a gap'}")
        return read(chunks[0])
    bands: dict[tuple[int, int], list[Chunk]] = {}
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


def dump_metadata(metadata: Metadata) -> bytes:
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
    return pickler.dumps(_object("metadata.Metadata", {"state_dict_metadata": entries, "storage_data": storage_data}))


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
