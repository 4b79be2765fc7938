"""The environment for work that training starts but that is no part of it."""

from __future__ import annotations

import os
import re

_OF_A_RANK = re.compile(
    r"((LOCAL|GROUP|ROLE|CROSS|NODE)_)?(RANK|WORLD_SIZE)|(LOCAL|CROSS)_SIZE|MASTER_(ADDR|PORT)"
    r"|(TORCHELASTIC|ACCELERATE)_.*"
)


def without_rank() -> dict[str, str]:
    """Libraries that find these variables try to join the training's process group."""
    return {name: value for name, value in os.environ.items() if not _OF_A_RANK.fullmatch(name)}
