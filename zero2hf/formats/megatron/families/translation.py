"""A whole Megatron model's tensors as those of a transformers model, checked against its config."""

from __future__ import annotations

from pathlib import Path
from typing import TYPE_CHECKING, NamedTuple

from zero2hf.core.model import Document
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families import checks, configs, fusions
from zero2hf.formats.megatron.families.family import Family
from zero2hf.formats.megatron.families.normalized_args import ZERO_CENTRED, normalized_args
from zero2hf.formats.megatron.families.vocabulary import true_size
from zero2hf.formats.megatron.state import State
from zero2hf.models.matching.completion import is_named
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.tensors import FLOAT32, Computed, DType, LazyTensor, narrow
from zero2hf.text import some

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton


class Translation(NamedTuple):
    skeleton: Skeleton
    values: dict[str, LazyTensor]  # under Hugging Face's on-disk names
    origins: dict[str, str]  # Megatron's name for each
    extras: dict[str, LazyTensor]  # what is no part of the model


class Translator:
    def __init__(self, state: State, where: Path, options: ModelOptions, notes: Notes) -> None:
        self._state, self._where, self._options, self._notes = state, where, options, notes

    def run(self, family: Family, document: Document, origin: Path, dtype: DType) -> Translation:
        options, where = self._options, self._where
        saved = normalized_args(self._state.args, where)
        tensors, extras = self._sort(self._state.tensors, family)
        document = document | {"vocab_size": self._vocabulary(tensors, saved, document)}
        skeleton = checks.skeleton_for(document, family, dtype, origin, options)
        args = configs.args_of(skeleton.model.config, family, origin)
        if saved.get(ZERO_CENTRED) and not args[ZERO_CENTRED]:
            tensors, saved = self._with_plain_norms(tensors, dtype), saved | {ZERO_CENTRED: False}
        configs.require_agreement(saved, args, family, where, origin)
        checks.require_known_experts(tensors, args["num_experts"], where)
        checks.require_same_function(saved | args, family, where)
        self._warn_of_doubts(saved, args, family)

        values, origins = self._translate(tensors, family, args, document["vocab_size"])
        checks.loaded_whole(values, skeleton, where)
        if not args["untie_embeddings_and_output_weights"]:  # any copy has just been found equal
            values = {name: tensor for name, tensor in values.items() if family.holder_of(name) != names.OUTPUT}
        return Translation(skeleton, values, {name: origins[name] for name in values}, extras)

    def _sort(
        self, tensors: dict[str, LazyTensor], family: Family
    ) -> tuple[dict[str, LazyTensor], dict[str, LazyTensor]]:
        """The model's tensors, and those that --extra sets aside."""
        extras = {name: tensor for name, tensor in tensors.items() if not family.parts_of(name)}
        expected = (*self._options.extra, *(f"{prefix}*" for prefix in names.VISION))
        if unknown := [name for name in extras if not is_named(name, expected)]:
            raise ModelError(
                f"{self._where} holds {some(unknown)}, which the family {family.model_type} does not know. Pass "
                "another --family, or --extra PATTERN to keep what is no part of the model in a file beside it."
            )
        own = {name: tensor for name, tensor in tensors.items() if name not in extras}
        checks.require_plain_floats(own, self._where)
        return own, extras

    def _vocabulary(self, tensors: dict[str, LazyTensor], saved: Args, document: Document) -> int:
        if names.EMBEDDING not in tensors:
            raise ModelError(f"{self._where} lacks {names.EMBEDDING}. Use another step, or --raw for what is there.")
        rows, configured = tensors[names.EMBEDDING].shape[0], document.get("vocab_size")
        size = true_size(saved, rows, self._options.vocab_size, configured, self._where)
        if size < rows:
            self._notes.remark(f"The vocabulary has {size} tokens; {rows - size} rows of padding are left out.")
        return size

    def _with_plain_norms(self, tensors: dict[str, LazyTensor], dtype: DType) -> dict[str, LazyTensor]:
        if dtype != FLOAT32:
            raise ModelError(
                f"{self._where} has zero-centred norms ({ZERO_CENTRED}), which are stored less 1. "
                "Adding that 1 would round them in 16 bits: pass --dtype fp32."
            )
        self._notes.remark("The norms are zero-centred, so 1 is added to their weights.")
        return tensors | {
            name: Computed(FLOAT32, tensor.shape, lambda weight: weight.float() + 1, tensor)
            for name, tensor in tensors.items()
            if name.endswith("norm.weight")
        }

    def _warn_of_doubts(self, saved: Args, args: Args, family: Family) -> None:
        if "num_layers" not in saved:
            self._notes.warn(
                f"{self._where} has no training arguments, so only shapes were checked against the config: "
                "not the heads, the RoPE base or the norms."
            )
        elif unrecorded := configs.unrecorded(saved, args, family):
            self._notes.warn(
                f"The config implies {some(unrecorded)}, which the arguments in {self._where} do not record. "
                "Check that training used the same."
            )

    def _translate(
        self, tensors: dict[str, LazyTensor], family: Family, args: Args, vocabulary: int
    ) -> tuple[dict[str, LazyTensor], dict[str, str]]:
        values: dict[str, LazyTensor] = {}
        origins: dict[str, str] = {}
        padded = names.vocabulary_in(tensors)
        if names.OUTPUT in tensors and names.OUTPUT not in padded:
            raise ModelError(
                f"{names.OUTPUT} in {self._where} has the shape {list(tensors[names.OUTPUT].shape)}, so this is a "
                "critic or reward model, which no family describes. Use `zero2hf convert --raw`."
            )
        for name, tensor in tensors.items():
            targets = family.parts_of(name)
            try:
                unpadded = narrow(tensor, 0, 0, vocabulary) if name in padded else tensor
                parts = fusions.split(name, unpadded, len(targets), family, args)
            except (ValueError, LookupError) as error:
                raise ModelError(
                    f"{name} in {self._where} does not fit the config: {error}. Check --config."
                ) from error
            for target, part in zip(targets, parts, strict=True):
                if target in values:
                    raise ModelError(f"The family sends both {origins[target]} and {name} to {target}. Correct it.")
                values[target], origins[target] = part, name
        return values, origins
