"""The line of Python that loads an export."""

from __future__ import annotations

import json
import re
from pathlib import Path

from zero2hf.core.model import Model
from zero2hf.formats.huggingface.target import Destinations, Folder
from zero2hf.models.peft.configs import DEFAULT

_AUTO_PEFT = {
    "CAUSAL_LM": "ForCausalLM",
    "SEQ_2_SEQ_LM": "ForSeq2SeqLM",
    "SEQ_CLS": "ForSequenceClassification",
    "TOKEN_CLS": "ForTokenClassification",
    "QUESTION_ANS": "ForQuestionAnswering",
    "FEATURE_EXTRACTION": "ForFeatureExtraction",
}


def _quoted(path: Path) -> str:
    return json.dumps(str(path), ensure_ascii=False)


def _model(assembly: Model, folder: Path) -> str:
    config = json.loads(assembly.files["config.json"])
    name = str((config.get("architectures") or ["YourModel"])[0])
    remote = [key for key, value in (config.get("auto_map") or {}).items() if str(value).endswith(f".{name}")]
    if assembly.skeleton and assembly.skeleton.model_class.__module__.startswith("transformers."):
        return f"transformers.{name}.from_pretrained({_quoted(folder)})"
    if remote:
        return f"transformers.{remote[0]}.from_pretrained({_quoted(folder)}, trust_remote_code=True)"
    return f"{name}.from_pretrained({_quoted(folder)})"


def _state_dict(folder: Folder) -> str:
    shards = [name for name in folder.weights if not name.endswith(".json")]
    load = "safetensors.torch.load_file" if shards[0].endswith(".safetensors") else "torch.load"
    if len(shards) == 1:
        return f"state = {load}({_quoted(folder.path / shards[0])})"
    paths = f'pathlib.Path({_quoted(folder.path)}).glob("*-of-*{Path(shards[0]).suffix}")'
    return f"state = {{k: v for f in {paths} for k, v in {load}(f).items()}}"


def loading_line(assembly: Model, where: Destinations, last: Folder) -> str:
    if where.model and "config.json" not in assembly.files:
        return _state_dict(last)
    if not where.adapter:
        assert where.model
        return f"model = {_model(assembly, where.model)}"
    names = [adapter.name for adapter in assembly.adapters]
    first = assembly.adapters[names.index(DEFAULT) if DEFAULT in names else 0]
    folder = _quoted(where.adapter if first.name == DEFAULT or len(names) == 1 else where.adapter / first.name)
    if where.model:
        return f"model = peft.PeftModel.from_pretrained({_model(assembly, where.model)}, {folder})"
    task = _AUTO_PEFT.get(first.config.get("task_type") or "")
    # PEFT's auto classes cannot build a multimodal base, or one with another vocabulary.
    special = any(
        re.search(r"vis(ion|ual)|language_model|audio|embed_tokens\.weight", key) for key in first.tensors.values
    )
    if not task or special or not first.config.get("base_model_name_or_path"):
        return f"model = peft.PeftModel.from_pretrained(base_model, {folder})  # the base as training set it up"
    heads = [
        t.shape[0]
        for key, t in first.tensors.values.items()
        if re.search(r"\.(score|classifier(\.out_proj)?)\.weight$", key)
    ]
    labels = f", num_labels={heads[0]}" if heads else ""
    return f"model = peft.AutoPeftModel{task}.from_pretrained({folder}{labels})"
