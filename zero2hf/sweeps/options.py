"""What is to be done with each step, checked before any is touched."""

from __future__ import annotations

import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any

from zero2hf.errors import UsageError
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.filesystems.files import PathLike, absolute
from zero2hf.options import Options, require_steps
from zero2hf.text import FIELD


def _words(command: str | Sequence[str]) -> tuple[str, ...]:
    try:
        words = shlex.split(command) if isinstance(command, str) else [os.fspath(word) for word in command]
    except ValueError as error:
        raise UsageError(f"--then cannot be split into words: {error}. Quote it as for a shell.") from error
    if not words:
        raise UsageError("--then is empty. Give a command, or leave it out.")
    return tuple(words)


def _pattern(output: PathLike, several: bool) -> str:
    absolute(output)  # refuses a URL that is of no bucket
    fields = set(FIELD.findall(os.fspath(output)))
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
    best: str | None = None
    keep: int | None = None
    delete_checkpoints: bool = False

    @staticmethod
    def parse(
        output: PathLike | None,
        then: str | Sequence[str] | None,
        strip: bool,
        last: int | None,
        options: Mapping[str, Any],
        best: str | None = None,
        keep: int | None = None,
        delete_checkpoints: bool = False,
    ) -> SweepOptions:
        require_steps("last", last)
        require_steps("keep", keep)
        if strip and delete_checkpoints:
            raise UsageError("--strip and --delete-checkpoints are for the same steps. Leave one out.")
        words, metric = () if then is None else _words(then), Options.parse("inspect", {"best": best}).source.best
        conversion = Options.parse("sweep", options)
        parsed = SweepOptions(None, Path.cwd(), words, strip, last, conversion, metric, keep, delete_checkpoints)
        several = bool(keep) or not (last == 1 or parsed.takes_only_best)
        return parsed if output is None else replace(parsed, output=_pattern(output, several))

    @property
    def takes_only_best(self) -> bool:
        """Giving space back concerns the other steps too."""
        return bool(self.best) and not (self.keep or self.strip or self.delete_checkpoints)

    @property
    def passes_on(self) -> bool:
        """Whether exports go on from here, to the Hub or to the user's command."""
        return bool(self.then or self.conversion.hub.push_to_hub)

    def converting_only(self) -> SweepOptions:
        return replace(self, then=(), conversion=self.conversion.changed(push_to_hub=None))

    def path_of(self, text: str) -> Path:
        return absolute(text if in_bucket(text) else self.working_folder / os.path.expanduser(text))

    def then_names(self, *fields: str) -> bool:
        return any(field in fields for word in self.then for field in FIELD.findall(word))
