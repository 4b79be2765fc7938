"""A folder of small files that exists only in memory."""

from __future__ import annotations

import errno
import io
import os
import stat
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import BinaryIO


@dataclass(frozen=True)
class MemoryFolder:
    """To be `mounted` under a label, which is the folder's path."""

    files: Mapping[str, bytes]

    def _content(self, path: Path) -> bytes:
        if len(path.parts) != 2 or path.name not in self.files:
            raise FileNotFoundError(errno.ENOENT, os.strerror(errno.ENOENT), str(path))
        return self.files[path.name]

    def listing(self, folder: Path) -> list[str]:
        return list(self.files) if stat.S_ISDIR(self.stat(folder).st_mode) else []

    def stat(self, path: Path, follow_links: bool = True) -> os.stat_result:
        kind, size = (stat.S_IFDIR, 0) if len(path.parts) == 1 else (stat.S_IFREG, len(self._content(path)))
        return os.stat_result((kind | 0o555, 0, 0, 1, 0, 0, size, 0, 0, 0), {"st_mtime_ns": 0})

    def open(self, path: Path) -> tuple[os.stat_result, BinaryIO]:
        return self.stat(path), io.BytesIO(self._content(path))
