"""Reads the `torch` format, where each rank's file holds its slices under its own numbering."""

from __future__ import annotations

from itertools import accumulate
from pathlib import Path

from zero2hf.containers.pickles.records import as_mapping
from zero2hf.containers.torch_file import TorchFile
from zero2hf.errors import CheckpointError
from zero2hf.filesystems.files import RESTORE, blaming, damaged
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.read.ranks import Ranks, model_chunks, open_ranks
from zero2hf.formats.megatron.read.slices import Place, Slices
from zero2hf.formats.megatron.state import ExtraStates, Passthrough, State


def _layer_count(file: TorchFile, chunk: int) -> int:
    return len(names.layers_in(key.removeprefix(names.LANGUAGE) for key in model_chunks(file)[chunk]))


def _layers_per_stage(ranks: Ranks) -> tuple[int, ...]:
    """Counting serves every way of splitting the layers."""
    leaders = {rank.stage: file for rank, file in sorted(ranks.files.items(), reverse=True)}
    chunks = len(model_chunks(leaders[0]))
    for rank, file in ranks.files.items():
        if len(model_chunks(file)) != chunks:
            raise damaged(file.path, f"it has another number of virtual stages than {leaders[0].path}")
        for ours, theirs in zip(model_chunks(file), model_chunks(leaders[rank.stage]), strict=True):
            if odd := sorted(key for key in ours.keys() ^ theirs.keys() if names.EXTRA_STATE not in key):
                raise CheckpointError(f"Only one of {file.path} and {leaders[rank.stage].path} has {odd[0]}. {RESTORE}")
    return tuple(_layer_count(leaders[stage], chunk) for chunk in range(chunks) for stage in range(ranks.layout.pp))


def read_per_rank(folder: Path, threads: int) -> State:
    ranks = open_ranks(folder, threads)
    files = list(ranks.files.values())
    state = State("torch", ranks.args, ranks.iteration, ranks.layout, len(files), files, expert_tp=ranks.expert_tp)
    state.multimodal = any(key.startswith(names.LANGUAGE) for file in files for key in model_chunks(file)[-1])
    state.layers_per_stage = _layers_per_stage(ranks)
    state.common = Passthrough(files[0].root, files[0])
    firsts = [0, *accumulate(state.layers_per_stage)]
    extra_states: ExtraStates = {}
    with blaming(folder):
        slices = Slices(state)
    for rank, file in sorted(ranks.files.items()):
        nbytes = 0
        with blaming(file.path):
            for chunk, values in enumerate(model_chunks(file)):
                place = Place(rank.tp, rank.tp % ranks.expert_tp, rank.ep, firsts[chunk * ranks.layout.pp + rank.stage])
                tensors = {}
                for key, value in values.items():
                    name = names.without_prefix(key, state.multimodal)
                    if names.EXTRA_STATE in name:
                        by_rank = extra_states.setdefault(slices.global_name(name, place), {})
                        by_rank[rank.tp, rank.ep] = Passthrough(value, file)
                    elif value is not None and (stored := file.tensor(value)).numel:
                        tensors[name], nbytes = stored, nbytes + stored.nbytes
                slices.add(tensors, place)
            use = "other" if as_mapping(file.root).get("optimizer") is None else "optimizer"
        state.sizes.update({"weights": nbytes, use: max(0, file.file.size - nbytes)})
    with blaming(folder):
        slices.finish()
    state.read_extra_states = lambda: extra_states
    return state
