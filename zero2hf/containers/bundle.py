"""Many small storages of one file, addressed as one.

A frozen model on a thousand ranks is a million storages of a few bytes. Bundled, they are read, merged
and checksummed as the flat masters are.
"""

from __future__ import annotations

from array import array
from bisect import bisect_left, bisect_right
from collections.abc import Callable, Iterable, Mapping, Sequence
from dataclasses import dataclass
from itertools import accumulate

from zlib_ng import zlib_ng

from zero2hf.containers.zip_reader import Extent
from zero2hf.tensors import SourceFile, Storage

ReadInto = Callable[[SourceFile, int, memoryview], None]
_HEADER_BYTES = 512  # more than a zip puts between two members


@dataclass(frozen=True, eq=False, slots=True)
class Bundle(Storage):
    """A storage whose content is that of its members end to end, and whose `crc` is combined from theirs.

    The members ascend in the file, with headers between them: `offset` is only where the first one lies.
    """

    edges: Sequence[int] = ()  # where each member starts in the bundle, and where the last one ends
    offsets: Sequence[int] = ()  # and where it starts in the file
    crcs: Sequence[int] = ()

    def members(self, offset: int, nbytes: int) -> range:
        """The numbers of the members that a range touches."""
        return range(bisect_right(self.edges, offset) - 1, bisect_left(self.edges, offset + nbytes))

    def in_file(self, offset: int, nbytes: int) -> tuple[list[int], list[int]]:
        """Where the pieces of a range start and stop in the file."""
        members, edges = self.members(offset, nbytes), self.edges
        starts = [self.offsets[member] for member in members]
        stops = [start + edges[member + 1] - edges[member] for start, member in zip(starts, members, strict=True)]
        starts[0] += offset - edges[members.start]
        stops[-1] -= edges[members.stop] - offset - nbytes
        return starts, stops

    def gather(self, file: SourceFile, offset: int, out: memoryview, read_into: ReadInto) -> None:
        starts, stops = self.in_file(offset, len(out))
        first, extent = starts[0], stops[-1] - starts[0]
        if len(starts) > 1 and extent <= len(out) + _HEADER_BYTES * len(starts):
            window = memoryview(bytearray(extent))
            read_into(file, first, window)
            out[:] = b"".join([window[start - first : stop - first] for start, stop in zip(starts, stops, strict=True)])
            return
        for start, stop in zip(starts, stops, strict=True):
            read_into(file, start, out[: stop - start])
            out = out[stop - start :]


def edges_of(sizes: Iterable[int]) -> Sequence[int]:
    return (0, *accumulate(sizes))


def bundle_of(
    file: SourceFile, extents: Mapping[str, Extent], names: Sequence[str], edges: Sequence[int]
) -> Bundle | None:
    """The bundle of the members `names`, if they have CRCs and the sizes that `edges` give, and ascend."""
    offsets, crcs, combined, end = array("q"), array("I"), 0, 0
    for name, start, stop in zip(names, edges, edges[1:], strict=False):
        offset, nbytes, crc = extents[name]
        if crc is None or nbytes != stop - start or offset < end:
            return None
        offsets.append(offset)
        crcs.append(crc)
        combined, end = zlib_ng.crc32_combine(combined, crc, nbytes), offset + nbytes
    label = names[0] if len(names) == 1 else f"one of {names[0]} to {names[-1]}"
    return Bundle(file, label, offsets[0], edges[-1], combined, edges, offsets, crcs)


def ranges_of(storage: Storage, offset: int, nbytes: int) -> Iterable[tuple[int, int]]:
    """The starts and stops in its file of a range in any storage."""
    if isinstance(storage, Bundle):
        return zip(*storage.in_file(offset, nbytes), strict=True)
    return [(storage.offset + offset, storage.offset + offset + nbytes)]


def read_storage(file: SourceFile, storage: Storage, offset: int, out: memoryview, read_into: ReadInto) -> None:
    """Fill `out` from `offset` in any storage. `file` is its file, as this process sees it."""
    if isinstance(storage, Bundle):
        storage.gather(file, offset, out, read_into)
    else:
        read_into(file, storage.offset + offset, out)
