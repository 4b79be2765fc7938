"""Which parallel sizes vLLM takes for a model, and how it shares out layers and experts."""

from __future__ import annotations

from collections.abc import Mapping, Sequence
from itertools import accumulate, pairwise

from zero2hf.errors import UsageError
from zero2hf.text import count, some


def _runs(lengths: Sequence[int]) -> list[range]:
    return [range(*edges) for edges in pairwise([0, *accumulate(lengths)])]


def experts_of_ranks(experts: int, tp: int) -> list[range]:
    """The first ranks take what is left over."""
    return _runs([experts // tp + (rank < experts % tp) for rank in range(tp)])


def layers_of_stages(layers: int, pp: int, counts: Sequence[int] | None) -> list[range]:
    """Left-over layers go to the stages before the last, from the back."""
    if pp > layers:
        raise UsageError(f"--pp {pp} is more than the model's {count(layers, 'layer')}. Use 1 to {layers}.")
    if counts is None:
        counts = [layers // pp + (0 < pp - 1 - stage <= layers % pp) for stage in range(pp)]
    if len(counts) != pp or sum(counts) != layers or min(counts) < 1:
        raise UsageError(
            f"--num-layers-per-pp-rank {' '.join(map(str, counts))} does not fit. Give {count(pp, 'number')}, "
            f"as --pp is {pp}, that add up to the model's {count(layers, 'layer')} and are 1 or more."
        )
    return _runs(counts)


def require_tp(tp: int, widths: Mapping[str, int], kv_heads: int, experts: int | None) -> None:
    """KV heads are shared out or repeated. `experts` is given where every rank needs one."""

    def objection(size: int) -> str | None:
        if name := next((name for name, width in widths.items() if width % size), None):
            return f"does not divide the model's {name} of {widths[name]}"
        if kv_heads % size and size % kv_heads:
            return f"is neither a divisor nor a multiple of the model's num_key_value_heads of {kv_heads}"
        if experts and size > experts:
            return f"is more than the model's {count(experts, 'expert')}, which vLLM refuses"
        return None

    if problem := objection(tp):
        fitting = (size for size in range(1, min(widths.values()) + 1) if not objection(size))
        raise UsageError(f"--tp {tp} {problem}. Use one of: {some(fitting, 16)}.")
