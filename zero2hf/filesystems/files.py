"""Opening input files, so that whatever goes wrong becomes an error that names the file."""

from __future__ import annotations

import io
import json
import os
import stat
import struct
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from pathlib import Path
from typing import Any, BinaryIO

from zero2hf import limits
from zero2hf.errors import CheckpointError
from zero2hf.filesystems import peer
from zero2hf.tensors import SourceFile, Storage

RESTORE = "Copy it again from its source, or use another step."
_BUFFER_BYTES = 2**16

# What parsing raises when the bytes are not what the format promises.
MALFORMED = (
    ValueError,
    TypeError,
    LookupError,
    AttributeError,
    ArithmeticError,
    RecursionError,
    struct.error,
)


class LimitExceeded(ValueError):
    def __init__(self, what: str, limit: int) -> None:
        super().__init__(f"{what} is beyond the limit of {limit:,}")


def unreadable(path: Path, error: OSError) -> CheckpointError:
    return CheckpointError(
        f"{path} cannot be read: {error.strerror or error}. Check the path, its permissions and its file system."
    )


def damaged(path: Path, cause: object) -> CheckpointError:
    return CheckpointError(f"{path} is damaged: {cause}. {RESTORE}")


def changed(path: Path) -> CheckpointError:
    return CheckpointError(f"{path} changed while it was being read. Wait until nothing writes to it, then run again.")


@contextmanager
def blaming(path: Path) -> Iterator[None]:
    """Put the failure of code that interprets a file's content down to that file."""
    try:
        yield
    except OSError as error:
        raise unreadable(path, error) from error
    except KeyError as error:
        raise damaged(path, f"it lacks the entry {error}") from error
    except MALFORMED as error:
        raise damaged(path, error) from error


@contextmanager
def opened(path: Path) -> Iterator[tuple[SourceFile, BinaryIO]]:
    with blaming(path):
        if remote := peer.peer_of(path):
            raw = peer.RemoteFile(remote, path)
            yield raw.file, io.BufferedReader(raw, _BUFFER_BYTES)
            return
        if not stat.S_ISREG(os.stat(path).st_mode):  # opening a pipe would block
            raise ValueError("it is not a regular file")
        with open(path, "rb", _BUFFER_BYTES) as stream:
            status = os.fstat(stream.fileno())
            yield SourceFile(path, status.st_size, status.st_mtime_ns, status.st_ino), stream


def whole_file(path: Path, crc: int | None = None) -> Storage:
    with opened(path) as (file, _):
        return Storage(file, "its content", 0, file.size, crc)


def read_at(stream: BinaryIO, offset: int, nbytes: int) -> bytes:
    raw = getattr(stream, "raw", None)
    pread = raw.pread if isinstance(raw, peer.RemoteFile) else partial(os.pread, stream.fileno())
    data = pread(nbytes, offset)
    while len(data) < nbytes:
        if not (more := pread(nbytes - len(data), offset + len(data))):
            raise ValueError("it ends early, so it was probably truncated")
        data += more
    return data


def read_small(path: Path) -> bytes:
    with opened(path) as (file, stream):
        if file.size > limits.HEADER_BYTES:
            raise LimitExceeded("its size", limits.HEADER_BYTES)
        return stream.read()


def read_json(path: Path) -> dict[str, Any]:
    return parse_json(path, read_small(path))


def parse_json(path: Path, data: bytes) -> dict[str, Any]:
    with blaming(path):
        content = json.loads(data)  # given bytes, json honours a byte order mark
        if not isinstance(content, dict):
            raise ValueError("it holds no JSON object")
        return content


def read_line(path: Path) -> str:
    """The text of a one-line file, however an editor or shell left it."""
    with blaming(path):
        data = read_small(path)
        return data.decode(json.detect_encoding(data)).strip()


def list_folder(folder: Path) -> list[str]:
    """Sorted names, less the hidden ones: `._*`, `.nfs*` and rsync's partial files are no part of a save."""
    try:
        remote = peer.peer_of(folder)
        names = remote.listing(peer.local_part(folder)) if remote else os.listdir(folder)
        return sorted(name for name in names if not name.startswith("."))
    except OSError as error:
        raise unreadable(folder, error) from error


def exists(path: Path) -> bool:
    if remote := peer.peer_of(path):
        with suppress(OSError):
            return bool(remote.status(peer.local_part(path)))
    return os.path.exists(path)


def absolute(path: str | os.PathLike[str]) -> Path:
    return Path(os.path.abspath(os.path.expanduser(path)))


def is_plain_name(name: str) -> bool:
    """Whether joining `name` to a folder stays inside it."""
    return name not in ("", ".", "..") and not any(character in name for character in "/\\\0")
