"""Loads a saved case into Megatron and compares its logits with transformers'."""

from __future__ import annotations

import json
from pathlib import Path

import torch
import torch.distributed as dist
from safetensors.torch import save_file

from .case import Case
from .models import build, chunk_keys, forward, load_dist
from .naming import rank_file, stored_names
from .weights import load_expected

TOLERANCE = 1e-4
SEQUENCE = 12


def check_case(case: Case, report: Path) -> None:
    """Load `checkpoint/` into float32 Megatron and compare logits with `expected/model`."""
    chunks = build(case, torch.float32)
    if case.format == "torch_dist":
        load_dist(chunks, Path("checkpoint", case.folder))
    else:
        state = torch.load(rank_file(case), weights_only=False)
        if case.format == "modelscope":
            state = {"model": state.get("module", state)}
        for key, chunk in zip(chunk_keys(chunks), chunks, strict=True):
            names = stored_names(case, chunk)
            chunk.load_state_dict({old: state[key][name] for old, name in names.items()})
    vocab = case.model.config["vocab_size"]
    tokens = torch.randint(vocab, (4, SEQUENCE), generator=torch.Generator().manual_seed(0))
    tokens[0, :2] = torch.tensor([0, vocab - 1])
    logits = forward(case, chunks, tokens)
    if logits is None:
        return
    with torch.no_grad():
        expected = load_expected()(tokens).logits
    difference = float((logits[..., :vocab] - expected).abs().max())
    if not difference < TOLERANCE:
        raise AssertionError(f"{case.name}: logits differ by {difference}")
    if dist.get_rank() == case.world - 1:
        result = {"max_abs_diff": difference, "max_abs_logit": float(expected.abs().max())}
        report.write_text(json.dumps(result))
        probe = {"input_ids": tokens[:1].clone(), "logits": logits[:1, :, :vocab].contiguous()}
        save_file(probe, "expected/megatron_logits.safetensors")
