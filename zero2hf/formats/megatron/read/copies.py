"""Checks that what Megatron keeps on several ranks is the same on each."""

from __future__ import annotations

from collections.abc import Sequence

from zero2hf.engine.blocks import known_crc, storages_of
from zero2hf.engine.compare import compare
from zero2hf.engine.reader import Reader
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import RESTORE
from zero2hf.formats.megatron.state import Copy


def _disagreement(copy: Copy) -> CheckpointError:
    used, other = (storages_of([tensor])[0].file.path for tensor in (copy.used, copy.other))
    return CheckpointError(
        f"{copy.name} in {other} differs from the copy in {used}, so the files are damaged or of different saves. "
        f"{RESTORE}"
    )


def check_copies(copies: Sequence[Copy], threads: int) -> None:
    for copy in copies:
        if (copy.used.shape, copy.used.dtype) != (copy.other.shape, copy.other.dtype):
            raise _disagreement(copy)
    if unproven := [
        copy for copy in copies if known_crc(copy.used) is None or known_crc(copy.used) != known_crc(copy.other)
    ]:
        with Reader(threads, checksums=False) as reader:
            gaps = compare([(copy.used, copy.other) for copy in unproven], reader, lambda _: None)
        for copy, gap in zip(unproven, gaps, strict=True):
            if gap.elements:
                raise _disagreement(copy)
