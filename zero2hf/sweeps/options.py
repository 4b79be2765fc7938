"""What is to be done with each step, checked before any is touched."""

from __future__ import annotations

import os
import re
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any

from zero2hf.errors import UsageError
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.options import Options

_FIELD = re.compile(r"\{(\w+)\}")


def fill(pattern: str, fields: Mapping[str, object]) -> str:
    """In one pass, and leaving other braces alone: they may be JSON, or part of a step's name."""
    return _FIELD.sub(lambda match: str(fields.get(match[1], match[0])), pattern)


def _words(command: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except ValueError as error:
        raise UsageError(f"--then cannot be split into words: {error}. Quote it as for a shell.") from error
    if not words:
        raise UsageError("--then is empty. Give a command, or leave it out.")
    return tuple(words)


def _pattern(output: PathLike, several: bool) -> str:
    absolute(output)  # refuses a URL
    fields = set(_FIELD.findall(os.fspath(output)))
    if unknown := sorted(fields - {"step", "name"}):
        raise UsageError(f"The output '{output}' has the unknown field {{{unknown[0]}}}. Use {{step}} or {{name}}.")
    if several and not fields:
        raise UsageError(f"The output '{output}' would be the same folder for every step. Put {{step}} in it.")
    return os.fspath(output)


@dataclass(frozen=True)
class SweepOptions:
    output: str | None  # a pattern, as the user gave it
    working_folder: Path  # apart from the pattern, since its own name may have braces
    then: tuple[str, ...]
    strip: bool
    last: int | None
    conversion: Options

    @staticmethod
    def parse(
        output: PathLike | None,
        then: str | Sequence[str] | None,
        strip: bool,
        last: int | None,
        options: Mapping[str, Any],
    ) -> SweepOptions:
        if last is not None and (not isinstance(last, int) or last < 1):
            raise UsageError(f"--last cannot be {last}. Give a number of steps, 1 or more.")
        pattern = None if output is None else _pattern(output, several=last != 1)
        words = () if then is None else _words(then)
        return SweepOptions(pattern, Path.cwd(), words, strip, last, Options.parse("sweep", options))

    def path_of(self, text: str) -> Path:
        return absolute(self.working_folder / os.path.expanduser(text))

    def then_names(self, *fields: str) -> bool:
        return any(field in fields for word in self.then for field in _FIELD.findall(word))
