"""Checks that zero2hf.imports changes nothing that transformers and PEFT say about any architecture.

usage: python -m scripts.lean_imports [MODEL_TYPE...]

Two processes, one of which imports less, describe a class of each model type on the meta device.
"""

import json
import multiprocessing
import subprocess
import sys
from pathlib import Path

from zero2hf import imports

ADAPTED = ("llama", "t5")  # importing PEFT ends the sparing, so a few show as much as all


def describe(model_type: str) -> dict[str, object]:
    import torch
    import transformers

    from zero2hf.libraries.transformers import internals
    from zero2hf.libraries.transformers.skeleton import Skeleton, quietly
    from zero2hf.tensors import BFLOAT16, Constant

    found: dict[str, object] = {}
    try:
        with quietly():
            classes = internals.class_names(model_type)
            model_class = getattr(transformers, (classes.get("CAUSAL_LM") or [*classes.values()][-1])[0])
            config = transformers.CONFIG_MAPPING[model_type]()
            skeleton = Skeleton(model_class, type(config), json.loads(config.to_json_string()), BFLOAT16, Path())
            found["ties"] = sorted(map(sorted, skeleton.ties))
            tensors = {name: Constant(BFLOAT16, shape) for name, shape in skeleton.shapes.items()}
            saved = skeleton.save(tensors, (), only=False)
            found["saved"] = {name: [each.shape, str(saved.dtypes[name])] for name, each in saved.values.items()}
            found["loaded"] = {name: each.shape for name, each in skeleton.load(saved.values).items()}
            if model_type in ADAPTED:
                import peft

                with torch.device("meta"):
                    settings = peft.LoraConfig(target_modules="all-linear")
                    found["adapter"] = list(peft.get_peft_model(skeleton.model, settings).state_dict())
    except Exception as error:
        found["error"] = repr(error)[:300]
    return found


def describe_all(model_types: list[str]) -> None:
    """Each in a fork of its own, since what one has to import would help the next."""
    from zero2hf.libraries.transformers import skeleton  # noqa: F401, I001 - first, as in a conversion
    import transformers
    import transformers.modeling_utils

    with multiprocessing.get_context("fork").Pool(1, maxtasksperchild=1) as pool:
        model_types = model_types or list(transformers.CONFIG_MAPPING.keys())
        print(json.dumps(dict(zip(model_types, pool.map(describe, model_types, chunksize=1), strict=True))))


def both_ways(model_types: list[str]) -> list[dict[str, dict[str, object]]]:
    """The descriptions with all imports, and with fewer."""
    commands = ([sys.executable, "-m", "scripts.lean_imports", way, *model_types] for way in ("--all", "--less"))
    processes = [
        subprocess.Popen(command, stdout=subprocess.PIPE, cwd=Path(__file__).parents[1]) for command in commands
    ]
    return [json.loads(process.communicate()[0].splitlines()[-1]) for process in processes]


def main(words: list[str]) -> int:
    if words[:1] == ["--less"]:
        imports.TRIED.clear()
        imports.declare_converter()
    if words[:1] in (["--all"], ["--less"]):
        describe_all(words[1:])
        return 0
    usual, lean = both_ways(words)
    differing = [model_type for model_type in usual if usual[model_type] != lean[model_type]]
    for model_type in differing:
        print(f"{model_type}: {lean[model_type].get('error')}, against {usual[model_type].get('error')}")
    print(f"{len(differing)} of {len(usual)} differ; {sum('saved' in each for each in usual.values())} could be built")
    return int(bool(differing))


if __name__ == "__main__":
    sys.exit(main(sys.argv[1:]))
