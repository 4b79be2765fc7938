"""Storage that is slow to answer, as a busy Lustre or NFS is, and far more threads than cores."""

import subprocess
from functools import partial
from pathlib import Path

from . import compare, measure
from .arena import PEERS, TOOL, Setup
from .measure import BenchmarkError, Contender, Race

MILLISECONDS = 5
MORE_RANKS = 16  # times as many: at stage 3, each tensor takes a read from each


def slowing(source: Path, output: Path, scratch: Path) -> dict[str, str]:
    """The environment in which a process finds the files under `source` and `output` slow."""
    library = scratch / "latency.so"
    if subprocess.call(["cc", "-O2", "-shared", "-fPIC", "-o", library, PEERS / "latency.c", "-ldl"]):
        raise BenchmarkError("latency.c cannot be compiled")
    return {
        "LD_PRELOAD": str(library),
        "SLOW_INPUT": str(source),
        "SLOW_OUTPUT": str(output),
        "SLOW_MICROSECONDS": str(1000 * MILLISECONDS),
        "SLOW_LOG": str(scratch / "latency.log"),
    }


def race(setup: Setup) -> Race:
    """`--raw`, since a full conversion would hide some of the waiting behind imports."""
    slow, out = slowing(setup.store, setup.output, setup.folder), setup.output
    log, everyone, remarks = Path(slow["SLOW_LOG"]), [], []
    for ranks in (setup.ranks, setup.ranks * MORE_RANKS):
        checkpoint = setup.checkpoint(ranks=ranks)
        command, warm = [*TOOL, checkpoint.step, out, "--raw"], partial(measure.warm, checkpoint.masters)
        local, delayed, crowded = contenders = [
            Contender(f"{ranks} ranks, local disk", command, out, warm),
            Contender(f"{ranks} ranks, {MILLISECONDS} ms for each open and read", command, out, warm, slow),
            Contender(f"{ranks} ranks, local disk, --num_proc 48", [*command, "--num_proc", 48], out, warm),
        ]
        log.write_text("")
        with compare.Agreement(setup.folder / "kept") as agreement:
            measure.take_turns(contenders, checkpoint.step, setup.repeat, agreement.check)
        counts = [int(word) for word in log.read_text().split()]
        calls, nbytes = (sum(counts[column::2]) // setup.repeat for column in (0, 1))
        if nbytes < 4 * setup.llama.parameters:
            raise BenchmarkError(f"only {nbytes:,} bytes were read slowly: latency.c misses a kind of read")
        remarks.append(
            f"- {ranks} ranks: with {calls:,} calls delayed, {local.median / delayed.median:.0%} of the local speed. "
            f"--num_proc 48 takes {crowded.median / local.median - 1:+.0%}."
        )
        everyone += contenders
    return Race(f"slow storage: {checkpoint.size}, stage {setup.stage}", everyone, everyone[0], "\n".join(remarks))
