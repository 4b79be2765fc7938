"""Looks at and reads files on any file system. Whatever goes wrong becomes an error that names the file."""

from __future__ import annotations

import atexit
import hashlib
import json
import os
import shutil
import stat
import struct
import tempfile
from collections.abc import Collection, Iterable, Iterator
from contextlib import contextmanager
from fnmatch import fnmatchcase
from functools import cache, partial
from pathlib import Path
from typing import Any, BinaryIO

from zero2hf import limits
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.base import file_system_of, is_local
from zero2hf.filesystems.buckets.file_system import start_afresh
from zero2hf.filesystems.buckets.paths import in_bucket, parse_url
from zero2hf.filesystems.buckets.store import OtherVersion
from zero2hf.tensors import SourceFile, Storage

PathLike = str | os.PathLike[str]

_DCP_METADATA = ".metadata"  # the one hidden file that is part of a save
RESTORE = "Copy it again from its source, or use another step."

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
    if isinstance(error, OtherVersion):
        return changed(path)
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


def stat_of(path: Path, follow_links: bool = True) -> os.stat_result | None:
    """The status of a path, or `None` if it cannot be had."""
    try:
        return file_system_of(path).stat(path, follow_links)
    except (OSError, ValueError):
        return None


def exists(path: Path) -> bool:
    return stat_of(path) is not None


def lexists(path: Path) -> bool:
    """Like `exists`, but true of a dangling link too."""
    return stat_of(path, follow_links=False) is not None


def is_dir(path: Path) -> bool:
    return (status := stat_of(path)) is not None and stat.S_ISDIR(status.st_mode)


def is_file(path: Path) -> bool:
    return (status := stat_of(path)) is not None and stat.S_ISREG(status.st_mode)


def is_link(path: Path) -> bool:
    return (status := stat_of(path, follow_links=False)) is not None and stat.S_ISLNK(status.st_mode)


def is_readable(folder: Path) -> bool:
    return not is_local(folder) or os.access(folder, os.R_OK | os.X_OK)


def modified_ns(path: Path) -> int:
    """The time of modification, or 0 if there is no such file."""
    return status.st_mtime_ns if (status := stat_of(path)) else 0


def real_path(path: Path) -> Path:
    return Path(os.path.realpath(path)) if is_local(path) else path


def link_chain(*paths: Path) -> Iterator[Path]:
    """Every directory entry that opening `paths` goes through, each under its folder's real path."""
    pending, seen, real_folder = list(paths), set(), cache(real_path)
    visited = set()  # as they were spelled; thousands of ranks share their folders
    while pending:
        if (step := pending.pop()) in visited or step == step.parent:
            continue
        visited.add(step)
        pending.append(step.parent)
        entry = real_folder(step.parent) / step.name
        if entry not in seen and step.name != "..":
            seen.add(entry)
            yield entry
            if is_link(entry):
                pending.append(entry.parent / os.readlink(entry))


def source_file(path: Path) -> SourceFile:
    """A file as it is now."""
    with blaming(path):
        status = file_system_of(path).stat(path)
    return SourceFile(path, status.st_size, status.st_mtime_ns, status.st_ino)


def require_unchanged(file: SourceFile) -> None:
    now = source_file(file.path)
    if (now.size, now.modified_ns, now.inode) != (file.size, file.modified_ns, file.inode):
        raise changed(file.path)


@contextmanager
def opened(path: Path) -> Iterator[tuple[SourceFile, BinaryIO]]:
    file_system = file_system_of(path)
    with blaming(path):
        if not stat.S_ISREG(file_system.stat(path).st_mode):  # opening a pipe would block
            raise ValueError("it is not a regular file")
        status, stream = file_system.open(path)
        with stream:
            yield SourceFile(path, status.st_size, status.st_mtime_ns, status.st_ino), stream


def whole_file(path: Path, crc: int | None = None) -> Storage:
    with opened(path) as (file, _):
        return Storage(file, "its content", 0, file.size, crc)


def read_at(stream: BinaryIO, offset: int, nbytes: int) -> bytes:
    pread = getattr(getattr(stream, "raw", None), "pread", None) or partial(os.pread, stream.fileno())
    data: bytes = pread(nbytes, offset)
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
        names = file_system_of(folder).listing(folder)
        return sorted(name for name in names if not name.startswith(".") or name == _DCP_METADATA)
    except OSError as error:
        raise unreadable(folder, error) from error


def children_of(folder: Path) -> list[Path]:
    """What `list_folder` gives, as paths; nothing if there is no such folder."""
    return [folder / name for name in list_folder(folder)] if is_dir(folder) else []


def matching(folder: Path, patterns: Iterable[str]) -> list[str]:
    """The paths in `folder` that match glob patterns, relative to it."""
    found: set[str] = set()
    for pattern in patterns:
        paths = [folder]
        for part in pattern.split("/"):
            if "*" in part:
                paths = [child for path in paths for child in children_of(path) if fnmatchcase(child.name, part)]
            else:
                paths = [path / part for path in paths if lexists(path / part)]
        found.update(str(path.relative_to(folder)) for path in paths)
    return sorted(found)


def files_in(folder: Path, skip: Collection[Path] = ()) -> Iterator[Path]:
    """The files at any depth, through links too, less those in the folders whose real paths are `skip`."""
    if (real := real_path(folder)) in skip:
        return
    if is_file(folder):  # a save may be one file
        yield folder
    for path in children_of(folder):
        if is_dir(path):
            yield from files_in(path, {*skip, real})  # a link may lead in a circle
        elif is_file(path):
            yield path


def absolute(path: PathLike) -> Path:
    """A path or URL that the user gave."""
    if url := parse_url(os.fspath(path)):
        start_afresh()
        return url
    return Path(os.path.abspath(os.path.expanduser(path)))


def relative_to_output(path: Path, folder: Path) -> str:
    """How a file in `folder` names `path`. No local path is to get into a bucket, so there a digest stands for it."""
    if in_bucket(path) and path.parts[:2] != folder.parts[:2]:
        return str(path)
    if in_bucket(folder) and not in_bucket(path):
        return f"sha256:{hashlib.sha256(os.fsencode(path)).hexdigest()}"
    return os.path.relpath(path, folder)


def importable(folder: Path) -> Path:
    """`folder` for a library that imports its Python files. From a bucket, they are copied for the process's life."""
    if not in_bucket(folder):
        return folder
    copy = Path(tempfile.mkdtemp(prefix="zero2hf-"), "code")
    atexit.register(shutil.rmtree, copy.parent, ignore_errors=True)
    copy.mkdir()
    for name in matching(folder, ["*.py"]):
        (copy / name).write_bytes(read_small(folder / name))
    return copy


def is_plain_name(name: str) -> bool:
    """Whether joining `name` to a folder stays inside it."""
    return name not in ("", ".", "..") and not any(character in name for character in "/\\\0")
