"""`.metadata`, the table of contents of a `torch.distributed.checkpoint` folder: read and written."""

from __future__ import annotations

from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

from zero2hf.containers.pickles import pickler, unpickler
from zero2hf.containers.pickles.records import Global, Instance, as_attributes, as_int, as_list, as_mapping, as_named
from zero2hf.containers.torch_records import as_shape
from zero2hf.filesystems.files import is_plain_name, opened
from zero2hf.tensors import Shape, SourceFile

NAME = ".metadata"
_PACKAGE = "torch.distributed.checkpoint"


class Item(NamedTuple):
    """A whole `torch.save` zip somewhere in a `.distcp` file."""

    file: str
    offset: int
    nbytes: int


class Chunk(NamedTuple):
    offsets: Shape
    sizes: Shape
    item: Item


class Chunked(NamedTuple):
    dtype: str  # torch's name
    shape: Shape
    chunks: list[Chunk]


@dataclass(frozen=True)
class Contents:
    tensors: dict[str, Chunked]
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


def _chunked(key: str, fields: dict[Any, Any], items: dict[tuple[str, Shape], Item]) -> Chunked:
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
    return Chunked(dtype.name, shape, chunks)


def read_contents(path: Path) -> tuple[SourceFile, Contents]:
    with opened(path) as (file, stream):
        root = as_attributes(unpickler.load(stream))
        items = {}
        for index, place in as_mapping(root["storage_data"]).items():
            fields = as_attributes(index)
            items[str(fields["fqn"]), _offsets(fields.get("offset"))] = _item(place)
        contents = Contents({}, {})
        for key, entry in as_named(root["state_dict_metadata"]).items():
            if entry.kind.endswith("BytesStorageMetadata"):
                contents.objects[key] = items[key, ()]
            else:
                contents.tensors[key] = _chunked(key, as_attributes(entry), items)
        return file, contents


def _object(name: str, state: Any = None) -> Instance:
    module, _, kind = f"{_PACKAGE}.{name}".rpartition(".")
    return Instance(Global(module, kind), (), by_new=True, states=None if state is None else [state])


def _size(shape: Shape) -> Instance:
    return Instance(Global("torch", "Size"), (shape,))


def contents_to_bytes(contents: Contents) -> bytes:
    strided = Instance(Global("torch.serialization", "_get_layout"), ("torch.strided",))
    contiguous = Instance(Global(f"{_PACKAGE}.metadata", "_MEM_FORMAT_ENCODING"), (0,))
    entries, places = {}, {}

    def place(key: str, offsets: Instance | None, item: Item) -> None:
        index = _object("metadata.MetadataIndex", {"fqn": key, "offset": offsets, "index": None})
        where = {"relative_path": item.file, "offset": item.offset, "length": item.nbytes}
        places[index] = _object("filesystem._StorageInfo", where)

    for key, tensor in contents.tensors.items():
        chunks = []
        for offsets, sizes, item in tensor.chunks:
            chunks.append(_object("metadata.ChunkStorageMetadata", {"offsets": _size(offsets), "sizes": _size(sizes)}))
            place(key, _size(offsets), item)
        properties = _object(
            "metadata.TensorProperties", (Global("torch", tensor.dtype), strided, False, contiguous, False)
        )
        fields = {"properties": properties, "size": _size(tensor.shape), "chunks": chunks}
        entries[key] = _object("metadata.TensorStorageMetadata", fields)
    for key, item in contents.objects.items():
        entries[key] = _object("metadata.BytesStorageMetadata")
        place(key, None, item)
    return pickler.dumps(_object("metadata.Metadata", {"state_dict_metadata": entries, "storage_data": places}))
