"""Lays out vLLM's `sharded_state` format: safetensors files for each rank, beside the config and the tokenizer."""

from __future__ import annotations

from collections.abc import Mapping
from itertools import product

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.safetensors_file import safetensors_layout
from zero2hf.core.model import json_bytes
from zero2hf.core.parallel import Layout
from zero2hf.core.plan import Plan
from zero2hf.errors import UsageError
from zero2hf.formats.megatron.families.from_hf import as_in_family
from zero2hf.formats.vllm.sharding import Sharding, family_of
from zero2hf.formats.vllm.source import PATTERNS, SETTINGS, file_name
from zero2hf.formats.vllm.tables import RELEASE
from zero2hf.libraries.side_files import has_tokenizer
from zero2hf.libraries.transformers.config import with_dtype
from zero2hf.models.hf_model import HfModel
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, Options
from zero2hf.tensors import BFLOAT16, FLOAT16, FLOAT32, DType, LazyTensor, cast
from zero2hf.text import some

_PARTITION = "VLLM_PP_LAYER_PARTITION"
_KERNEL_WIDTH = 128  # FlashInfer's TRTLLM kernels and ROCm's AITER pad each expert to a multiple of up to this


def layout_of(request: LayoutRequest) -> Layout:
    request.allow_only("vllm", "tp", "pp", "ep", "num_layers_per_pp_rank")
    tp, ep = request.tp or request.ep or 1, request.ep or 1
    if ep not in (1, tp):
        raise UsageError(f"vLLM spreads whole experts over all TP ranks or not at all. Use --ep 1 or --ep {tp}.")
    return Layout(tp, request.pp or len(request.num_layers_per_pp_rank or [0]), ep)


def _in_one_dtype(tensors: Mapping[str, LazyTensor], dtype: DType, notes: Notes) -> dict[str, LazyTensor]:
    """vLLM holds all but the routers' correction bias in the model's dtype."""
    if dtype not in (BFLOAT16, FLOAT16, FLOAT32):
        raise UsageError(f"vLLM does not run in {dtype}. Pass --dtype bf16, fp16 or fp32.")
    odd = [name for name, t in tensors.items() if t.dtype != dtype and not name.endswith(".e_score_correction_bias")]
    if rounded := [name for name in odd if tensors[name].dtype.itemsize >= dtype.itemsize]:
        notes.warn(f"Rounded to {dtype}, as vLLM would on loading: {some(rounded)}. --dtype fp32 avoids that.")
    return {**tensors, **{name: cast(tensors[name], dtype) for name in odd}}


def _parts(tensors: Mapping[str, LazyTensor], most_bytes: int) -> list[dict[str, LazyTensor]]:
    parts: list[dict[str, LazyTensor]] = [{}]
    filled = 0
    for name, tensor in tensors.items():
        if parts[-1] and filled + tensor.nbytes > most_bytes:
            parts.append({})
            filled = 0
        parts[-1][name] = tensor
        filled += tensor.nbytes
    return parts


def _settings(sharding: Sharding, layout: Layout, dtype: DType, notes: Notes) -> dict[str, object]:
    """The options of `vllm serve`. Each guards against a mismatch that vLLM would not refuse."""
    settings: dict[str, object] = {
        "load-format": "sharded_state",
        "dtype": dtype.name,
        "tensor-parallel-size": layout.tp,
        "pipeline-parallel-size": layout.pp,
    }
    if layout.ep > 1:
        settings["enable-expert-parallel"] = True
    if (width := sharding.expert_width) and width % _KERNEL_WIDTH:
        settings["moe-backend"] = "triton"
        notes.warn(
            f"Each rank's experts are {width} wide. vLLM's FlashInfer TRTLLM and AITER kernels pad them, and would "
            "then load these files wrongly, so keep --moe-backend triton on a GPU. On a CPU, leave it out."
        )
    if layout.tp > 1:
        notes.warn(
            f"Load these files only with --tensor-parallel-size {layout.tp}. "
            "At a smaller size vLLM merely logs warnings, and then serves a wrong model."
        )
    return settings


def _settings_file(settings: Mapping[str, object], environment: Mapping[str, str]) -> bytes:
    """Nothing in the weights says how they were cut, so this stays with them."""
    variables = "".join(f"{name}={value} " for name, value in environment.items())
    lines = [
        f"# The weights beside this file are cut for vLLM {RELEASE} with these settings, and for no others:",
        f"#   {variables}vllm serve FOLDER --config FOLDER/{SETTINGS}",
        *(f"{name}: {str(value).lower()}" for name, value in settings.items()),
    ]
    return "\n".join([*lines, ""]).encode()


def plan_vllm(model: HfModel, request: LayoutRequest, options: Options, notes: Notes) -> Plan:
    layout, family = layout_of(request), family_of(model.document.get("model_type"))
    _, skeleton, tensors = as_in_family(model, options, notes)
    config, dtype, counts = skeleton.model.config, skeleton.dtype, request.num_layers_per_pp_rank
    sharding = Sharding(_in_one_dtype(tensors, dtype, notes), config, layout.tp, layout.pp, layout.ep > 1, counts)
    settings = _settings(sharding, layout, dtype, notes)
    environment = {_PARTITION: ",".join(map(str, counts))} if counts and layout.pp > 1 else {}
    if not has_tokenizer(model.files):
        notes.warn("No tokenizer was found. Pass --config with the model's folder, or give vLLM --tokenizer.")

    files = {
        file_name(rank, stage if layout.pp > 1 else None, number): safetensors_layout(part)
        for stage, rank in product(range(layout.pp), range(layout.tp))
        for number, part in enumerate(_parts(sharding.tensors_of(rank, stage), options.max_shard_size))
    }
    beside = {
        **model.files,
        SETTINGS: _settings_file(settings, environment),
        "config.json": json_bytes(with_dtype({**skeleton.document, **family.spelled_out}, dtype)),
    }
    words = ((f"--{name}",) if value is True else (f"--{name}", str(value)) for name, value in settings.items())
    return Plan(
        format="vllm",
        family=config.model_type,
        dtype=dtype,
        layout=layout,
        layers_per_stage=sharding.layers_per_stage,
        files=files | {name: FileLayout.of_bytes(content) for name, content in beside.items()},
        entry="config.json",
        stale=PATTERNS,
        mapping=sharding.sources,
        load_args=tuple(word for pair in words for word in pair),
        load_env=environment,
        etp=layout.tp // layout.ep,
    )
