"""The line of Python that loads an export."""

from __future__ import annotations

import json
import re
from collections.abc import Sequence
from pathlib import Path

from zero2hf.core.model import Model
from zero2hf.filesystems.buckets.paths import in_bucket
from zero2hf.models.adapter_names import DEFAULT

_AUTO_PEFT = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
}


def _quoted(path: Path | str) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def _model(model: Model, folder: Path) -> str:
    config = model.config
    name = str((config.get("architectures") or ["YourModel"])[0])
    remote = [key for key, value in (config.get("auto_map") or {}).items() if str(value).endswith(f".{name}")]
    if model.skeleton and model.skeleton.model_class.__module__.startswith("transformers."):
        return f"transformers.{name}.from_pretrained({_quoted(folder)})"
    if remote:
        return f"transformers.{remote[0]}.from_pretrained({_quoted(folder)}, trust_remote_code=True)"
    return f"{name}.from_pretrained({_quoted(folder)})"


def _state_dict(folder: Path, files: Sequence[str]) -> str:
    shards = [name for name in files if not name.endswith(".json")]
    load = "safetensors.torch.load_file" if shards[0].endswith(".safetensors") else "torch.load"
    if len(shards) == 1:
        return f"state = {load}({_quoted(folder / shards[0])})"
    paths = f'pathlib.Path({_quoted(folder)}).glob("*-of-*{Path(shards[0]).suffix}")'
    return f"state = {{k: v for f in {paths} for k, v in {load}(f).items()}}"


def _from_disk(model: Model, model_dir: Path | None, adapter_dir: Path | None, files: Sequence[str]) -> str:
    if model.loader:
        folders = {"folder": model_dir or adapter_dir, "adapter": adapter_dir}
        return re.sub(r"\{(folder|adapter)\}", lambda match: _quoted(folders[match[1]] or Path()), model.loader)
    if model_dir and "config.json" not in model.files:
        return _state_dict(model_dir, files)
    if not adapter_dir:
        assert model_dir
        return f"model = {_model(model, model_dir)}"
    names = [adapter.name for adapter in model.adapters]
    first = model.adapters[0]  # the trained ones come first
    folder = _quoted(adapter_dir if first.name == DEFAULT or len(names) == 1 else adapter_dir / first.name)
    if model_dir:
        return f"model = peft.PeftModel.from_pretrained({_model(model, model_dir)}, {folder})"
    task = _AUTO_PEFT.get(first.config.get("task_type") or "")
    # PEFT's auto classes cannot build a multimodal base, or one with another vocabulary.
    special = any(
        re.search(r"vis(ion|ual)|language_model|audio|embed_tokens\.weight", key) for key in first.tensors.values
    )
    base = first.config.get("base_model_name_or_path")
    if not task or special or not base or in_bucket(str(base)):
        return f"model = peft.PeftModel.from_pretrained(base_model, {folder})  # the base as training set it up"
    heads = [
        t.shape[0]
        for key, t in first.tensors.values.items()
        if re.search(r"\.(score|classifier(\.out_proj)?)\.weight$", key)
    ]
    labels = f", num_labels={heads[0]}" if heads else ""
    return f"model = peft.AutoPeftModel{task}.from_pretrained({folder}{labels})"


def loading_line(model: Model, model_dir: Path | None, adapter_dir: Path | None, files: Sequence[str]) -> str:
    """Loaders read only from disks, so a folder in a bucket is first fetched into one of its name."""
    fetched: dict[Path, Path] = {}

    def on_disk(folder: Path | None) -> Path | None:
        if folder is None or not in_bucket(folder):
            return folder
        top = next((each for each in fetched if folder.is_relative_to(each)), folder)
        return fetched.setdefault(top, Path(*fetched.values(), top.name)) / folder.relative_to(top)

    load = _from_disk(model, on_disk(model_dir), on_disk(adapter_dir), files)
    gets = (
        f"fsspec.filesystem({_quoted(url.parts[0][:-1])}).get({_quoted(f'{url}/')}, {_quoted(copy)}, recursive=True)"
        for url, copy in fetched.items()
    )
    return "; ".join((*gets, load))
