"""The tiny transformers models that the cases train."""

from __future__ import annotations

import json
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

import torch
import transformers
from torch import Tensor, nn

Options = dict[str, Any]
Tensors = dict[str, Tensor]


@dataclass(frozen=True)
class Model:
    """A transformers class with its config arguments, or a plain module factory."""

    architecture: str | Callable[[], nn.Module]
    config: Options = field(default_factory=dict)
    task: str = "causal"  # causal, seq2seq, classify or vision
    vocab: int = 67

    @property
    def is_hf(self) -> bool:
        return isinstance(self.architecture, str)

    @property
    def label(self) -> str:
        return self.architecture if self.is_hf else self.architecture.__name__

    @property
    def hf_class(self) -> Any:
        return getattr(transformers, self.architecture)

    def build(self, seed: int) -> nn.Module:
        torch.manual_seed(seed)
        if self.is_hf:
            config = self.hf_class.config_class(**json.loads(json.dumps(self.config)))
            module = self.hf_class(config)
        else:
            module = self.architecture()
        with torch.no_grad():  # no constant tensors, so that a misplaced value always shows
            for parameter in module.parameters():
                parameter.add_(0.05 * torch.randn_like(parameter))
        return module

    def batch(self, seed: int, dtype: torch.dtype) -> Tensors:
        generator = torch.Generator().manual_seed(seed)
        ids = torch.randint(4, self.vocab, (2, 8), generator=generator)
        batch = {"input_ids": ids, "labels": ids.clone()}
        if self.task == "classify":
            batch["labels"] = ids[:, 0] % 3
        if self.task == "vision":
            ids[:, 1:5] = IMAGE_TOKEN
            shape = (2, 1, 3, 8, 8) if "Idefics" in self.label else (2, 3, 8, 8)
            batch["pixel_values"] = torch.randn(shape, generator=generator).to(dtype)
        return batch


IMAGE_TOKEN = 3
TOKENS = {"vocab_size": 67, "bos_token_id": 1, "eos_token_id": 2, "pad_token_id": 0}
BLOCKS = {"hidden_size": 16, "intermediate_size": 22, "num_hidden_layers": 2, "num_attention_heads": 4}
DECODER = dict(TOKENS, **BLOCKS, num_key_value_heads=2, max_position_embeddings=32)
VISION = {
    "hidden_size": 8,
    "intermediate_size": 10,
    "num_hidden_layers": 2,
    "num_attention_heads": 2,
    "image_size": 8,
}

LLAMA = Model("LlamaForCausalLM", DECODER)
LLAMA_TIED = Model("LlamaForCausalLM", dict(DECODER, tie_word_embeddings=True))
GPT2 = Model("GPT2LMHeadModel", dict(TOKENS, n_embd=15, n_inner=21, n_layer=2, n_head=3, n_positions=17))
MIXTRAL = Model("MixtralForCausalLM", dict(DECODER, intermediate_size=8, num_local_experts=4))
QWEN3_MOE = Model(
    "Qwen3MoeForCausalLM",
    dict(DECODER, head_dim=4, moe_intermediate_size=8, num_experts=12, num_experts_per_tok=4),
)
BERT = Model(
    "BertForSequenceClassification",
    dict(BLOCKS, vocab_size=67, max_position_embeddings=17, num_labels=3),
    "classify",
)
T5 = Model(
    "T5ForConditionalGeneration",
    {
        "vocab_size": 67,
        "d_model": 16,
        "d_kv": 4,
        "d_ff": 21,
        "num_layers": 2,
        "num_heads": 2,
        "decoder_start_token_id": 0,
    },
    "seq2seq",
)
LLAVA = Model(
    "LlavaForConditionalGeneration",
    {
        "text_config": dict(DECODER, model_type="llama"),
        "image_token_index": IMAGE_TOKEN,
        "vision_config": dict(VISION, model_type="clip_vision_model", patch_size=4),
        "image_seq_length": 4,
    },
    "vision",
)
IDEFICS3 = Model(
    "Idefics3ForConditionalGeneration",
    {
        "text_config": dict(DECODER, model_type="llama"),
        "image_token_id": IMAGE_TOKEN,
        "vision_config": dict(VISION, patch_size=2),
        "scale_factor": 2,
        "pad_token_id": 0,
    },
    "vision",
)


QWEN2 = Model("Qwen2ForCausalLM", DECODER)
PHI3 = Model("Phi3ForCausalLM", dict(DECODER, original_max_position_embeddings=32))
GPT_NEOX = Model("GPTNeoXForCausalLM", dict(TOKENS, **BLOCKS, max_position_embeddings=32, rotary_pct=0.5))
GPT_OSS = Model(
    "GptOssForCausalLM",
    dict(
        DECODER,
        intermediate_size=24,
        head_dim=4,
        num_local_experts=4,
        num_experts_per_tok=2,
        sliding_window=4,
        max_position_embeddings=131072,
    ),
)
