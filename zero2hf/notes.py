"""What a run has to tell its user, besides its result."""

from __future__ import annotations

import logging
from dataclasses import dataclass, field

from zero2hf.text import printable

log = logging.getLogger("zero2hf")


@dataclass
class Notes:
    """Logs each message once, as it arises, and keeps it for the result."""

    silent: bool = False
    remarks: list[str] = field(default_factory=list)
    warnings: list[str] = field(default_factory=list)

    def remark(self, message: str) -> None:
        self._add(self.remarks, logging.INFO, message)

    def warn(self, message: str) -> None:
        self._add(self.warnings, logging.WARNING, message)

    def _add(self, messages: list[str], level: int, message: str) -> None:
        message = printable(message)
        if message not in messages:
            messages.append(message)
            if not self.silent:
                log.log(level, "%s", message)
