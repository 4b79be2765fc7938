"""Load a base and an adapter with PEFT, merge them and save the model.

usage: peft_merge.py BASE_DIR ADAPTER_DIR OUTPUT_DIR
"""

import sys

import torch
from peft import PeftModel
from transformers import AutoModelForCausalLM


def main(base: str, adapter: str, output: str) -> None:
    model = AutoModelForCausalLM.from_pretrained(base, dtype=torch.bfloat16)
    PeftModel.from_pretrained(model, adapter).merge_and_unload().save_pretrained(output)


if __name__ == "__main__":
    main(*sys.argv[1:])
