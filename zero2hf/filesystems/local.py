"""Changes to the local file system: creating and filling files, locks, staging folders and renames."""

from __future__ import annotations

import os
import shutil
import signal
import threading
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from pathlib import Path

from zero2hf.errors import BusyError, OutputError
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import blaming, is_dir, lexists, real_path, stat_of
from zero2hf.text import size

LOCK_NAME = ".zero2hf.lock"


STAGING_NAME = ".zero2hf-partial"


@contextmanager
def writing(path: Path) -> Iterator[None]:
    try:
        yield
    except OSError as error:
        advice = "Check the permissions" if in_bucket(path) else "Free some space, check the permissions"
        raise OutputError(
            f"{path} cannot be written: {error.strerror or error}. {advice}, or choose another output folder."
        ) from error


@contextmanager
def descriptor_of(path: Path, flags: int) -> Iterator[int]:
    """Opened for each use: there may be more shards than `ulimit -n` allows."""
    with writing(path):
        descriptor = os.open(path, flags, 0o666)
        try:
            yield descriptor
        finally:
            os.close(descriptor)


def write_at(descriptor: int, offset: int, data: bytes | memoryview) -> None:
    rest = memoryview(data)
    while rest:
        rest = rest[os.pwrite(descriptor, rest, offset + len(data) - len(rest)) :]


def sync_folder(folder: Path) -> None:
    with descriptor_of(folder, os.O_RDONLY) as descriptor, suppress(OSError):  # not every file system can
        os.fsync(descriptor)


def _make_folders(folder: Path) -> None:
    """Never a staging folder: if that is gone, so is the step around it, and the trainer wants it gone."""
    if not os.path.isdir(folder) and folder.name != STAGING_NAME:
        _make_folders(folder.parent)
        with suppress(FileExistsError):
            os.mkdir(folder)


def create_file(path: Path, nbytes: int) -> None:
    with writing(path.parent):
        _make_folders(path.parent)
    with descriptor_of(path, os.O_WRONLY | os.O_CREAT | os.O_EXCL) as descriptor:
        os.ftruncate(descriptor, nbytes)


def nearest_existing(path: Path) -> Path:
    return next(folder for folder in (path, *path.parents) if lexists(folder))


def require_folder(path: Path) -> None:
    """It need not exist yet."""
    if not is_dir(existing := nearest_existing(path)):
        raise OutputError(f"{existing} is not a folder. Choose another output folder.")


def require_space(needs: Mapping[Path, int]) -> None:
    """`needs` gives the bytes to be written under each folder, which need not exist yet."""
    totals: dict[int, int] = {}
    for folder, nbytes in needs.items():
        if in_bucket(folder):
            continue
        with writing(folder):
            existing = nearest_existing(folder)
            device, usage = os.stat(existing).st_dev, shutil.disk_usage(existing)
        totals[device] = totals.get(device, 0) + nbytes
        if usage.total and totals[device] > usage.free:  # some network file systems report no size
            raise OutputError(
                f"{folder} needs {size(totals[device])}, but only {size(usage.free)} is free. "
                "Free some space, or choose another output folder."
            )


@contextmanager
def uninterrupted() -> Iterator[None]:
    """Hold back Ctrl-C and SIGTERM for a few renames."""
    if threading.current_thread() is not threading.main_thread():
        yield
        return
    received: list[int] = []
    numbers = [number for number in (signal.SIGINT, signal.SIGTERM) if signal.getsignal(number) is not None]
    handlers = {number: signal.signal(number, lambda caught, _: received.append(caught)) for number in numbers}
    try:
        yield
    finally:
        for number, handler in handlers.items():
            signal.signal(number, handler)
        for caught in received[:1]:
            signal.raise_signal(caught)


@contextmanager
def locked(path: Path, busy: str) -> Iterator[None]:
    """Hold a lock file, or raise `BusyError(busy)`. The kernel frees it when its holder dies."""
    import filelock

    lock = filelock.FileLock(path, timeout=0, thread_local=False)
    with writing(path.parent):
        try:
            lock.acquire()
        except filelock.Timeout:
            raise BusyError(busy) from None
    try:
        yield
    finally:
        with suppress(OSError):
            os.unlink(path)  # while it is held; filelock notices a lock file that has gone
        lock.release()


def make_folder(folder: Path) -> None:
    if not in_bucket(folder):  # there, a folder comes with its first object
        with writing(folder):
            os.makedirs(folder, exist_ok=True)


def busy_output(folder: Path) -> str:
    return f"Another zero2hf is writing to {folder}. Try again when it has finished."


@contextmanager
def staging_in(folder: Path) -> Iterator[Path]:
    """Lock `folder` and give a hidden folder inside it. Whatever is not moved out of that disappears."""
    missing = [path for path in (folder, *folder.parents) if not os.path.lexists(path)]
    staging = folder / STAGING_NAME
    try:
        make_folder(folder)
        with locked(folder / LOCK_NAME, busy_output(folder)):
            try:
                with writing(folder):
                    if os.path.lexists(staging):  # from a run that was killed
                        shutil.rmtree(staging)
                    os.mkdir(staging)
                yield staging
            finally:
                with uninterrupted():
                    shutil.rmtree(staging, ignore_errors=True)
    except BaseException:
        for path in missing:
            remove_if_empty(path)
        raise
    for path in missing:
        sync_folder(path.parent)


@contextmanager
def keeping_its_age(folder: Path) -> Iterator[None]:
    """Trainers delete the steps whose folders were modified first, so a touched old step would oust a newer one."""
    if in_bucket(folder):
        yield
        return
    with blaming(folder):
        before = os.stat(folder)
    try:
        yield
    finally:
        with suppress(FileNotFoundError, PermissionError):
            if os.stat(folder).st_mtime_ns != before.st_mtime_ns:
                os.utime(folder, ns=(before.st_atime_ns, before.st_mtime_ns))


def make_oldest(folder: Path) -> None:
    """Date `folder` before everything that lies beside it."""
    with writing(folder):
        oldest = min(entry.stat(follow_symlinks=False).st_mtime for entry in os.scandir(folder.parent))
        os.utime(folder, (oldest - 1, oldest - 1))


def move_into_place(staged: Path, final: Path) -> None:
    with writing(final):
        os.makedirs(final.parent, exist_ok=True)
        os.replace(staged, final)


def remove_file(path: Path) -> None:
    with writing(path), suppress(FileNotFoundError):
        os.unlink(path)


def can_keep_age(folder: Path) -> bool:
    """Whether `keeping_its_age` can work: only a folder's owner may set its time."""
    status = stat_of(folder)
    return status is not None and not in_bucket(folder) and os.geteuid() in (0, status.st_uid)


def is_writable(folder: Path) -> bool:
    """Whether files can be put into `folder`, which need not exist yet. Of a bucket, only writing would tell."""
    if in_bucket(folder):
        return False
    existing = nearest_existing(folder)
    status = stat_of(existing)
    return os.access(existing, os.W_OK) and bool(status and status.st_mode & 0o222)  # root may write anywhere


def hard_link(source: Path, target: Path) -> bool:
    """False where the file system has no hard links, or none between these two places."""
    if in_bucket(source) or in_bucket(target):
        return False
    try:
        _make_folders(target.parent)
        os.link(real_path(source), target)
    except OSError:
        return False
    return True


def move_folder(source: Path, target: Path, within: Path) -> None:
    """Rename a folder to `target`, which lies in `within`. That is never made anew: its trainer may have deleted it."""
    with writing(target):
        for parent in reversed(target.relative_to(within).parents[:-1]):
            (within / parent).mkdir(exist_ok=True)
        os.rename(source, target)
    sync_folder(target.parent)


def copy_permissions(original: Path, copy: Path) -> None:
    """Give `copy` the mode, times and group of `original`, and as root its owner."""
    with writing(original):
        status, ours = os.stat(original), os.stat(copy)
        if status.st_gid != ours.st_gid or (status.st_uid != ours.st_uid and os.geteuid() == 0):
            os.chown(copy, status.st_uid if os.geteuid() == 0 else -1, status.st_gid)
        shutil.copystat(original, copy)


def remove_folder(folder: Path) -> None:
    shutil.rmtree(folder, ignore_errors=True)


def remove_if_empty(folder: Path) -> None:
    with suppress(OSError):
        os.rmdir(folder)
