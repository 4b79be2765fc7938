"""Write the checkpoints that the races read: a Llama of a given size, with random weights."""

import subprocess
from dataclasses import dataclass
from pathlib import Path

import torch
from peft import LoraConfig, get_peft_model, get_peft_model_state_dict
from safetensors.torch import save_file
from torch import Tensor
from transformers import LlamaConfig, LlamaForCausalLM, logging

from .zero_files import ZeroFiles

VOCABULARY = 32_000
LORA_RANK = 16


@dataclass(frozen=True)
class Llama:
    hidden: int
    layers: int
    vocabulary: int

    @classmethod
    def of_size(cls, parameters: float, vocabulary: int) -> "Llama":
        """`parameters` is counted with the usual vocabulary, so that a larger one changes nothing else."""
        widths = ((5e9, 4096), (5e8, 2048), (1.5e8, 1024), (5e7, 512), (0, 128))
        hidden = next(width for least, width in widths if parameters >= least)
        none, one = (cls(hidden, layers, VOCABULARY).parameters for layers in (0, 1))
        return cls(hidden, max(1, round((parameters - none) / (one - none))), vocabulary)

    @property
    def parameters(self) -> int:
        return self.on_meta().num_parameters()

    def on_meta(self) -> LlamaForCausalLM:
        config = LlamaConfig(
            vocab_size=self.vocabulary,
            hidden_size=self.hidden,
            intermediate_size=self.hidden * 11 // 4,
            num_hidden_layers=self.layers,
            num_attention_heads=self.hidden // 64,
            num_key_value_heads=max(1, self.hidden // 512),
            architectures=["LlamaForCausalLM"],
            dtype="bfloat16",
        )
        with torch.device("meta"):
            return LlamaForCausalLM(config)


def write_full(step: Path, llama: Llama, stage: int, ranks: int, seed: int = 0, with_moments: bool = True) -> Path:
    """A bf16 run in the m4 layout, whose moments are zeros that take no disk. Returns the tag folder."""
    model = llama.on_meta()
    model.config.save_pretrained(step / "unwrapped_model")
    shapes = {name: parameter.shape for name, parameter in model.named_parameters()}
    files = ZeroFiles(step / "accelerator_state" / "pytorch_model", stage, ranks, shapes)
    files.create()
    torch.manual_seed(seed)
    rounded = torch.empty(ranks if stage < 3 else 0, files.share, dtype=torch.bfloat16)
    noise, flat, *moments = _random(files.share), *(torch.zeros(files.share) for _ in range(1 + 2 * with_moments))
    for rank in range(ranks):
        torch.mul(noise, 1 + rank / ranks, out=flat)
        files.save_optimizer(rank, flat, tuple(moments))
        subprocess.run(["fallocate", "--dig-holes", next(files.tag.glob(f"*_rank_{rank}_mp_*"))], check=True)
        if stage < 3:
            rounded[rank] = flat
    files.save_models(rounded.flatten())
    return files.tag


def write_base(folder: Path, llama: Llama) -> None:
    model = llama.on_meta()
    torch.manual_seed(1)
    weights = {name: _random(*tensor.shape).bfloat16() for name, tensor in model.state_dict().items()}
    model.load_state_dict(weights, assign=True)
    logging.disable_progress_bar()
    model.save_pretrained(folder)


def write_lora(step: Path, adapter: Path, base: Path, llama: Llama, stage: int, ranks: int) -> None:
    """The Trainer's step folder, without the base; and in `adapter` the same masters as PEFT saves them."""
    config = LoraConfig(r=LORA_RANK, lora_alpha=2 * LORA_RANK, target_modules="all-linear", task_type="CAUSAL_LM")
    model = get_peft_model(llama.on_meta(), config)
    config.base_model_name_or_path = str(base)
    torch.manual_seed(2)
    masters = {name: _random(*p.shape) for name, p in model.named_parameters() if p.requires_grad}

    shapes = {name: master.shape for name, master in masters.items()}
    files = ZeroFiles.in_trainer_step(step, config, stage, ranks, shapes)
    flats = [files.partition(masters.values(), rank) for rank in range(ranks)]
    for rank, flat in enumerate(flats):
        files.save_optimizer(rank, flat)
    files.save_models(torch.cat(flats).bfloat16(), frozen_param_shapes=None, frozen_param_fragments=None)

    config.save_pretrained(str(adapter))
    weights = get_peft_model_state_dict(model, state_dict=masters, save_embedding_layers=False)
    save_file(weights, adapter / "adapter_model.safetensors", {"format": "pt"})


def _random(*shape: int) -> Tensor:
    return torch.empty(shape).uniform_(-0.05, 0.05)
