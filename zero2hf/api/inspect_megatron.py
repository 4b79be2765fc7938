"""What `inspect` says of a Megatron checkpoint."""

from __future__ import annotations

from dataclasses import replace
from typing import TYPE_CHECKING

from zero2hf.filesystems.files import read_json
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.families.configs import fitting_families
from zero2hf.formats.megatron.families.family import BUILT_IN
from zero2hf.formats.megatron.families.normalized_args import normalized_args
from zero2hf.formats.megatron.families.to_hf import config_for
from zero2hf.formats.megatron.families.vocabulary import recorded_size
from zero2hf.formats.megatron.read.reader import MegatronCheckpoint
from zero2hf.models.model_folders import ModelFolders
from zero2hf.notes import Notes
from zero2hf.options import Options

if TYPE_CHECKING:
    from zero2hf.api.inspect import Inspection


def with_megatron(report: Inspection, checkpoint: MegatronCheckpoint, options: Options) -> tuple[Inspection, list[str]]:
    """The report, and the options that converting will ask for."""
    state, tensors = checkpoint.state, checkpoint.state.tensors
    args = normalized_args(state.args, checkpoint.location.tag)
    families, needs = fitting_families(args) if "num_layers" in args else [], []
    if config := config_for(state, ModelFolders(checkpoint.location, options, None, None, Notes(silent=True))):
        model_type = read_json(config)["model_type"]
        families = [family for family in BUILT_IN.values() if family.model_type == model_type]
    elif "num_layers" not in args or names.EMBEDDING not in tensors:
        needs = ["--config", "MODEL_FOLDER_OR_ID"]
    elif recorded_size(args, tensors[names.EMBEDDING].shape[0]) is None:
        needs = ["--vocab-size", "TOKENS"]
    if len(families) != 1 and "--config" not in needs:
        needs += ["--family", "_OR_".join(family.model_type for family in families) or "FAMILY_JSON"]
    report = replace(
        report,
        format="ModelScope GPT-3" if state.format == "modelscope" else f"Megatron {state.format}",
        ranks=state.ranks,
        parallelism=state.layout._asdict(),
        step=checkpoint.step,
        precision=checkpoint.precision.name,
        model_class=" or ".join(family.architecture for family in families) or None,
        trained_parameters=sum(tensor.numel for tensor in tensors.values()),
        sizes={use: state.sizes[use] for use in ("weights", "optimizer", "other")},
        output_bytes=sum(tensor.nbytes for tensor in tensors.values()),
    )
    return report, needs
