"""The usual script: consolidate each step, add it to a sum in float64, and save the mean.

usage: mean.py OUTPUT_DIR STEP_DIR...
"""

import sys
from pathlib import Path

import torch
from deepspeed.utils.zero_to_fp32 import get_fp32_state_dict_from_zero_checkpoint
from safetensors.torch import save_file


def to_bfloat16(exact: torch.Tensor) -> torch.Tensor:
    """Rounded once, to 8 significant bits. `Tensor.to` would round to float32 first."""
    mantissa, exponent = torch.frexp(exact)
    return torch.ldexp(mantissa.mul_(256).round_(), exponent - 8).to(torch.bfloat16)


def main(output: Path, *steps: Path) -> None:
    """One tensor at a time, from the lazy state dicts: whole ones would need 12 bytes for each parameter."""
    states = [get_fp32_state_dict_from_zero_checkpoint(step / "accelerator_state", lazy_mode=True) for step in steps]
    mean = {
        name: to_bfloat16(sum(state[name].contiguous().double() for state in states) / len(states))
        for name in states[0]
    }
    output.mkdir()
    save_file(mean, output / "model.safetensors", {"format": "pt"})


if __name__ == "__main__":
    main(*map(Path, sys.argv[1:]))
