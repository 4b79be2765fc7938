"""How evenly two processes share a conversion, by the kernel's count of their bytes."""

import json

from . import compare, measure
from .arena import PEERS, TOOL, Setup
from .measure import Contender, Race


def race(setup: Setup) -> Race:
    checkpoint, out, report = setup.checkpoint(), setup.output, setup.folder / "moved.json"
    command = [*TOOL, checkpoint.step, out, "--max-shard-size", "200MB"]
    alone = Contender("one process", command, out)
    both = Contender("two, with --distributed", [PEERS / "two_processes.py", report, *command, "--distributed"], out)
    with compare.Agreement(setup.folder / "kept") as agreement:
        measure.take_turns([alone, both], checkpoint.step, setup.repeat, agreement.check)
    parameters = setup.llama.parameters
    remark = "\n".join(
        f"- Process {rank} read {read / (4 * parameters):.1%} of the masters' bytes, its imports included, "
        f"and wrote {written / (2 * parameters):.1%} of the model's."
        for rank, (read, written) in enumerate(json.loads(report.read_text()))
    )
    return Race(f"{setup.title('distributed')}, {checkpoint.size}", [alone, both], alone, remark)
