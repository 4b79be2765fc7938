"""The checkpoint to be written, before it is laid out in either format: its ranks, and its tensors' names."""

from __future__ import annotations

import math
from collections.abc import Iterator
from dataclasses import dataclass

from zero2hf import limits
from zero2hf.core.parallel import Layout, require_divisor
from zero2hf.errors import ModelError, UsageError
from zero2hf.formats.megatron import cuts, names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.checkpoint import ExpertForm, MegatronCheckpoint, Passthrough
from zero2hf.formats.megatron.experts import grouped_form
from zero2hf.formats.megatron.write.passthrough import OutputExtraStates
from zero2hf.options import LayoutRequest
from zero2hf.tensors import LazyTensor

_UNEVEN = "Or give each stage's layers with --num-layers-per-pp-rank."


@dataclass(frozen=True)
class RankGrid:
    """How the output is spread over ranks."""

    layout: Layout
    expert_tp: int
    layers_per_stage: tuple[int, ...]  # in the order of the layers, virtual stages included

    @property
    def vpp(self) -> int:
        return len(self.layers_per_stage) // self.layout.pp

    def ranks_of_a_stage(self) -> Iterator[tuple[int, int]]:
        """The tensor and expert ranks that occur together. Attention and experts count the same processes."""
        processes = range(math.lcm(self.layout.tp, self.expert_tp * self.layout.ep))
        pairs = {(process % self.layout.tp, process // self.expert_tp % self.layout.ep) for process in processes}
        return iter(sorted(pairs, key=lambda pair: pair[::-1]))


def _listed_stages(counts: tuple[int, ...], pp: int, vpp: int | None, layers: int) -> tuple[int, ...]:
    if sum(counts) != layers:
        raise UsageError(f"--num-layers-per-pp-rank adds up to {sum(counts)}, but the model has {layers} layers.")
    vpp = vpp or 1
    if len(counts) == pp * vpp:
        return counts
    if len(counts) != pp:
        virtual = f", or {pp * vpp}, one for each virtual stage" if vpp > 1 else ""
        raise UsageError(f"--num-layers-per-pp-rank has {len(counts)} numbers. At --pp {pp}, give {pp}{virtual}.")
    each_virtual_stage = "Or give a number for each virtual stage."
    require_divisor("--vpp", vpp, {f"layers on stage {s}": n for s, n in enumerate(counts) if n}, each_virtual_stage)
    return tuple(count // vpp for count in counts) * vpp


def _stages(checkpoint: MegatronCheckpoint, request: LayoutRequest, layers: int) -> tuple[int, tuple[int, ...]]:
    had, listed = checkpoint.layers_per_stage, request.num_layers_per_pp_rank
    had_vpp = len(had) // checkpoint.layout.pp if had else 1
    if listed:
        pp = request.pp or max(1, len(listed) // (request.vpp or 1))
        return pp, _listed_stages(tuple(listed), pp, request.vpp, layers)
    pp = request.pp or checkpoint.layout.pp
    vpp = request.vpp or (had_vpp if pp > 1 else 1)
    if had and (pp, vpp) == (checkpoint.layout.pp, had_vpp):
        return pp, had
    require_divisor("--pp", pp, {"num_layers": layers}, _UNEVEN)
    require_divisor("--vpp", vpp, {"layers for each stage": layers // pp}, _UNEVEN)
    return pp, (layers // (pp * vpp),) * (pp * vpp)


def _cut_lengths(checkpoint: MegatronCheckpoint, args: Args, layer_spec: str) -> tuple[dict[str, int], dict[str, int]]:
    """What TP must divide, and what expert TP must."""
    dense = {name: args[name] for name in ("num_attention_heads",) if args.get(name)}
    vocabulary = names.vocabulary_in(checkpoint.state_dict)
    experts: dict[str, int] = {}
    for name, tensor in checkpoint.state_dict.items():
        has_rule = name not in vocabulary and cuts.rule_of(name, checkpoint.state_dict)
        if has_rule and (cut := cuts.cut_of(name, checkpoint.state_dict, whole_latents=layer_spec == "te")):
            lengths = experts if names.EXPERT.fullmatch(name) else dense
            lengths[f"{names.with_prefix(name, checkpoint.multimodal)}, with a width"] = cut.length(tensor)
    return dense, experts


def _require_fit(grid: RankGrid, checkpoint: MegatronCheckpoint, args: Args, layer_spec: str) -> None:
    tp, pp, ep = grid.layout
    if grid.vpp > 1 and pp == 1:
        raise UsageError("Virtual stages need a pipeline. Raise --pp, or leave out --vpp.")
    if ep > 1 and not args.get("num_experts"):
        raise UsageError("The model has no experts, so --ep must be 1.")
    require_divisor("--ep", ep, {"num_experts": args.get("num_experts") or 1})
    if max(tp, grid.expert_tp) == 1:
        return
    try:
        dense, experts = _cut_lengths(checkpoint, args, layer_spec)
    except ValueError as error:
        raise ModelError(f"The model cannot be cut: {error}. Use --tp 1.") from error
    groups = "num_query_groups", args.get("num_query_groups") or 1  # at a multiple, Megatron cuts inside a group
    if grid.expert_tp == tp:
        require_divisor("--tp", tp, dense | experts, "--etp cuts the experts otherwise." if experts else "", groups)
    else:
        require_divisor("--tp", tp, dense, groups=groups)
        require_divisor("--etp", grid.expert_tp, experts)


def choose_grid(checkpoint: MegatronCheckpoint, request: LayoutRequest, layer_spec: str) -> RankGrid:
    """From the user's request and the source, checked against the model."""
    args = checkpoint.normalized_args
    if max(request.tp or 1, request.pp or 1, request.ep or 1, request.etp or 1, request.vpp or 1) > limits.RANKS:
        raise UsageError(f"No parallel size can exceed {limits.RANKS:,}. Give a smaller one.")
    pp, layers_per_stage = _stages(checkpoint, request, len(names.layers_in(checkpoint.state_dict)))
    tp = request.tp or checkpoint.layout.tp
    if not args.get("num_experts") and request.etp not in (None, 1, tp):
        raise UsageError("The model has no experts, so --etp does not apply. Leave it out.")
    # Megatron's default follows TP, and so does ours unless the source had departed from it.
    expert_tp = request.etp or (tp if checkpoint.expert_tp == checkpoint.layout.tp else checkpoint.expert_tp)
    if args.get("num_experts") and args.get("add_bias_linear"):
        if request.etp not in (None, 1):
            raise UsageError("Megatron does not cut experts that have biases. Leave out --etp, and use --ep.")
        expert_tp = 1
    grid = RankGrid(
        Layout(tp, pp, request.ep or checkpoint.layout.ep),
        expert_tp if args.get("num_experts") else tp,
        layers_per_stage,
    )
    _require_fit(grid, checkpoint, args, layer_spec)
    return grid


@dataclass(frozen=True)
class WriteSpec:
    """All that the writer of a format needs."""

    source: MegatronCheckpoint
    grid: RankGrid
    layer_spec: str
    expert_form: ExpertForm
    args: Args
    tensors: dict[str, LazyTensor]
    stored_names: dict[str, str]  # with folded norms, but numbered as in the whole model
    common: Passthrough
    extra_states: OutputExtraStates


def expert_form_for(
    checkpoint: MegatronCheckpoint, file_format: str, layer_spec: str, wanted: str | None
) -> ExpertForm:
    """A trained model keeps its form. Others get the one that recipes for Transformer Engine use."""
    if not checkpoint.args.get("num_experts"):
        if wanted:
            raise UsageError("The model has no experts, so --experts does not apply. Leave it out.")
        return "sequential"
    if wanted:
        is_grouped = wanted == "grouped"
    elif checkpoint.common.file:
        is_grouped = checkpoint.expert_form != "sequential"
    else:
        is_grouped = bool(checkpoint.args.get("moe_grouped_gemm")) or (file_format, layer_spec) == ("torch", "te")
    if not is_grouped:
        return "sequential"
    keeps_form = checkpoint.expert_form != "sequential" and layer_spec == checkpoint.layer_spec
    return checkpoint.expert_form if keeps_form else grouped_form(checkpoint.args, layer_spec)


def stored_names_for(checkpoint: MegatronCheckpoint, file_format: str, layer_spec: str) -> dict[str, str]:
    """The source's own names serve wherever they can, since a custom spec may fold other norms."""

    def folds(name: str) -> bool:
        if (file_format, layer_spec) == (checkpoint.format, checkpoint.layer_spec):
            return name in checkpoint.folded
        if layer_spec == "local" and file_format == "torch":
            return False
        return names.folds(name, checkpoint.state_dict, local_keys=layer_spec == "local")

    return {name: names.folded(name) if folds(name) else name for name in checkpoint.state_dict}
