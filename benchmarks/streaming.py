"""Streaming against the I/O floor: what a model twice as large takes more, which leaves all start-up out."""

import tempfile
from functools import partial
from pathlib import Path

from . import measure
from .arena import PEERS, TOOL, Checkpoint, Setup
from .measure import Contender, Race

COLD_THREADS = 16  # the floor gets as many reads in flight as zero2hf
TMPFS = Path("/dev/shm")


def _before_tmpfs(checkpoint: Checkpoint, folder: Path) -> None:
    """A virtual machine's first touch of a free page costs more than all else, and would flatter the ratio."""
    measure.warm(checkpoint.masters)
    chunk = bytes(4 << 20)
    with tempfile.TemporaryFile(dir=folder) as file:
        for _ in range(sum(path.stat().st_size for path in checkpoint.masters) // 6 // len(chunk)):
            file.write(chunk)


def race(setup: Setup) -> Race:
    """`--raw`, since a full conversion would hide some of its streaming behind imports."""
    checkpoints = setup.checkpoint(), setup.checkpoint(2)
    everyone, remarks = [], []
    with tempfile.TemporaryDirectory(prefix="zero2hf-benchmark-", dir=TMPFS) as memory:
        conditions = (
            ("warm", setup.output, lambda checkpoint: measure.warm(checkpoint.masters)),
            ("cold", setup.output, lambda checkpoint: measure.evict(measure.files_in(checkpoint.step))),
            ("to tmpfs", Path(memory, "output"), lambda checkpoint: _before_tmpfs(checkpoint, Path(memory))),
        )
        for condition, out, prepare in conditions:
            threads = [COLD_THREADS] * (condition == "cold")
            contenders = [
                Contender(f"{name}, {checkpoint.size}, {condition}", arguments, out, partial(prepare, checkpoint))
                for checkpoint in checkpoints
                for name, arguments in (
                    ("I/O floor", [PEERS / "floor.py", checkpoint.tag, out, *threads]),
                    ("zero2hf --raw", [*TOOL, checkpoint.step, out, "--raw"]),
                )
            ]
            measure.take_turns(contenders, setup.store, setup.repeat)
            floor, ours = (contenders[2 + side].median - contenders[side].median for side in (0, 1))
            remarks.append(f"- {condition}: {ours:.2f} s more, against the floor's {floor:.2f} s: {ours / floor:.2f}")
            everyone += contenders
    return Race(setup.title("streaming"), everyone, everyone[0], "\n".join(remarks))
