"""Megatron's and ModelScope's checkpoints as targets: from their own kind as they are, else through a family."""

from __future__ import annotations

from dataclasses import replace
from functools import partial
from typing import ClassVar

from zero2hf.containers.layout import FileLayout
from zero2hf.core.model import Model, Tensors
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Resharding
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import matching
from zero2hf.formats.base import Target
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args, normalize
from zero2hf.formats.megatron.checkpoint import BACKENDS, COMMON, RELEASE, TRACKER, MegatronCheckpoint, iteration_folder
from zero2hf.formats.megatron.families.configs import fitting_families
from zero2hf.formats.megatron.families.differences import beyond_flags
from zero2hf.formats.megatron.families.family import BUILT_IN, Family, family_of_config, named_family
from zero2hf.formats.megatron.families.from_hf import to_megatron
from zero2hf.formats.megatron.families.to_hf import refuse_deepspeed_options
from zero2hf.formats.megatron.read import modelscope
from zero2hf.formats.megatron.read.checks import require_no_gaps
from zero2hf.formats.megatron.rope import ROPE_ARGS, is_from_parser
from zero2hf.formats.megatron.source import MegatronSource
from zero2hf.formats.megatron.vocabulary import Config, known_token_count, own_config, padding_args
from zero2hf.formats.megatron.write.args import dtype_args, flags_of, layout_args, of_the_model
from zero2hf.formats.megatron.write.modelscope import not_gpt3, plan_modelscope, plan_modelscope_of_model
from zero2hf.formats.megatron.write.padding import padded
from zero2hf.formats.megatron.write.passthrough import OutputExtraStates, common_entries
from zero2hf.formats.megatron.write.per_rank import per_rank_files
from zero2hf.formats.megatron.write.spec import WriteSpec, choose_grid, expert_form_for, stored_names_for
from zero2hf.formats.megatron.write.torch_dist import torch_dist_files
from zero2hf.models.matching.completion import is_named
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, ModelOptions
from zero2hf.text import some
from zero2hf.transforms import all_in, rounded

_OWN_FILES = ("mp_rank_*/*.pt", "*.distcp", COMMON, BACKENDS, ".metadata")
_WITHOUT_TRAINING_STATE = ("--no-load-optim", "--no-load-rng")


def _chosen(checkpoint: MegatronCheckpoint, options: ModelOptions, notes: Notes) -> MegatronCheckpoint:
    """The tensors that are to be written, in their dtype."""
    named = (name for name in checkpoint.state_dict if is_named(name, options.extra))
    if unwanted := [name for name in named if not any(family.parts_of(name) for family in BUILT_IN.values())]:
        notes.warn(f"Left out, as no part of the model: {some(unwanted)}.")
        found = checkpoint.read_extra_states()
        whole_modules = tuple({name.partition(".")[0] + "." for name in unwanted} - {"decoder."})
        kept = {key: values for key, values in found.items() if not key.startswith(whole_modules)}
        checkpoint = replace(checkpoint, read_extra_states=lambda: kept)
    elif options.extra:
        notes.warn("--extra names no tensor that could be left out: those that a family knows always stay.")
    tensors = {name: tensor for name, tensor in checkpoint.state_dict.items() if name not in unwanted}
    return replace(checkpoint, state_dict=rounded(Tensors(tensors, dtypes=all_in(tensors, options.dtype))))


def _family_of(checkpoint: MegatronCheckpoint, config: Config | None, named: str | None) -> Family | None:
    """The family to report. Resharding Megatron's own files needs none."""
    if config:
        return family_of_config(*config, named) if named or config.document.get("model_type") in BUILT_IN else None
    fitting = [named_family(named)] if named else fitting_families(checkpoint.normalized_args)
    return fitting[0] if len(fitting) == 1 else None


class MegatronTarget(Target[Resharding]):
    signs: ClassVar[tuple[str, ...]] = (TRACKER,)

    @property
    def _checkpoint(self) -> MegatronCheckpoint | None:
        return self.source.checkpoint if isinstance(self.source, MegatronSource) else None

    @property
    def _request(self) -> LayoutRequest:
        """Through a family, only the tensor-parallel size of a Megatron source is kept."""
        return replace(self.layout, tp=self.layout.tp or (self._checkpoint.layout.tp if self._checkpoint else None))

    def _checked(self, checkpoint: MegatronCheckpoint) -> MegatronCheckpoint:
        where, options = self.source.location.tag, self.source.model_options
        refuse_deepspeed_options(options)
        require_no_gaps(checkpoint)
        checkpoint = _chosen(checkpoint, options, self.source.notes)
        if unjoined := next((name for name in checkpoint.state_dict if names.UNJOINED in name), None):
            raise ModelError(
                f"No rule says how {unjoined.partition(names.UNJOINED)[0]} in {where} is cut over tensor-parallel "
                "ranks. Leave it out with --extra, or have Megatron save the model with --ckpt-format torch_dist."
            )
        return checkpoint

    def rewrite(self) -> Plan[Resharding] | None:
        checkpoint = self._checkpoint
        if checkpoint is None or checkpoint.format == "modelscope" or "num_layers" not in checkpoint.args:
            return None  # a family must translate the arguments, or stand in for them
        options, notes = self.source.model_options, self.source.notes
        checkpoint = self._checked(checkpoint)
        config = own_config(checkpoint, options, notes)
        family = _family_of(checkpoint, config, options.family)
        tokens = known_token_count(checkpoint, options.vocab_size, config)
        iteration = None if checkpoint.location.tag.name == RELEASE else checkpoint.step
        plan = self._plan(self._spec(checkpoint, tokens, self.layout), family, iteration)
        if iteration is not None:
            notes.remark("Optimizer and RNG state are not carried over: load with --no-load-optim --no-load-rng.")
        return plan

    def plan(self, model: Model) -> Plan[Resharding]:
        source = self.source
        self.require_plain(model)
        family, checkpoint = to_megatron(model, source.location, source.model_options, source.notes)
        if checkpoint.args.get("mtp_num_layers") and self._request.format == "torch":
            raise UsageError(
                "In per-rank files the names of multi-token prediction layers depend on Megatron's release. Use "
                f"--format torch_dist, or leave them out with --extra 'model.layers.{checkpoint.args['num_layers']}.*'."
            )
        plan = self._plan(self._spec(checkpoint, checkpoint.embedding_rows, self._request), family, iteration=None)
        if source.from_training:
            source.notes.remark(
                "The result is a release: training from it starts at iteration 0, with a new optimizer."
            )
        return plan

    def _spec(self, checkpoint: MegatronCheckpoint, tokens: int | None, request: LayoutRequest) -> WriteSpec:
        notes, is_saved = self.source.notes, bool(checkpoint.common.file)
        file_format, layer_spec = request.format or checkpoint.format, request.layer_spec or checkpoint.layer_spec
        grid = choose_grid(checkpoint, request, layer_spec)
        expert_form = expert_form_for(checkpoint, file_format, layer_spec, request.experts)

        changes = {} if is_saved else dict(checkpoint.args)
        changes |= padding_args(checkpoint, tokens, grid.layout.tp, request.padded_vocab_size)
        if checkpoint.args.get("mtp_num_layers") and not any(name.startswith("mtp.") for name in checkpoint.state_dict):
            changes["mtp_num_layers"] = None
        changes |= layout_args(grid, checkpoint.args | changes, file_format, layer_spec)
        if self.source.model_options.dtype or not is_saved:
            changes |= dtype_args(checkpoint.precision)
        if is_saved:
            changes |= {"no_save_optim": True, "no_save_rng": True}
        is_grouped = expert_form != "sequential"
        if is_grouped or checkpoint.args.get("moe_grouped_gemm"):
            changes["moe_grouped_gemm"] = is_grouped
        if file_format == "torch" and checkpoint.args.get("num_experts"):
            notes.remark(
                f"Load these files only {'with' if is_grouped else 'without'} --moe-grouped-gemm, or Megatron leaves "
                f"every expert random. --experts {'sequential' if is_grouped else 'grouped'} writes the other form."
            )
        only_safe = file_format == "torch_dist" != checkpoint.format  # Megatron loads `common.pt` with `weights_only`
        common, unsafe = common_entries(checkpoint.common, changes, only_safe)
        if unsafe:
            notes.warn(f"Left out of the arguments, as objects that Megatron would refuse to load: {some(unsafe, 6)}.")

        had, rows = checkpoint.embedding_rows, changes["padded_vocab_size"]
        if rows > had and is_saved:
            notes.remark(f"The embedding is padded from {had} to {rows} rows.")
        elif rows < had:
            notes.remark(f"With {tokens} tokens, the embedding is cut from {had} to {rows} rows.")
        resized = {
            name: padded(checkpoint.state_dict[name], rows) for name in names.vocabulary_in(checkpoint.state_dict)
        }
        stored_names = stored_names_for(checkpoint, file_format, layer_spec)
        extra_states = OutputExtraStates(checkpoint, stored_names.values(), layer_spec, per_rank=file_format == "torch")
        args, tensors = checkpoint.args | changes, checkpoint.state_dict | resized
        return WriteSpec(checkpoint, grid, layer_spec, expert_form, args, tensors, stored_names, common, extra_states)

    def _for_flags(self, spec: WriteSpec) -> Args:
        """The arguments of a trained model that become flags. Another trainer's may go beyond Megatron-LM's."""
        args = spec.args
        if args.get("rope_scaling") or not is_from_parser(args):
            computed = normalize(args, self.source.location.tag)
            args = args | {name: computed[name] for name in ROPE_ARGS if name in computed}
            if found := [text for _, text in beyond_flags(args)]:
                self.source.notes.warn(f"Load it with the trainer that saved it: {some(found)}.")
        return of_the_model(args)

    def _plan(self, spec: WriteSpec, family: Family | None, iteration: int | None) -> Plan[Resharding]:
        """Without an iteration, the output is a release."""
        checkpoint, grid, output, file_format = spec.source, spec.grid, self.folder, spec.args["ckpt_format"]
        files = per_rank_files(spec) if file_format == "torch" else torch_dist_files(spec, self.options.max_shard_size)
        if lost := spec.extra_states.left_behind():
            self.source.notes.warn(f"This layout has no place for {some(lost)}, so FP8 scaling starts afresh there.")

        folder = iteration_folder(iteration)
        files = {f"{folder}/{name}": file for name, file in files.items()}
        flags = flags_of(self._for_flags(spec) if checkpoint.common.file else spec.args)
        without_training_state = () if iteration is None else _WITHOUT_TRAINING_STATE
        result = Resharding(
            source=checkpoint.location.tag,
            output_dir=output,
            format=file_format,
            family=family.model_type if family else None,
            dtype=checkpoint.precision.name,
            **grid.layout._asdict(),
            etp=grid.expert_tp,
            vpp=grid.vpp,
            layers_per_stage=grid.layers_per_stage,
            files={output / name: file.size for name, file in files.items()},
            mapping={
                names.with_prefix(name, checkpoint.multimodal): tuple(family.parts_of(name)) if family else ()
                for name in spec.tensors
            },
            megatron_args=(*flags, *without_training_state, "--load", str(output)),
            iteration=iteration,
        )
        stale = partial(matching, output, [f"{folder}/{pattern}" for pattern in _OWN_FILES])
        files[TRACKER] = FileLayout.of_bytes((RELEASE if iteration is None else str(iteration)).encode())
        return Plan([Folder(output, files, [TRACKER], stale, rivals=("iter_*", RELEASE))], result)


class ModelScopeTarget(MegatronTarget):
    signs = modelscope.PATTERNS

    def rewrite(self) -> Plan[Resharding] | None:
        checkpoint = self._checkpoint
        if checkpoint and checkpoint.format == "modelscope":
            return plan_modelscope(self._checked(checkpoint), self)
        if checkpoint and checkpoint.args.get("position_embedding_type") not in (None, "learned_absolute"):
            raise not_gpt3(self.source.location.tag)
        return None

    def plan(self, model: Model) -> Plan[Resharding]:
        self.require_plain(model)
        return plan_modelscope_of_model(model, self, self._request)
