"""Everything that a command will write, settled before a byte moves."""

from __future__ import annotations

from collections.abc import Callable, Collection, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Generic, TypeVar

from zero2hf.containers.layout import FileLayout
from zero2hf.core.manifest import Manifest
from zero2hf.core.results import Outcome
from zero2hf.tensors import Storage

Result = TypeVar("Result", bound=Outcome, covariant=True)


@dataclass(frozen=True)
class Folder:
    """The files of one output folder, and how they bear on those already there. Names are relative to `path`."""

    path: Path
    files: Mapping[str, FileLayout]  # in the order in which they are to appear
    entries: Sequence[str] = ()  # those of `files` by which a loader takes the folder to be complete
    # Lists what an earlier output of this kind may have left, and a loader would mix with the new files.
    stale: Callable[[], Sequence[str]] = tuple
    rivals: Sequence[str] = ()  # glob patterns for what stays, but what loaders would no longer find
    is_expendable: Callable[[str], bool] = lambda name: False  # whether nothing is lost with a file that is there
    manifest: Manifest | None = None


@dataclass(frozen=True)
class Plan(Generic[Result]):
    """Files that share one `FileLayout` object become hard links of each other, where the file system has them."""

    folders: Sequence[Folder]  # in the order in which they are to appear
    result: Result
    # The same output again inside the step, outermost folder last. It is made only where that costs no space.
    links: Sequence[Folder] = ()
    buffers: Collection[str] = ()  # tensors that may hold NaN and infinity
    needs: Collection[Path] = ()  # files that the output cannot be loaded without, such as an adapter's base
    # Set where the files replace the checkpoint's own: what must then pass its CRC before the first one does.
    in_place: Sequence[Storage] | None = None
