"""Lays out the `torch` format: one file for each rank."""

from __future__ import annotations

from collections.abc import Iterable, Iterator
from itertools import accumulate
from typing import Any

from zero2hf.containers.layout import FileLayout
from zero2hf.errors import ModelError, UsageError
from zero2hf.formats.megatron import cuts, experts, names
from zero2hf.formats.megatron.checkpoint import RANK_FILE, Passthrough, rank_folder
from zero2hf.formats.megatron.write.passthrough import ZipBuilder
from zero2hf.formats.megatron.write.spec import WriteSpec
from zero2hf.tensors import LazyTensor

_ON_FIRST_STAGE = ("embedding.", *names.VISION)
_ON_LAST_STAGE = ("decoder.final_layernorm.", "output_layer.", "mtp.")

_Held = list[tuple[str, str]]  # a stage's own name, and the name in the whole model


def _by_stage(stored_names: Iterable[tuple[str, str]], layers_per_stage: tuple[int, ...]) -> list[_Held]:
    stages: list[_Held] = [[] for _ in layers_per_stage]
    firsts = [0, *accumulate(layers_per_stage)]
    stage_of = [stage for stage, layers in enumerate(layers_per_stage) for _ in range(layers)]
    for name, stored in stored_names:
        if layer := names.LAYER.fullmatch(stored):
            stage = stage_of[int(layer[1])]
            stages[stage].append((names.in_layer(int(layer[1]) - firsts[stage], layer[2]), name))
        elif len(stages) == 1 or name.startswith((*_ON_FIRST_STAGE, *_ON_LAST_STAGE)):
            stages[0 if name.startswith(_ON_FIRST_STAGE) else -1].append((stored, name))
        else:
            raise ValueError(f"no rule says which pipeline stage holds {name}")
    return stages


def _copies_on_last_stage(spec: WriteSpec) -> _Held:
    """A tied output layer and multi-token prediction each keep the embedding there."""
    tensors, copies = spec.tensors, []
    if any(name.startswith("mtp.") for name in tensors):
        copies += [(name, name) for name in tensors if name.startswith("embedding.")]
    if names.OUTPUT not in tensors and not spec.args.get("untie_embeddings_and_output_weights"):
        copies.append((names.OUTPUT, names.EMBEDDING))
    return copies


class _Rank:
    """One tensor and expert rank, on any stage."""

    def __init__(self, spec: WriteSpec, tp_rank: int, ep_rank: int) -> None:
        self._spec, self._tp_rank, self._ep_rank = spec, tp_rank, ep_rank
        self._experts = (spec.args.get("num_experts") or 0) // spec.grid.layout.ep

    def _own(self, held: _Held) -> Iterator[tuple[str, str]]:
        for local, name in held:
            if not (expert := names.EXPERT.fullmatch(local)):
                yield local, name
            elif int(expert[2]) // self._experts == self._ep_rank:
                yield names.of_expert(expert[1], int(expert[2]) % self._experts, expert[3]), name

    def _slice(self, name: str) -> LazyTensor:
        spec = self._spec
        ranks = spec.grid.expert_tp if names.EXPERT.fullmatch(name) else spec.grid.layout.tp
        cut = cuts.cut_of(name, spec.tensors, whole_latents=spec.layer_spec == "te") if ranks > 1 else None
        return cut.sliced(spec.tensors[name], self._tp_rank % ranks, ranks) if cut else spec.tensors[name]

    def _extra_states(self, held: _Held) -> Iterator[tuple[str, str, Passthrough]]:
        spec, rank = self._spec, (self._tp_rank, self._ep_rank)
        for local, key in self._own(held):
            expert = names.EXPERT.fullmatch(local)
            if not expert or spec.expert_form == "sequential":
                yield local, key, spec.extra_states.of(key, rank)
            elif spec.expert_form == "numbered" and expert[2] == "0":
                # One entry speaks for all the experts of a rank, so it holds only for the same ones.
                key = names.EXPERT.sub(r"\1.\3", key)
                same = spec.grid.layout.ep == spec.source.layout.ep
                yield f"{expert[1]}.{expert[3]}", key, spec.extra_states.of(key, rank) if same else Passthrough(None)

    def state_dict(self, tensors: _Held, extra_states: _Held, file: ZipBuilder) -> dict[str, Any]:
        whole_names = dict(self._own(tensors))
        slices = {local: self._slice(name) for local, name in whole_names.items()}
        values = {local: file.carry(key, passthrough) for local, key, passthrough in self._extra_states(extra_states)}
        for local, tensor in experts.in_form(slices, self._spec.expert_form).items():
            values[local] = file.tensor(whole_names.get(local, local), tensor)
        return {names.with_prefix(local, self._spec.source.multimodal): value for local, value in values.items()}


def _files(spec: WriteSpec) -> Iterator[tuple[str, FileLayout]]:
    grid = spec.grid
    if spec.source.format == "torch_dist":  # where a module may split and rename its tensors as it likes
        for name in filter(names.ANY_LAYER.fullmatch, spec.tensors):
            cuts.cut_of(name, spec.tensors, whole_latents=False)
    tensors = _by_stage(spec.stored_names.items(), grid.layers_per_stage)
    extra_states = _by_stage(((key, key) for key in spec.extra_states.keys), grid.layers_per_stage)
    if len(tensors) > 1:
        tensors[-1] += _copies_on_last_stage(spec)
    for stage in range(grid.layout.pp):
        for tp_rank, ep_rank in grid.ranks_of_a_stage():
            rank, file, models = _Rank(spec, tp_rank, ep_rank), ZipBuilder(), {}
            for chunk, index in enumerate(range(stage, len(tensors), grid.layout.pp)):
                key = f"model{chunk}" if grid.vpp > 1 else "model"
                models[key] = rank.state_dict(tensors[index], extra_states[index], file)
            root = file.carry("args", spec.common) | models
            yield f"{rank_folder(grid.layout, tp_rank, stage, ep_rank)}/{RANK_FILE}", file.layout(root)


def per_rank_files(spec: WriteSpec) -> dict[str, FileLayout]:
    tp, expert_tp = spec.grid.layout.tp, spec.grid.expert_tp
    if tp % expert_tp:
        raise UsageError(
            f"At --etp {expert_tp} and --tp {tp}, ranks with different parts of an expert would load the same file. "
            "Give an --etp that divides --tp, or use --format torch_dist."
        )
    try:
        return dict(_files(spec))
    except (ValueError, LookupError) as error:
        raise ModelError(
            f"The model cannot be written per rank: {error}. Use --format torch_dist, or leave it out with --extra."
        ) from error
