"""How many layers each pipeline stage has: from Megatron's arguments, and as arguments.

Counts are in the order of the layers: the first virtual stage of every rank, then the second of every rank.
"""

from __future__ import annotations

import re
from contextlib import suppress

from zero2hf import limits
from zero2hf.filesystems.files import MALFORMED
from zero2hf.formats.megatron.arguments import Args

# What says that layers are split evenly.
EVEN: Args = {
    "virtual_pipeline_model_parallel_size": None,
    "num_layers_per_virtual_pipeline_stage": None,
    "num_virtual_stages_per_pipeline_rank": None,
    "decoder_first_pipeline_num_layers": None,
    "decoder_last_pipeline_num_layers": None,
    "pipeline_model_parallel_layout": None,
    "account_for_embedding_in_pipeline_split": False,
    "account_for_loss_in_pipeline_split": False,
}


def _of_layout(text: str) -> list[int]:
    def repeated(match: re.Match[str]) -> str:
        unit, times = match[1] or match[2], int(match[3])
        if len(unit) * times > limits.RANKS:
            raise ValueError
        return unit * times

    return [stage.count("t") for stage in re.sub(r"(?:\(([^()]+)\)|(\S))\*(\d+)", repeated, text).split("|")]


def _of_sizes(args: Args, pp: int) -> list[int]:
    vpp = args.get("virtual_pipeline_model_parallel_size") or 1
    first, last = (args.get(f"decoder_{end}_pipeline_num_layers") for end in ("first", "last"))
    embedding, loss = (bool(args.get(f"account_for_{part}_in_pipeline_split")) for part in ("embedding", "loss"))
    ends = {stage: layers for stage, layers in ((0, first), (pp - 1, last)) if layers is not None}
    others = (args["num_layers"] + embedding + loss - sum(ends.values())) // max(1, pp - len(ends))
    if pp * vpp > limits.RANKS:
        raise ValueError
    counts = [ends.get(stage, others) // vpp for stage in range(pp)] * vpp
    counts[0] -= embedding
    counts[-1] -= loss
    return counts


def stages_of(args: Args, pp: int) -> tuple[int, ...] | None:
    """`None` if the arguments do not say."""
    with suppress(*MALFORMED):
        layout = args.get("pipeline_model_parallel_layout")
        counts = _of_layout(layout) if layout else _of_sizes(args, pp)
        if sum(counts) == args["num_layers"] and len(counts) % pp == 0:
            return tuple(counts)
    return None


def stage_args(counts: tuple[int, ...], pp: int, mtp_layers: int = 0) -> Args:
    """The simplest arguments that give `counts`."""
    vpp = len(counts) // pp
    args = EVEN | {"virtual_pipeline_model_parallel_size": vpp if vpp > 1 else None}
    if len(set(counts)) == 1:
        return args | {"num_layers_per_virtual_pipeline_stage": counts[0] if vpp > 1 else None}
    first, *middle, last = counts[:pp]
    if counts == counts[:pp] * vpp and len(set(middle)) <= 1 and all(counts):
        return args | {
            "num_virtual_stages_per_pipeline_rank": vpp if vpp > 1 else None,
            "decoder_first_pipeline_num_layers": first * vpp if [first] != middle[:1] else None,
            "decoder_last_pipeline_num_layers": last * vpp if middle and last != middle[0] else None,
        }
    layout = "|".join(f"t*{layers}" if layers > 1 else "t" * layers for layers in counts)
    return args | {"pipeline_model_parallel_layout": f"E{layout}{'m' * mtp_layers}L"}
