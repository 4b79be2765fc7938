"""Megatron's and ModelScope's checkpoints as targets: from their own kind as they are, else through a family."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import ClassVar

from zero2hf.core.model import Document, Model, Tensors
from zero2hf.core.plan import Plan
from zero2hf.core.results import Resharding
from zero2hf.errors import ModelError
from zero2hf.formats.base import Target
from zero2hf.formats.megatron import modelscope_folder, names
from zero2hf.formats.megatron.families.configs import fitting_families
from zero2hf.formats.megatron.families.family import BUILT_IN, Family, family_of_config, named_family
from zero2hf.formats.megatron.families.from_hf import to_megatron
from zero2hf.formats.megatron.families.normalized_args import normalized_args
from zero2hf.formats.megatron.families.to_hf import refuse_deepspeed_options
from zero2hf.formats.megatron.families.vocabulary import own_config
from zero2hf.formats.megatron.folders import RELEASE, TRACKER
from zero2hf.formats.megatron.read.missing_tensors import require_no_gaps
from zero2hf.formats.megatron.source import MegatronSource
from zero2hf.formats.megatron.state import State
from zero2hf.formats.megatron.write.modelscope import not_gpt3, plan_modelscope, plan_modelscope_of_model
from zero2hf.formats.megatron.write.padding import vocabulary_of
from zero2hf.formats.megatron.write.planning import plan_megatron, plan_release, with_family
from zero2hf.libraries.transformers import config as config_edits
from zero2hf.models.matching.completion import is_named
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, ModelOptions
from zero2hf.text import some
from zero2hf.transforms import all_in, rounded


def _chosen(state: State, options: ModelOptions, notes: Notes) -> State:
    """The tensors that are to be written, in their dtype."""
    named = (name for name in state.tensors if is_named(name, options.extra))
    if unwanted := [name for name in named if not any(family.parts_of(name) for family in BUILT_IN.values())]:
        notes.warn(f"Left out, as no part of the model: {some(unwanted)}.")
        found = state.read_extra_states()
        whole_modules = tuple({name.partition(".")[0] + "." for name in unwanted} - {"decoder."})
        kept = {key: values for key, values in found.items() if not key.startswith(whole_modules)}
        state = replace(state, read_extra_states=lambda: kept)
    elif options.extra:
        notes.warn("--extra names no tensor that could be left out: those that a family knows always stay.")
    tensors = {name: tensor for name, tensor in state.tensors.items() if name not in unwanted}
    return replace(state, tensors=rounded(Tensors(tensors, dtypes=all_in(tensors, options.dtype))))


def _family_of(state: State, config: tuple[Document, Path] | None, named: str | None, where: Path) -> Family | None:
    """None is needed, but one is worth reporting."""
    if config:
        return family_of_config(*config, named) if named or config[0].get("model_type") in BUILT_IN else None
    fitting = [named_family(named)] if named else fitting_families(normalized_args(state.args, where))
    return fitting[0] if len(fitting) == 1 else None


class MegatronTarget(Target[Resharding]):
    signs: ClassVar[tuple[str, ...]] = (TRACKER,)

    @property
    def _state(self) -> State | None:
        return self.source.checkpoint.state if isinstance(self.source, MegatronSource) else None

    @property
    def _request(self) -> LayoutRequest:
        """Through a family, only the tensor-parallel size of a Megatron source is kept."""
        return replace(self.layout, tp=self.layout.tp or (self._state.layout.tp if self._state else None))

    def _checked(self, state: State) -> State:
        where, options = self.source.location.tag, self.source.model_options
        refuse_deepspeed_options(options)
        require_no_gaps(state, where)
        state = _chosen(state, options, self.source.notes)
        if unjoined := next((name for name in state.tensors if names.UNJOINED in name), None):
            raise ModelError(
                f"No rule says how {unjoined.partition(names.UNJOINED)[0]} in {where} is cut over tensor-parallel "
                "ranks. Leave it out with --extra, or have Megatron save the model with --ckpt-format torch_dist."
            )
        return state

    def rewrite(self) -> Plan[Resharding] | None:
        state = self._state
        if state is None or state.format == "modelscope" or "num_layers" not in state.args:
            return None  # a family must translate the arguments, or stand in for them
        location, options, notes = self.source.location, self.source.model_options, self.source.notes
        state, where = self._checked(state), location.tag
        config = own_config(state, location, options, notes)
        family = _family_of(state, config, options.family, where)
        rows, tokens = (
            state.tensors[names.EMBEDDING].shape[0],
            config_edits.vocabulary_of(config[0]) if config else None,
        )
        vocabulary = vocabulary_of(state.args, rows, options.vocab_size, tokens, where)
        state.iteration = None if where.name == RELEASE else state.iteration
        plan = plan_megatron(state, vocabulary, self, self.layout)
        if state.iteration is not None:
            notes.remark("Optimizer and RNG state are not carried over: load with --no-load-optim --no-load-rng.")
        return with_family(plan, family) if family else plan

    def plan(self, model: Model) -> Plan[Resharding]:
        source = self.source
        self.require_plain(model)
        plan = plan_release(
            to_megatron(model, source.location.tag, source.model_options, source.notes), self, self._request
        )
        if source.from_training:
            source.notes.remark(
                "The result is a release: training from it starts at iteration 0, with a new optimizer."
            )
        return plan


class ModelScopeTarget(MegatronTarget):
    signs = modelscope_folder.PATTERNS

    def rewrite(self) -> Plan[Resharding] | None:
        state = self._state
        if state and state.format == "modelscope":
            return plan_modelscope(self._checked(state), self)
        if state and state.args.get("position_embedding_type") not in (None, "learned_absolute"):
            raise not_gpt3(self.source.location.tag)
        return None

    def plan(self, model: Model) -> Plan[Resharding]:
        self.require_plain(model)
        return plan_modelscope_of_model(model, self, self._request)
