"""What is to be done with each step, checked before any is touched."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from typing import TYPE_CHECKING, Any

from zero2hf.errors import UsageError
from zero2hf.filesystems.files import absolute
from zero2hf.options import Options

if TYPE_CHECKING:
    from zero2hf.filesystems.files import PathLike

FOR_ONE_CHECKPOINT = ("tag", "also", "adapter_dir", "distributed")  # options of `convert` that a run has no use for
_FIELD = re.compile(r"\{(\w+)\}")


def fill(pattern: str, fields: Mapping[str, object]) -> str:
    """In one pass, and leaving other braces alone: they may be JSON, or part of a step's name."""
    return _FIELD.sub(lambda match: str(fields.get(match[1], match[0])), pattern)


def _pattern(output: PathLike, several: bool) -> str:
    fields = set(_FIELD.findall(os.fspath(output)))
    if unknown := sorted(fields - {"step", "name"}):
        raise UsageError(f"The output '{output}' has the unknown field {{{unknown[0]}}}. Use {{step}} or {{name}}.")
    if several and not fields:
        raise UsageError(f"The output '{output}' would be the same folder for every step. Put {{step}} in it.")
    return str(absolute(output))


def _words(command: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except ValueError as error:
        raise UsageError(f"--then cannot be split into words: {error}. Quote it as for a shell.") from error
    if not words:
        raise UsageError("--then is empty. Give a command, or leave it out.")
    return tuple(words)


def check_last(last: int | None) -> None:
    if last is not None and (not isinstance(last, int) or last < 1):
        raise UsageError(f"--last cannot be {last}. Give a number of steps, 1 or more.")


@dataclass(frozen=True)
class SweepOptions:
    output: str | None
    then: tuple[str, ...]
    strip: bool
    options: dict[str, Any]  # for `convert`

    @staticmethod
    def parse(
        output: PathLike | None,
        several: bool,
        then: str | Sequence[str] | None,
        strip: bool,
        options: Mapping[str, Any],
    ) -> SweepOptions:
        given = {name: value for name, value in options.items() if value is not None}
        if unfit := next(filter(given.get, FOR_ONE_CHECKPOINT), None):
            raise UsageError(f"The option '{unfit}' is for a single checkpoint. Leave it out, or use convert.")
        Options.parse(given)
        pattern = None if output is None else _pattern(output, several)
        return SweepOptions(pattern, () if then is None else _words(then), strip, given)

    @property
    def dry_run(self) -> bool:
        return bool(self.options.get("dry_run"))

    def only(self, *names: str) -> dict[str, Any]:
        return {name: value for name, value in self.options.items() if name in names}
