"""`zero2hf.load_model`."""

from __future__ import annotations

import json
from typing import Any

from zero2hf.api.weights import assemble, finite_check
from zero2hf.engine.memory import load_tensors
from zero2hf.engine.reader import Reader
from zero2hf.errors import ModelError, UsageError
from zero2hf.filesystems.files import PathLike
from zero2hf.models.peft.adapters import PROMPT_KEY
from zero2hf.options import Options


def load_model(path: PathLike, **options: Any) -> Any:
    """The transformers or PEFT model that `convert` would write with the same options, on the CPU and in eval mode.

    Where the frozen base was left out of the checkpoint, it comes from `base` or from where the adapter names it.
    """
    settings = Options.parse(options)
    if settings.raw or settings.adapter_only or settings.no_model_check:
        raise UsageError(
            "load_model builds a whole, checked model. For bare tensors use open_checkpoint or iter_weights."
        )
    assembly = assemble(path, settings, need_model=True)
    from zero2hf.libraries.transformers.skeleton import Skeleton

    skeleton = assembly.skeleton
    if not isinstance(skeleton, Skeleton) or assembly.weights is None:
        raise ModelError(f"transformers has no class for the model in {path}. Pass imports= or trust_remote_code=True.")
    import transformers

    reader, finite = Reader(settings.num_proc), finite_check(assembly, settings)
    model, report = skeleton.model_class.from_pretrained(
        None,
        config=skeleton.make_config(),
        state_dict=load_tensors(assembly.weights.values, reader, finite),
        dtype=skeleton.dtype.as_torch,
        output_loading_info=True,
    )
    if odd := sorted({*report["missing_keys"], *report["unexpected_keys"]}):
        raise ModelError(f"transformers did not load {odd[0]} into {skeleton.name}. Use convert, and load its output.")
    if "generation_config.json" in assembly.files and model.can_generate():
        generation = json.loads(assembly.files["generation_config.json"])
        model.generation_config = transformers.GenerationConfig.from_dict(generation)

    for index, adapter in enumerate(assembly.adapters):
        import peft

        config = peft.PeftConfig.from_peft_type(**adapter.config)
        if index == 0:
            model = peft.get_peft_model(model, config, adapter.name)
        else:
            model.add_adapter(adapter.name, config)
        state = load_tensors(adapter.tensors.values, reader, finite)
        report = peft.set_peft_model_state_dict(model, state, adapter.name)
        if unexpected := [key for key in report.unexpected_keys if key != PROMPT_KEY]:  # that one is loaded apart
            raise ModelError(f"PEFT did not load {unexpected[0]}. Use convert, and load its output.")
    return model.eval()
