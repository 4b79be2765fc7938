"""Decides what a Megatron checkpoint exports as."""

from __future__ import annotations

from dataclasses import replace
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.core.checkpoint import Checkpoint
from zero2hf.core.model import Document, Model, Tensors, json_bytes
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import read_json
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families import configs
from zero2hf.formats.megatron.families.family import Family, family_of_config, named_family
from zero2hf.formats.megatron.families.normalized_args import normalized_args
from zero2hf.formats.megatron.families.translation import Translator
from zero2hf.formats.megatron.read.modelscope import is_own_config
from zero2hf.formats.megatron.read.reader import MegatronCheckpoint
from zero2hf.formats.megatron.state import State
from zero2hf.libraries.side_files import collect_code, collect_side_files, has_tokenizer
from zero2hf.models import raw
from zero2hf.models.matching.completion import is_named
from zero2hf.models.model_folders import ModelFolders
from zero2hf.notes import Notes
from zero2hf.options import ModelOptions
from zero2hf.text import flag_of, some
from zero2hf.transforms import all_in

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton

_NOT_FOR_MEGATRON = (
    *("adapter", "adapter_config", "adapter_dtype", "adapter_only", "merge_lora"),
    *("prefix", "no_model_check", "exclude_frozen_parameters"),
)


def refuse_deepspeed_options(options: ModelOptions) -> None:
    if option := next((name for name in _NOT_FOR_MEGATRON if getattr(options, name)), None):
        raise UsageError(f"{flag_of(option)} does not apply to a Megatron checkpoint. Leave it out.")


def config_for(state: State, sources: ModelFolders) -> Path | None:
    """ModelScope's own config has already given the arguments, and transformers cannot read it."""
    origin = sources.find_config()
    return None if origin and state.format == "modelscope" and is_own_config(read_json(origin)) else origin


class MegatronBuilder:
    def __init__(self, checkpoint: MegatronCheckpoint, options: ModelOptions, notes: Notes) -> None:
        self._location, self._where = checkpoint.location, checkpoint.location.tag
        self._options, self._notes, self._state = options, notes, checkpoint.state
        refuse_deepspeed_options(options)

    def build(self, checkpoint: Checkpoint) -> Model:
        options, where = self._options, self._where
        dtype = options.dtype or checkpoint.precision
        self._notes.remark("Only the weights are exported: no optimizer, RNG or _extra_state (FP8 scaling) entries.")
        if unjoined := [name for name in self._state.tensors if names.UNJOINED in name]:
            if unnamed := [name for name in unjoined if not is_named(name, options.extra)]:
                raise ModelError(
                    f"No rule says how {unnamed[0].partition(names.UNJOINED)[0]} in {where} is cut over "
                    "tensor-parallel ranks. Name it with --extra to keep each rank's part apart."
                )
            self._notes.warn(f"No rule says how these are cut, so each rank's part stays apart: {some(unjoined)}.")
        if options.raw:
            return Model(dtype, raw.as_trained(checkpoint.weights, options.dtype))
        if dtype.itemsize > checkpoint.precision.itemsize:
            self._notes.warn(f"The weights are {checkpoint.precision}, so {dtype} holds no more than they do.")

        sources = ModelFolders(
            self._location, replace(options, config=options.config or options.base), None, None, self._notes
        )
        saved = normalized_args(self._state.args, where)
        family, document, origin = self._describe(saved, config_for(self._state, sources))
        skeleton, values, origins, extras = Translator(self._state, where, options, self._notes).run(
            family, document, origin, dtype
        )
        if self._state.multimodal:
            self._notes.remark("The model is the language model. The vision tower and projector are kept beside it.")
        return Model(
            dtype,
            Tensors(values, dtypes=all_in(values, options.dtype)),
            skeleton,
            extras=Tensors(extras, dtypes=all_in(extras, options.dtype)),
            files=self._files(sources, skeleton),
            config_path=origin,
            recipe=json_bytes({"tensors": family.tensors, "transposed": family.transposed}),
            origins={name: names.with_prefix(origin, self._state.multimodal) for name, origin in origins.items()},
        )

    def _describe(self, saved: Args, origin: Path | None) -> tuple[Family, Document, Path]:
        named = self._options.family
        if origin:
            document = read_json(origin)
            return family_of_config(document, origin, named), document, origin
        if "num_layers" not in saved:
            raise ModelError(
                f"{self._where} has no training arguments. Pass --config with the model's folder or Hub id."
            )
        family = named_family(named) if named else configs.family_of_args(saved, self._where)
        document = configs.document_of(saved, family, self._where)
        if self._state.format == "modelscope":
            document |= dict.fromkeys(("bos_token_id", "eos_token_id"), saved["eod_id"])
        return family, document, self._where

    def _files(self, sources: ModelFolders, skeleton: Skeleton) -> dict[str, bytes]:
        files = collect_side_files(sources.folders) | {"config.json": json_bytes(skeleton.document)}
        files |= collect_code(files, sources.folders)
        if "generation_config.json" not in files and (derived := skeleton.generation_config()):
            files["generation_config.json"] = derived
        if not has_tokenizer(files):
            self._notes.remark("Megatron saves no tokenizer or special tokens; --config brings them from a model.")
        return files
