"""The race between Megatron and Hugging Face, in both directions."""

import shutil
from pathlib import Path

from . import compare, inputs, measure
from .measure import Contender, Race


def race(folder: Path, llama: inputs.Llama, repeat: int, peers: Path, tool: tuple[str, ...]) -> Race:
    """The Megatron input is zero2hf's own. The peer reads it with torch, and must get the first model back."""
    model, checkpoint, out = folder / "model", folder / "megatron", folder / "output"
    inputs.write_base(model, llama)
    nbytes = measure.size_of(model)
    measure.run(Contender("zero2hf reshard, untimed", [*tool, "reshard", model, checkpoint], checkpoint), model)

    copy = Contender(f"copy {nbytes / 1e9:.2f} GB", [peers / "copy_bytes.py", model, out, nbytes], out)
    per_rank = ["--format", "torch", "--tp", 2, "--pp", 1 + (llama.layers % 2 == 0)]
    there = [
        copy,
        Contender("to Megatron: load, fuse, DCP save", [peers / "hf_to_dcp.py", model, out], out),
        Contender("to Megatron: zero2hf reshard", [*tool, "reshard", model, out], out),
        Contender("to Megatron: zero2hf reshard, per rank", [*tool, "reshard", model, out, *per_rank], out),
    ]
    measure.take_turns(there, model, repeat)
    dry_run = Contender("imports and planning: --dry-run", [*tool, "reshard", model, out, "--dry-run"], out)
    out.mkdir()
    for _ in range(repeat):
        measure.run(dry_run, model)
    out.rmdir()

    loading = [peers / "dcp_to_hf.py", checkpoint / "release", model / "config.json", out]
    back = [
        Contender("to Hugging Face: DCP load, split, save", loading, out),
        Contender("to Hugging Face: zero2hf", [*tool, checkpoint, out, "--config", model], out),
    ]
    with compare.Agreement(model) as agreement:
        measure.take_turns(back, checkpoint, repeat, agreement.check)
    shutil.rmtree(checkpoint)

    copying, planning = copy.median, dry_run.median
    ratios = [(ours.median - planning) / copying for ours in (*there[2:], back[1])]
    remark = (
        f"Beyond imports and planning, zero2hf takes {', '.join(f'{r:.1f}' for r in ratios)} times the copy's time."
    )
    return Race(f"megatron: {nbytes / 1e9:.2f} GB of weights each way", [*there, *back, dry_run], copy, remark)
