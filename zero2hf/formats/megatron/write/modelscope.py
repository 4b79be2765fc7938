"""Plans a ModelScope GPT-3 checkpoint at any tensor-parallel size."""

from __future__ import annotations

from functools import partial
from pathlib import Path
from typing import Any

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.pickles.records import as_mapping
from zero2hf.core.checkpoint import main_dtype
from zero2hf.core.model import Model, json_bytes
from zero2hf.core.parallel import Layout, require_divisor
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Resharding
from zero2hf.errors import ModelError
from zero2hf.filesystems.files import blaming, is_file, list_folder, matching, parse_json, read_small
from zero2hf.formats.base import Target
from zero2hf.formats.megatron import cuts, names
from zero2hf.formats.megatron.checkpoint import MegatronCheckpoint
from zero2hf.formats.megatron.families.family import BUILT_IN
from zero2hf.formats.megatron.families.from_hf import to_megatron
from zero2hf.formats.megatron.read import modelscope
from zero2hf.formats.megatron.write.passthrough import ZipBuilder
from zero2hf.options import LayoutRequest
from zero2hf.tensors import DType, LazyTensor

_CONFIG = "config.json"
_WEIGHTS_SUFFIXES = (".pt", ".pth", ".bin", ".safetensors", ".ckpt")
_NEW_CONFIGURATION = {
    "framework": "pytorch",
    "task": "text-generation",
    "model": {"type": modelscope.MODEL_TYPE},
    "pipeline": {"type": "gpt3-generation"},
}


def _with_tp(configuration: dict[str, Any], tp: int) -> bytes:
    """A run's TP must be a multiple of the checkpoint's, so the run's settings follow."""
    sizes = ("checkpoint_tensor_model_parallel_size", "tensor_model_parallel_size", "world_size")
    updated = configuration | {"megatron": (configuration.get("megatron") or {}) | dict.fromkeys(sizes, tp)}
    if model := configuration.get("model"):  # where older releases keep them
        updated["model"] = model | {key: tp for key in ("world_size", "model_parallel_size") if key in model}
    return json_bytes(updated)


def _with_dtype(config: dict[str, Any], dtype: DType) -> bytes:
    return json_bytes(config | {"fp16": dtype.name == "float16", "bf16": dtype.name == "bfloat16"})


def _rank_files(tensors: dict[str, LazyTensor], heads: int | None, tp: int, wrapped: bool) -> list[FileLayout]:
    try:
        rules = {name: cuts.cut_of(name, tensors, False) if tp > 1 else None for name in tensors}
    except ValueError as error:
        raise ModelError(f"The model cannot be cut: {error}. Use --tp 1.") from error
    lengths = {f"{modelscope.key_of(n)}, with a width": cut.length(tensors[n]) for n, cut in rules.items() if cut}
    require_divisor("--tp", tp, ({"num_attention_heads": heads} if heads else {}) | lengths)
    files = []
    for rank in range(tp):
        file, state_dict = ZipBuilder(), {}
        for name, cut in rules.items():
            key = modelscope.key_of(name)
            state_dict[key] = file.tensor(key, cut.sliced(tensors[name], rank, tp) if cut else tensors[name])
        files.append(file.layout({modelscope.WRAPPER: state_dict} if wrapped else state_dict))
    return files


def _plan(
    target: Target[Resharding],
    tensors: dict[str, LazyTensor],
    ranks: list[FileLayout],
    prefix: str,
    beside: dict[str, bytes],
) -> Plan[Resharding]:
    output = target.folder
    files = {prefix + modelscope.rank_file(rank): file for rank, file in enumerate(ranks)}
    files |= {name: FileLayout.of_bytes(data) for name, data in beside.items()}
    result = Resharding(
        source=target.source.location.tag,
        output_dir=output,
        format="modelscope",
        family="gpt2",
        dtype=main_dtype(tensors.values()).name,
        **Layout(len(ranks))._asdict(),
        etp=len(ranks),
        layers_per_stage=(len(names.layers_in(tensors)),),
        files={output / name: file.size for name, file in files.items()},
        mapping={modelscope.key_of(name): tuple(BUILT_IN["gpt2"].parts_of(name)) for name in tensors},
    )
    stale = partial(matching, output, modelscope.PATTERNS)
    return Plan([Folder(output, files, [prefix + modelscope.rank_file(0)], stale, [modelscope.CONFIGURATION])], result)


def plan_modelscope(checkpoint: MegatronCheckpoint, target: Target[Resharding]) -> Plan[Resharding]:
    """From another ModelScope checkpoint, whose arrangement it keeps."""
    where, request = checkpoint.location.tag, target.layout
    options, notes = target.source.model_options, target.source.notes
    request.allow_only("modelscope", "tp")
    tp, root, heads = (
        request.tp or checkpoint.layout.tp,
        modelscope.root_of(where),
        checkpoint.args.get("num_attention_heads"),
    )
    if not heads and checkpoint.layout.tp % tp:
        notes.warn(f"There is no {_CONFIG}, so it was not checked that --tp divides the heads. --config names one.")
    ranks = _rank_files(checkpoint.state_dict, heads, tp, modelscope.WRAPPER in as_mapping(checkpoint.common.value))
    small = (name for name in list_folder(root) if not name.endswith(_WEIGHTS_SUFFIXES))
    beside = {name: read_small(root / name) for name in small if is_file(root / name)}
    if modelscope.CONFIGURATION in beside:
        with blaming(path := root / modelscope.CONFIGURATION):
            beside[path.name] = _with_tp(parse_json(path, beside[path.name]), tp)
    if options.dtype and _CONFIG in beside:
        beside[_CONFIG] = _with_dtype(parse_json(root / _CONFIG, beside[_CONFIG]), options.dtype)
    return _plan(target, checkpoint.state_dict, ranks, "" if root == where else f"{modelscope.SUBFOLDER}/", beside)


def not_gpt3(where: Path) -> ModelError:
    return ModelError(
        f"ModelScope's GPT-3 is a GPT-2 with a tied output, which the model in {where} is not. "
        "Use --format torch or torch_dist."
    )


def plan_modelscope_of_model(model: Model, target: Target[Resharding], request: LayoutRequest) -> Plan[Resharding]:
    where = target.source.location.tag
    request.allow_only("modelscope", "tp")
    if model.config.get("model_type") != "gpt2" or not model.config.get("tie_word_embeddings", True):
        raise not_gpt3(where)
    _, checkpoint = to_megatron(model, target.source.location, target.source.model_options, target.source.notes)
    tp = request.tp or 1
    config = {key: checkpoint.args[name] for key, (name, _) in modelscope.SETTINGS.items() if name in checkpoint.args}
    if isinstance(end := model.config.get("eos_token_id"), int):
        config["eod_id"] = end
    beside = {
        **model.files,
        _CONFIG: _with_dtype({"model_type": modelscope.MODEL_TYPE} | config, checkpoint.precision),
        modelscope.CONFIGURATION: _with_tp(_NEW_CONFIGURATION, tp),
    }
    ranks = _rank_files(checkpoint.state_dict, checkpoint.args["num_attention_heads"], tp, wrapped=False)
    return _plan(target, checkpoint.state_dict, ranks, f"{modelscope.SUBFOLDER}/", beside)
