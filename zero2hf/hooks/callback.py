"""What the callbacks of all trainers share."""

from __future__ import annotations

from collections.abc import Sequence
from typing import Any

from zero2hf.filesystems.files import PathLike
from zero2hf.hooks.background import Background
from zero2hf.hooks.results import Sweep


class Callback:
    def __init__(
        self,
        output: PathLike | None = None,
        *,
        only_last: bool = False,
        then: str | Sequence[str] | None = None,
        **options: Any,
    ) -> None:
        """`output` and `then` are as for `zero2hf.sweep`, and `options` are those of `zero2hf.convert`."""
        self._background = Background(output, only_last, then, options)
        self.result: Sweep | None = None
        """How it went, once training has ended. Ranks other than the first get no steps."""
