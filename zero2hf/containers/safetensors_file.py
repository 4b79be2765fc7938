"""Reads and lays out safetensors headers. The library maps whole files and hides where tensors lie."""

from __future__ import annotations

import json
import math
import re
import struct
from collections.abc import Mapping
from pathlib import Path
from typing import Any, BinaryIO

from zero2hf import limits
from zero2hf.containers.layout import FileLayout, Placement
from zero2hf.containers.pickles.records import as_int
from zero2hf.containers.torch_records import as_shape
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import LimitExceeded, opened, read_at
from zero2hf.tensors import LazyTensor, Storage, Stored, dtypes

_SURROGATE = re.compile("[\ud800-\udfff]")  # a pickle may hold one, but UTF-8 cannot


def _read_header(stream: BinaryIO) -> tuple[Any, int]:
    (nbytes,) = struct.unpack("<Q", read_at(stream, 0, 8))
    if nbytes > limits.HEADER_BYTES:
        raise LimitExceeded("the size of its header", limits.HEADER_BYTES)
    return json.loads(read_at(stream, 8, nbytes)), nbytes


def read_metadata(path: Path) -> dict[str, str]:
    """The `__metadata__` of a file's header."""
    with opened(path) as (_, stream):
        return dict(_read_header(stream)[0].get("__metadata__") or {})


def read_safetensors(path: Path) -> dict[str, Stored]:
    with opened(path) as (file, stream):
        header, header_bytes = _read_header(stream)
        header.pop("__metadata__", None)
        if len(header) > limits.ENTRIES:
            raise LimitExceeded("its number of tensors", limits.ENTRIES)
        tensors, end = {}, 8 + header_bytes
        for name, entry in sorted(header.items(), key=lambda item: item[1]["data_offsets"]):
            if entry["dtype"] not in dtypes.BY_CODE:
                raise ValueError(f"the dtype of {name} is not supported")
            dtype, shape = dtypes.BY_CODE[entry["dtype"]], as_shape(entry["shape"])
            start, stop = (8 + header_bytes + as_int(offset) for offset in entry["data_offsets"])
            if start != end or stop - start != math.prod(shape) * dtype.itemsize:
                raise ValueError(f"the offsets of {name} do not fit its shape and its neighbours")
            tensors[name] = Stored(Storage(file, name, start, stop - start), dtype, shape)
            end = stop
        if end != file.size:
            raise ValueError(f"it has {file.size:,} bytes where its header promises {end:,}")
        return tensors


def safetensors_layout(tensors: Mapping[str, LazyTensor], metadata: Mapping[str, str] | None = None) -> FileLayout:
    """Byte for byte what `safetensors.torch.save_file` writes for transformers."""
    rank = {dtype: index for index, dtype in enumerate(dtypes.ALL)}
    header: dict[str, object] = {"__metadata__": {"format": "pt", **(metadata or {})}}
    starts, end = {}, 0
    for name in sorted(tensors, key=lambda name: (rank[tensors[name].dtype], name)):
        if name == "__metadata__" or _SURROGATE.search(name):
            raise CheckpointError(f"A safetensors file cannot hold a tensor named '{name}'. Pass --format bin.")
        tensor = tensors[name]
        starts[name], end = end, end + tensor.nbytes
        header[name] = {
            "dtype": tensor.dtype.code,
            "shape": tensor.shape,
            "data_offsets": [starts[name], end],
        }
    text = json.dumps(header, separators=(",", ":"), ensure_ascii=False).encode()
    text += b" " * (-len(text) % 8)
    head = struct.pack("<Q", len(text)) + text
    placements = [Placement(name, tensors[name], len(head) + start) for name, start in starts.items()]
    return FileLayout(len(head) + end, [(0, head)], placements)
