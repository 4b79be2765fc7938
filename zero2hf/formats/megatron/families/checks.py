"""Asks transformers whether tensors under their on-disk names are exactly a family's model."""

from __future__ import annotations

import json
from collections.abc import Iterable, Iterator, Mapping
from pathlib import Path
from typing import TYPE_CHECKING

from zero2hf.core.model import Document
from zero2hf.engine.compare import same_values
from zero2hf.errors import ModelError
from zero2hf.formats.megatron import names
from zero2hf.formats.megatron.arguments import Args
from zero2hf.formats.megatron.families.family import BUILT_IN, Family
from zero2hf.libraries import import_modules
from zero2hf.options import ModelOptions
from zero2hf.tensors import DType, LazyTensor
from zero2hf.text import some

if TYPE_CHECKING:
    from zero2hf.libraries.transformers.skeleton import Skeleton

_OWN_SPECS = ("local", "megatron.core.models.gpt.gpt_layer_specs")
_ADVICE = "Pass the --config of the model that was trained."


def skeleton_for(document: Document, family: Family, dtype: DType, origin: Path, options: ModelOptions) -> Skeleton:
    from zero2hf.libraries.transformers.classes import find_classes

    import_modules(options.imports)
    document = document | {"architectures": [family.architecture]}
    classes = find_classes(document, [origin.parent] if options.trust_remote_code else [], bool(options.imports), {})
    if not classes or not classes.declared:
        raise ModelError(
            f"transformers has no {family.architecture} for the type '{family.model_type}'. "
            "Check the family, upgrade transformers, or pass --import."
        )
    skeleton: Skeleton = classes.skeleton(classes.declared, document, dtype, origin)
    return skeleton


def require_plain_floats(tensors: Mapping[str, LazyTensor], where: Path) -> None:
    if name := next((name for name, tensor in tensors.items() if not tensor.dtype.castable), None):
        raise ModelError(f"{name} in {where} is quantised ({tensors[name].dtype}). Use unquantised weights.")


def require_known_experts(megatron_names: Iterable[str], count: int | None, where: Path) -> None:
    """transformers stacks experts in their order, and would take 0, 1 and 3 for three."""
    for name in megatron_names:
        if (match := names.EXPERT.fullmatch(name)) and int(match[2]) >= (count or 0):
            raise ModelError(
                f"{where} holds an expert {match[2]}, but the model has {count or 'no'} experts. {_ADVICE}"
            )


def loaded_whole(tensors: Mapping[str, LazyTensor], skeleton: Skeleton, where: Path) -> dict[str, LazyTensor]:
    """What the model would hold after loading `tensors`, which must fill it and all have a place."""
    model = f"{skeleton.name} as {skeleton.origin} describes it"
    if strays := [name for name in tensors if skeleton.target(name) is None]:
        raise ModelError(f"{where} holds {some(strays)}, for which {model} has no place. {_ADVICE}")
    loaded = skeleton.load(tensors)
    for tie in skeleton.ties:
        present = [name for name in tie if name in loaded]
        if any(not same_values(loaded[present[0]], loaded[name]) for name in present[1:]):
            raise ModelError(
                f"{skeleton.origin} ties {' and '.join(present)}, but they differ in {where}. "
                "Set tie_word_embeddings to false."
            )
        loaded |= dict.fromkeys(tie, loaded[present[0]]) if present else {}
    if lacking := [name for name in skeleton.required if name not in loaded]:
        raise ModelError(f"{where} has nothing for {some(lacking)}, which {model} needs. {_ADVICE}")
    for name, tensor in loaded.items():
        if tensor.shape != skeleton.shapes[name]:
            raise ModelError(
                f"{name} has the shape {list(tensor.shape)} in {where}, "
                f"but {list(skeleton.shapes[name])} in {model}. {_ADVICE}"
            )
    return loaded


def require_buildable(args: Mapping[str, object], origin: Path) -> None:
    normalised = args["moe_router_score_function"] == "softmax" and not args["moe_router_pre_softmax"]
    if args["num_experts"] and args["moe_router_topk"] == 1 and normalised:
        raise ModelError(
            f"The model of {origin} gives each token's single expert a weight of 1, which Megatron refuses to build. "
            "Its --moe-router-pre-softmax would be another model, so keep this one in transformers."
        )


def _unmatched(args: Args) -> Iterator[tuple[str, str]]:
    if factor := args.get("moe_expert_capacity_factor"):
        yield (
            "moe_expert_capacity_factor",
            f"with an expert capacity of {factor} Megatron drops tokens, in evaluation too, and transformers none",
        )
    spec = args.get("spec")
    if spec and not str(spec[0] if isinstance(spec, list) else spec).startswith(_OWN_SPECS):
        yield "spec", f"its layers are built by --spec {spec}, whose code is unknown"
    if args.get("multi_latent_attention") and (epsilon := args["layernorm_epsilon"]) != 1e-6:
        yield (
            "layernorm_epsilon",
            f"in the norms of the latent attention Megatron uses an epsilon of {epsilon}, and transformers 1e-06",
        )


def require_same_function(args: Args, family: Family, where: Path) -> None:
    """Refuse arguments for which transformers has no setting at all, unless the family waives them."""
    if found := {name: cause for name, cause in _unmatched(args) if name not in family.unchecked_args}:
        extends = family.model_type if family.model_type in BUILT_IN else "..."
        waiver = json.dumps({"extends": extends, "unchecked_args": [*family.unchecked_args, *found]})
        raise ModelError(
            f"The model of {where} would give other logits in Megatron and in transformers: "
            f"{'; '.join(found.values())}. To accept that, pass --family with a file that holds {waiver}."
        )
