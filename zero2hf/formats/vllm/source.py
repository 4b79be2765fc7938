"""The names of vLLM's `sharded_state` files, which zero2hf writes but does not read."""

from __future__ import annotations

import re
from collections.abc import Collection
from pathlib import Path

SETTINGS = "vllm_serve.yaml"
PATTERNS = ("model-rank-*-part-*.safetensors", "model-pp-*-tp-*-part-*.safetensors")
_FILE = re.compile(r"model-(?:rank|pp-([0-9]{1,9})-tp)-([0-9]{1,9})-part-[0-9]+\.safetensors")


def file_name(tp_rank: int, stage: int | None, part: int) -> str:
    """`stage` is `None` without pipeline parallelism."""
    rank = f"rank-{tp_rank}" if stage is None else f"pp-{stage}-tp-{tp_rank}"
    return f"model-{rank}-part-{part}.safetensors"


def explain_vllm(folder: Path, names: Collection[str]) -> str | None:
    """What to tell whoever takes a folder of such files for a checkpoint. `names` is what it holds."""
    if not (found := list(filter(None, map(_FILE.fullmatch, names)))):
        return None
    pp, tp = (1 + max(int(match[group] or 0) for match in found) for group in (1, 2))
    problem = (
        f"{folder} holds vLLM's per-rank files, named for TP {tp} and PP {pp}. "
        "zero2hf cannot turn them back into a model, so keep their source."
    )
    if SETTINGS not in names:
        return problem
    return (
        f"{problem} {SETTINGS} says how to serve them. To check every byte, run the same `zero2hf reshard` again: "
        "it says 'Already resharded' if they are intact."
    )
