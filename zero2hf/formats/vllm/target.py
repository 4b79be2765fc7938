"""Lays out vLLM's `sharded_state` format: safetensors files for each rank, beside the config and the tokenizer."""

from __future__ import annotations

import json
import re
import shlex
from collections.abc import Callable, Mapping
from dataclasses import replace
from functools import partial
from itertools import product
from pathlib import Path

from zero2hf.containers.layout import FileLayout
from zero2hf.containers.safetensors_file import safetensors_layout
from zero2hf.core.model import Model, Tensors, json_bytes
from zero2hf.core.parallel import Layout
from zero2hf.core.plan import Folder, Plan
from zero2hf.core.results import Resharding
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import list_folder, matching
from zero2hf.formats.base import Named, Target
from zero2hf.formats.vllm.sharding import Sharding, known_names, table_of
from zero2hf.formats.vllm.tables import VERSION
from zero2hf.libraries.side_files import has_tokenizer
from zero2hf.models.whole_model import checked_model, with_usual_names
from zero2hf.notes import Notes
from zero2hf.options import LayoutRequest, ModelOptions
from zero2hf.tensors import BFLOAT16, FLOAT16, FLOAT32, DType, LazyTensor
from zero2hf.text import some
from zero2hf.transforms import rounded

_PARTITION = "VLLM_PP_LAYER_PARTITION"
_KERNEL_WIDTH = 128  # FlashInfer's TRTLLM kernels and ROCm's AITER pad each expert to a multiple of up to this
_SETTINGS = "vllm_serve.yaml"
_PATTERNS = tuple(f"model-{start}*-part-*.safetensors" for start in ("rank-", "pp-", "tp[0-9]"))
_FILE = re.compile(r"model-(?:tp[0-9]+-)?(?:rank|pp-([0-9]{1,9})-tp)-([0-9]{1,9})-part-[0-9]+\.safetensors")


def _file_pattern(layout: Layout) -> str:
    """vLLM's default, but with a TP size above 1 in front.

    At a smaller size vLLM would take the first ranks' files and serve a wrong model. These it finds only by the
    pattern, which comes with the right size.
    """
    size = f"tp{layout.tp}-" if layout.tp > 1 else ""
    rank = "pp-{pp_rank}-tp-{tp_rank}" if layout.pp > 1 else "rank-{tp_rank}"
    return f"model-{size}{rank}-part-{{part}}.safetensors"


def _requested_layout(request: LayoutRequest) -> Layout:
    request.allow_only("vllm", "tp", "pp", "ep", "num_layers_per_pp_rank")
    tp, ep = request.tp or request.ep or 1, request.ep or 1
    if ep not in (1, tp):
        raise UsageError(f"vLLM spreads whole experts over all TP ranks or not at all. Use --ep 1 or --ep {tp}.")
    return Layout(tp, request.pp or len(request.num_layers_per_pp_rank or [0]), ep)


def _in_one_dtype(
    tensors: Mapping[str, LazyTensor], known: Mapping[str, bool], dtype: DType, is_asked: bool
) -> dict[str, LazyTensor]:
    """vLLM holds all but a few of the routers' tensors in the model's dtype."""
    if dtype not in (BFLOAT16, FLOAT16, FLOAT32):
        raise UsageError(f"vLLM does not run in {dtype}. Pass --dtype bf16, fp16 or fp32.")
    dtypes = {name: dtype for name in tensors if not known.get(name)}
    odd = [name for name in dtypes if tensors[name].dtype != dtype]
    if not is_asked and (lossy := [name for name in odd if tensors[name].dtype.itemsize >= dtype.itemsize]):
        raise ModelError(
            f"vLLM holds a model in one dtype, and {dtype} would round {some(lossy)}. "
            "Pass --dtype: fp32 keeps every bit."
        )
    return rounded(Tensors(tensors, dtypes=dtypes))


def _checked(model: Model, where: Path, options: ModelOptions, notes: Notes) -> Model:
    """Exactly the model of its config, under the tables' names and in one dtype, with the config for vLLM."""
    table = table_of(model.config.get("model_type"))
    model = checked_model(model, table.architecture, where, options, notes)
    assert model.weights and model.skeleton
    config = model.skeleton.model.config
    known = known_names(config)
    if not model.weights.values.keys() <= known.keys():
        model = with_usual_names(model)
    assert model.weights
    tensors = _in_one_dtype(model.weights.values, known, model.dtype, bool(options.dtype))
    document = {**model.config, **table.spelled_out, **table.corrections(config)}
    files = {**model.files, "config.json": json_bytes(document)}
    return replace(model, weights=Tensors(tensors), files=files)


def _sharding(model: Model, request: LayoutRequest) -> Sharding:
    assert model.weights and model.skeleton
    tp, pp, ep = _requested_layout(request)
    return Sharding(model.weights.values, model.skeleton.model.config, tp, pp, ep > 1, request.num_layers_per_pp_rank)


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
        settings["model-loader-extra-config"] = json.dumps({"pattern": _file_pattern(layout)})
        notes.warn(
            f"Give vLLM the files' pattern only with --tensor-parallel-size {layout.tp}. Without the pattern it finds "
            "no files; with it and a smaller size it merely logs warnings, and serves a wrong model."
        )
    return settings


def _yaml_scalar(value: object) -> str:
    text = str(value).lower()
    return f"'{text}'" if text.startswith("{") else text


def _settings_file(settings: Mapping[str, object], environment: Mapping[str, str]) -> bytes:
    """Nothing in the weights says how they were cut, so this stays with them."""
    variables = "".join(f"{name}={value} " for name, value in environment.items())
    lines = [
        f"# The weights beside this file are cut for vLLM {VERSION} with these settings, and for no others:",
        f"#   {variables}vllm serve FOLDER --config FOLDER/{_SETTINGS}",
        *(f"{name}: {_yaml_scalar(value)}" for name, value in settings.items()),
    ]
    return "\n".join([*lines, ""]).encode()


class VllmTarget(Target[Resharding]):
    signs = _PATTERNS

    @classmethod
    def explain(cls, folder: Path) -> str | None:
        names = list_folder(folder)
        if not (found := list(filter(None, map(_FILE.fullmatch, names)))):
            return None
        pp, tp = (1 + max(int(match[group] or 0) for match in found) for group in (1, 2))
        problem = (
            f"{folder} holds vLLM's per-rank files, named for TP {tp} and PP {pp}. "
            "zero2hf cannot turn them back into a model, so keep their source."
        )
        if _SETTINGS not in names:
            return problem
        return (
            f"{problem} {_SETTINGS} says how to serve them. To check every byte, run the same `zero2hf reshard` again: "
            "it says 'Already resharded' if they are intact."
        )

    @classmethod
    def ranks(cls, model: Model, layout: LayoutRequest, options: ModelOptions) -> list[Callable[[], Named]]:
        tp, pp, _ = _requested_layout(layout)
        sharding = _sharding(_checked(model, Path("the running model"), options, Notes(silent=True)), layout)
        return [partial(sharding.tensors_of, rank, stage) for stage in range(pp) for rank in range(tp)]

    def plan(self, model: Model) -> Plan[Resharding]:
        self.require_plain(model)
        where, notes, output = self.source.location.tag, self.source.notes, self.folder
        layout = _requested_layout(self.layout)
        model = _checked(model, where, self.source.model_options, notes)
        sharding, dtype, counts = _sharding(model, self.layout), model.dtype, self.layout.num_layers_per_pp_rank
        settings = _settings(sharding, layout, dtype, notes)
        environment = {_PARTITION: ",".join(map(str, counts))} if counts and layout.pp > 1 else {}
        if not has_tokenizer(model.files):
            notes.warn("No tokenizer was found. Pass --config with the model's folder, or give vLLM --tokenizer.")

        files = {
            _file_pattern(layout).format(tp_rank=rank, pp_rank=stage, part=number): safetensors_layout(part)
            for stage, rank in product(range(layout.pp), range(layout.tp))
            for number, part in enumerate(_parts(sharding.tensors_of(rank, stage), self.options.max_shard_size))
        }
        beside = {
            **model.files,
            _SETTINGS: _settings_file(settings, environment),
        }
        files |= {name: FileLayout.of_bytes(content) for name, content in beside.items()}
        words = ["vllm", "serve", str(output)]
        for name, value in settings.items():
            words += [f"--{name}"] if value is True else [f"--{name}", str(value)]
        variables = [f"{name}={shlex.quote(value)}" for name, value in environment.items()]
        result = Resharding(
            source=where,
            output_dir=output,
            format="vllm",
            family=model.config["model_type"],
            dtype=dtype.name,
            **layout._asdict(),
            etp=layout.tp // layout.ep,
            layers_per_stage=sharding.layers_per_stage,
            files={output / name: file.size for name, file in files.items()},
            mapping=sharding.sources,
            vllm_command=" ".join([*variables, shlex.join(words)]),
        )
        return Plan([Folder(output, files, ["config.json"], partial(matching, output, _PATTERNS))], result)
