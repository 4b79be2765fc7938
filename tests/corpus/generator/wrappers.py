"""One rank of each layout where the Hugging Face model is one part of a larger module."""

from __future__ import annotations

import importlib
from pathlib import Path
from typing import Any

import torch
import torch.distributed as dist
import transformers
from torch import Tensor, nn

from .case import STEPS, Case
from .engines import start_engine, train
from .models import VISION, Options
from .prepare import trainable_model
from .truth import read_truth


def run_value_head(case: Case) -> None:
    """TRL's own wrapper, which 0.24 has and 1.20 lacks."""
    module = importlib.import_module("trl").AutoModelForCausalLMWithValueHead(trainable_model(case))
    module.is_peft_model = bool(case.adapters)  # as its from_pretrained does
    engine = start_engine(case, module)
    for step in range(1, STEPS + 1):
        _, loss, values = engine(**case.batch(step))
        engine.backward(loss + (values.float() - 1).square().mean())
        engine.step()
    engine.save_checkpoint("checkpoint", **case.save)
    read_truth(engine).write()


class LikeXtuner(nn.Module):
    """Has the attribute names of xtuner's LLaVAModel. xtuner itself is not used."""

    def __init__(self, llm: Any) -> None:
        super().__init__()
        width = llm.config.hidden_size
        self.llm = llm
        config = transformers.CLIPVisionConfig(**VISION, patch_size=4)
        self.visual_encoder = transformers.CLIPVisionModel(config).requires_grad_(False)
        layers = nn.Sequential(nn.Linear(config.hidden_size, width), nn.GELU(), nn.Linear(width, width))
        self.projector = nn.ModuleDict({"model": layers})

    def forward(self, input_ids: Tensor, labels: Tensor) -> Options:
        text = self.llm.get_input_embeddings()(input_ids)
        pixels = torch.randn(len(input_ids), 3, 8, 8).to(text.dtype)
        image = self.projector["model"](self.visual_encoder(pixels).last_hidden_state)
        labels = nn.functional.pad(labels, (image.shape[1], 0), value=-100)
        return {"loss": self.llm(inputs_embeds=torch.cat([image, text], 1), labels=labels).loss}


def run_xtuner(case: Case) -> None:
    read_truth(train(case, start_engine(case, LikeXtuner(trainable_model(case))))).write()
    if dist.get_rank() == 0:
        Path("checkpoint/last_checkpoint").write_text(case.save["tag"])
