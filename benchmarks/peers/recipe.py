"""The usual script: load each rank, save it without its moments, consolidate, build the model, save it.

usage: recipe.py STEP_DIR OUTPUT_DIR
"""

import os
import shutil
import sys
import tempfile
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from transformers import LlamaConfig, LlamaForCausalLM


def strip(source: Path, target: Path) -> None:
    if not source.name.endswith("_optim_states.pt"):
        shutil.copyfile(source, target)
        return
    saved = torch.load(source, weights_only=False)
    for moments in ("optimizer_state_dict", "base_optimizer_state"):  # stage 3, stages 1 and 2
        saved["optimizer_state_dict"].pop(moments, None)
    torch.save(saved, target)


def main(step: Path, output: Path) -> None:
    sources = list((step / "accelerator_state" / "pytorch_model").iterdir())
    with tempfile.TemporaryDirectory(dir=output.parent) as scratch:
        tag = Path(scratch, "stripped")
        tag.mkdir()
        with ThreadPoolExecutor(os.cpu_count()) as pool:  # each thread holds a whole rank in memory
            list(pool.map(strip, sources, [tag / source.name for source in sources]))
        weights = get_fp32_state_dict_from_zero_checkpoint(scratch, tag.name)
        config = LlamaConfig.from_pretrained(step / "unwrapped_model")
        model = LlamaForCausalLM.from_pretrained(None, config=config, state_dict=weights, dtype=torch.bfloat16)
        model.save_pretrained(output)


if __name__ == "__main__":
    main(Path(sys.argv[1]), Path(sys.argv[2]))
