"""Small modules that are not transformers models, each with one oddity."""

from __future__ import annotations

import importlib

import torch
from torch import Tensor, nn

from .cpu import deepspeed
from .models import Options


def cross_entropy(logits: Tensor, labels: Tensor) -> Tensor:
    return nn.functional.cross_entropy(logits.float().flatten(0, 1), labels.flatten())


class Plain(nn.Module):
    """A small language model with odd sizes that is not a transformers model."""

    def __init__(self) -> None:
        super().__init__()
        self.embed = nn.Embedding(67, 13)
        self.hidden = nn.Linear(13, 13)
        self.head = nn.Linear(13, 67)

    def mix(self, x: Tensor) -> Tensor:
        return x

    def forward(self, input_ids: Tensor, labels: Tensor) -> Options:
        x = self.mix(self.hidden(self.embed(input_ids)).tanh())
        return {"loss": cross_entropy(self.head(x), labels)}


class WithBuffers(Plain):
    def __init__(self) -> None:
        super().__init__()
        self.norm = nn.BatchNorm1d(13, affine=False)
        self.register_buffer("large_ids", torch.tensor([2**40 + 1, -3, 2**24 + 1]))
        self.register_buffer("mask", torch.rand(3, 5) > 0.5)
        self.register_buffer("codes", torch.arange(7, dtype=torch.uint8))
        self.register_buffer("transposed", torch.randn(3, 5).t())
        self.register_buffer("window", torch.arange(40, dtype=torch.int32)[7:30:2])
        self.register_buffer("expanded", torch.arange(6).expand(2, -1))
        self.register_buffer("scratch", torch.randn(4), persistent=False)

    def mix(self, x: Tensor) -> Tensor:
        rows = x.flatten(0, 1).to(self.norm.running_mean.dtype)
        return self.norm(rows).to(x.dtype).view_as(x)


class WithScalars(Plain):
    def __init__(self) -> None:
        super().__init__()
        self.scale = nn.Parameter(torch.tensor(0.9))
        self.shift = nn.Parameter(torch.tensor([0.1]))
        self.frozen_scale = nn.Parameter(torch.tensor(1.1), requires_grad=False)

    def mix(self, x: Tensor) -> Tensor:
        return x * self.scale * self.frozen_scale + self.shift


class WithEmpties(WithScalars):
    def __init__(self) -> None:
        super().__init__()
        self.unused = nn.Module()  # stage 3 cannot run a module that has an empty parameter
        self.unused.no_rows = nn.Parameter(torch.empty(0, 13))
        self.unused.no_columns = nn.Parameter(torch.empty(5, 0))
        self.register_buffer("no_values", torch.empty(0))


class WithAliases(Plain):
    def __init__(self) -> None:
        super().__init__()
        self.head.weight = self.embed.weight
        self.layers = nn.ModuleList([nn.Linear(13, 13)] * 2)

    def mix(self, x: Tensor) -> Tensor:
        return self.layers[1](self.layers[0](x).tanh())


class WithExperts(Plain):
    def __init__(self) -> None:
        super().__init__()
        expert = nn.Sequential(nn.Linear(13, 7), nn.Tanh(), nn.Linear(7, 13))
        moe = importlib.import_module("deepspeed.moe.layer")
        self.moe = moe.MoE(13, expert, num_experts=4, ep_size=2, k=2, min_capacity=4)

    def mix(self, x: Tensor) -> Tensor:
        return x + self.moe(x)[0]


def unembed(embedding: nn.Embedding, x: Tensor) -> Tensor:
    return nn.functional.linear(x, embedding.weight)


def two_stage_pipeline() -> nn.Module:
    pipe = deepspeed.pipe
    layers = [
        pipe.TiedLayerSpec("embed", nn.Embedding, 67, 13),
        pipe.LayerSpec(nn.Linear, 13, 11),
        torch.tanh,
        pipe.LayerSpec(nn.Linear, 11, 13),
        pipe.LayerSpec(nn.LayerNorm, 13),
        pipe.TiedLayerSpec("embed", nn.Embedding, 67, 13, forward_fn=unembed),
    ]
    return pipe.PipelineModule(layers, 2, loss_fn=cross_entropy, partition_method="uniform")
