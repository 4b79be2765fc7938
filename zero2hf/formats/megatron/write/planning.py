"""Plans a Megatron checkpoint of a whole model, at any layout."""

from __future__ import annotations

import math
from dataclasses import replace
from functools import partial

from zero2hf.containers.layout import FileLayout
from zero2hf.core.checkpoint import main_dtype
from zero2hf.core.parallel import with_rows
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Resharding
from zero2hf.filesystems.files import matching
from zero2hf.formats.base import Target
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.experts import grouped_form
from zero2hf.formats.megatron.families.family import Family
from zero2hf.formats.megatron.families.from_hf import MegatronModel
from zero2hf.formats.megatron.families.normalized_args import normalized_args
from zero2hf.formats.megatron.folders import RELEASE, TRACKER, iteration_folder
from zero2hf.formats.megatron.stages import stage_args
from zero2hf.formats.megatron.state import ExpertForm, Passthrough, State
from zero2hf.formats.megatron.write.extra_states import ExtraStates
from zero2hf.formats.megatron.write.flags import flags_of, of_the_model
from zero2hf.formats.megatron.write.padding import Vocabulary, padding_args
from zero2hf.formats.megatron.write.passthrough import common_entries
from zero2hf.formats.megatron.write.per_rank import per_rank_files
from zero2hf.formats.megatron.write.rank_grid import RankGrid, choose_grid
from zero2hf.formats.megatron.write.spec import WriteSpec
from zero2hf.formats.megatron.write.torch_dist import distributed_files
from zero2hf.options import LayoutRequest
from zero2hf.tensors import DType
from zero2hf.text import some

_OWN_FILES = ("mp_rank_*/*.pt", "*.distcp", "common.pt", "metadata.json", ".metadata")
_WITHOUT_TRAINING_STATE = ("--no-load-optim", "--no-load-rng")


def _layout_args(grid: RankGrid, saved: Args, file_format: str, layer_spec: str) -> Args:
    tp, pp, ep = grid.layout
    stages = stage_args(grid.layers_per_stage, pp, saved.get("mtp_num_layers") or 0)
    context = saved.get("context_parallel_size") or 1
    processes = math.lcm(tp * context, grid.expert_tp * ep)
    derived = {
        "world_size": processes * pp,
        "data_parallel_size": processes // (tp * context),
        "transformer_pipeline_model_parallel_size": pp,
        "encoder_pipeline_model_parallel_size": 0,
        "encoder_tensor_model_parallel_size": 0,
        "use_dist_ckpt": file_format != "torch",
    }
    return {
        "tensor_model_parallel_size": tp,
        "pipeline_model_parallel_size": pp,
        "expert_model_parallel_size": ep,
        "expert_tensor_parallel_size": grid.expert_tp,
        **{name: value for name, value in stages.items() if value or name in saved},
        **{name: value for name, value in derived.items() if name in saved},
        "add_position_embedding": saved.get("add_position_embedding", True),
        "transformer_impl": "local" if layer_spec == "local" else "transformer_engine",
        "ckpt_format": file_format,
    }


def _dtype_args(dtype: DType) -> Args:
    return {"params_dtype": dtype.name, "bf16": dtype.name == "bfloat16", "fp16": dtype.name == "float16"}


def _expert_form(state: State, layer_spec: str) -> ExpertForm:
    keeps_form = state.expert_form == "sequential" or layer_spec == state.layer_spec
    return state.expert_form if keeps_form else grouped_form(state.args, layer_spec)


def _stored_names(state: State, file_format: str, layer_spec: str) -> dict[str, str]:
    """The source's own names serve wherever they can, since a custom spec may fold other norms."""

    def folds(name: str) -> bool:
        if (file_format, layer_spec) == (state.format, state.layer_spec):
            return name in state.folded
        if layer_spec == "local" and file_format == "torch":
            return False
        return names.folds(name, state.tensors, local_keys=layer_spec == "local")

    return {name: names.folded(name) if folds(name) else name for name in state.tensors}


def plan_megatron(
    state: State, vocabulary: Vocabulary, target: Target[Resharding], request: LayoutRequest
) -> Plan[Resharding]:
    """A `state` without an iteration becomes a release."""
    where, notes, output = target.source.location.tag, target.source.notes, target.folder
    file_format, layer_spec = request.format or state.format, request.layer_spec or state.layer_spec
    meaning, dtype = normalized_args(state.args, where), main_dtype(state.tensors.values())
    grid, expert_form = choose_grid(state, meaning, request, layer_spec), _expert_form(state, layer_spec)
    is_saved = bool(state.common.file)

    changes = {} if is_saved else dict(state.args)
    changes |= padding_args(vocabulary, state.args, grid.layout.tp, request.padded_vocab_size)
    if state.args.get("mtp_num_layers") and not any(name.startswith("mtp.") for name in state.tensors):
        changes["mtp_num_layers"] = None
    changes |= _layout_args(grid, state.args | changes, file_format, layer_spec)
    changes |= _dtype_args(dtype) if target.source.model_options.dtype or not is_saved else {}
    changes |= {"no_save_optim": True, "no_save_rng": True} if is_saved else {}
    changes |= {"moe_grouped_gemm": True} if expert_form != "sequential" else {}
    only_safe = file_format == "torch_dist" != state.format  # Megatron loads `common.pt` with `weights_only`
    common, unsafe = common_entries(state.common, changes, only_safe)
    if unsafe:
        notes.warn(f"Left out of the arguments, as objects that Megatron would refuse to load: {some(unsafe, 6)}.")

    rows = changes["padded_vocab_size"]
    tensors = state.tensors | {
        name: with_rows(state.tensors[name], rows) for name in names.vocabulary_in(state.tensors)
    }
    stored_names = _stored_names(state, file_format, layer_spec)
    extra_states = ExtraStates(state, stored_names.values(), layer_spec, per_rank=file_format == "torch")
    args = state.args | changes
    spec = WriteSpec(state, grid, layer_spec, expert_form, args, tensors, stored_names, common, extra_states)
    files = per_rank_files(spec) if file_format == "torch" else distributed_files(spec, target.options.max_shard_size)
    if lost := extra_states.left_behind():
        notes.warn(f"This layout has no place for {some(lost)}, so FP8 scaling starts afresh there.")
    if rows > vocabulary.rows and is_saved:
        notes.remark(f"The embedding is padded from {vocabulary.rows} to {rows} rows.")
    elif rows < vocabulary.rows:
        notes.remark(f"With {vocabulary.tokens} tokens, the embedding is cut from {vocabulary.rows} to {rows} rows.")

    folder = iteration_folder(state.iteration)
    tracker = folder if state.iteration is None else str(state.iteration)
    shown = of_the_model(args) if is_saved else args
    files = {f"{folder}/{name}": file for name, file in files.items()}
    without_training_state = () if state.iteration is None else _WITHOUT_TRAINING_STATE
    result = Resharding(
        source=where,
        output_dir=output,
        format=file_format,
        family=None,
        dtype=dtype.name,
        **grid.layout._asdict(),
        etp=grid.expert_tp,
        vpp=len(grid.layers_per_stage) // grid.layout.pp,
        layers_per_stage=grid.layers_per_stage,
        files={output / name: file.size for name, file in files.items()},
        mapping={names.with_prefix(name, state.multimodal): () for name in tensors},
        megatron_args=(*flags_of(shown), *without_training_state, "--load", str(output)),
        iteration=state.iteration,
    )
    stale = partial(matching, output, [f"{folder}/{pattern}" for pattern in _OWN_FILES])
    files[TRACKER] = FileLayout.of_bytes(tracker.encode())
    return Plan([Folder(output, files, [TRACKER], stale, rivals=("iter_*", RELEASE))], result)


def with_family(plan: Plan[Resharding], family: Family) -> Plan[Resharding]:
    mapping = {name: tuple(family.parts_of(name.removeprefix(names.LANGUAGE))) for name in plan.result.mapping}
    return replace(plan, result=replace(plan.result, family=family.model_type, mapping=mapping))


def plan_release(model: MegatronModel, target: Target[Resharding], request: LayoutRequest) -> Plan[Resharding]:
    """For a model that Megatron did not save."""
    heads, tokens = model.args["num_attention_heads"], model.args["vocab_size"]
    args = model.args | {"group_query_attention": model.args.get("num_query_groups", heads) != heads}
    state = State("none", args, tensors=model.tensors, common=Passthrough({"checkpoint_version": 3.0, "iteration": 0}))
    return with_family(plan_megatron(state, Vocabulary(tokens, tokens, None), target, request), model.family)
