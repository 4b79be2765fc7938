"""Every failure that zero2hf expects. A message names the file or tensor, the cause and the next step."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, field

from zero2hf.text import printable


class Error(Exception):
    """Base of all zero2hf errors."""

    def __init__(self, message: str) -> None:
        super().__init__(printable(message))


class UsageError(Error):
    """The options are invalid or contradict each other."""


class CheckpointError(Error):
    """An input is missing, damaged, inconsistent or of a kind that cannot be read."""


class ModelError(Error):
    """The tensors do not fit the model or adapter config, or there is no such config."""


class OutputError(Error):
    """The output cannot be written, or writing it would destroy something."""


class BucketError(Error):
    """A store cannot be reached, or refuses the credentials. It says nothing about the checkpoint or the output."""


class BusyError(Error):
    """Try later: the checkpoint is still being saved, or another process has the output."""


@dataclass
class Faults:
    """What is wrong with an input. `convert` stops at the first fault; `inspect` and `verify` collect them all."""

    collects: bool = False
    found: dict[str, None] = field(default_factory=dict)  # the messages, each once and in order

    def add(self, faults: Iterable[Error | str]) -> None:
        for fault in faults:
            if not self.collects:
                raise fault if isinstance(fault, Error) else CheckpointError(fault)
            self.found.setdefault(printable(str(fault)))

    @contextmanager
    def noting(self) -> Iterator[None]:
        """Take an error in the block for a fault."""
        try:
            yield
        except (CheckpointError, ModelError) as fault:
            self.add([fault])
