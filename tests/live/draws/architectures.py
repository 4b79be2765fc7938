"""The tiny models that a draw chooses from."""

import copy
from dataclasses import dataclass, field

import torch
import transformers
from tokenizers import Tokenizer, models

VOCABULARY = 40
LABELS = 3
_BLOCKS = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 4}
_DECODER = _BLOCKS | {"vocab_size": VOCABULARY, "num_key_value_heads": 2, "pad_token_id": 0}
_EXPERTS = {"num_experts": 3, "num_experts_per_tok": 3, "moe_intermediate_size": 12}


def tokenizer(size):
    words = models.WordLevel({f"w{index}": index for index in range(size)}, unk_token="w0")
    return transformers.PreTrainedTokenizerFast(tokenizer_object=Tokenizer(words), pad_token="w0")


@dataclass(frozen=True)
class Architecture:
    saved_as: type  # the base's class
    config: dict
    trained_as: type | None = None  # where training puts another head on it
    task: str = "CAUSAL_LM"
    linears: tuple[str, ...] = ("q_proj", "v_proj", "o_proj")
    embedding: str = "embed_tokens"
    head: str = "lm_head"
    norm: str = "input_layernorm"
    backbone: str = "model"
    parameters: tuple[str, ...] = ("k_proj.weight",)  # for `target_parameters`
    arguments: dict = field(default_factory=dict)  # of `from_pretrained`

    def write_base(self, folder):
        model = self.saved_as(self.saved_as.config_class(**copy.deepcopy(self.config)))
        with torch.no_grad():
            for parameter in model.parameters():  # values that bf16 holds exactly, and no two norms alike
                parameter.copy_((parameter + 0.15 * torch.randn_like(parameter)).bfloat16())
        model.save_pretrained(folder)
        tokenizer(VOCABULARY).save_pretrained(folder)

    def load(self, folder, dtype):
        return (self.trained_as or self.saved_as).from_pretrained(str(folder), dtype=dtype, **self.arguments)


ARCHITECTURES = {
    "llama": Architecture(transformers.LlamaForCausalLM, _DECODER),
    "llama-tied": Architecture(transformers.LlamaForCausalLM, _DECODER | {"tie_word_embeddings": True}),
    "qwen2": Architecture(transformers.Qwen2ForCausalLM, _DECODER),
    "qwen3-moe": Architecture(
        transformers.Qwen3MoeForCausalLM,
        _DECODER | _EXPERTS,
        parameters=("experts.gate_up_proj", "experts.down_proj"),
        arguments={"experts_implementation": "eager"},
    ),
    "gpt2": Architecture(
        transformers.GPT2LMHeadModel,
        {"vocab_size": VOCABULARY, "n_embd": 16, "n_layer": 2, "n_head": 2, "n_positions": 16},
        linears=("c_attn", "c_fc"),
        embedding="wte",
        norm="ln_1",
        backbone="transformer",
        parameters=("attn.c_proj.weight",),
    ),
    "t5": Architecture(
        transformers.T5ForConditionalGeneration,
        {"vocab_size": VOCABULARY, "d_model": 16, "d_kv": 4, "d_ff": 32, "num_layers": 1, "num_heads": 4}
        | {"decoder_start_token_id": 0},
        task="SEQ_2_SEQ_LM",
        linears=("q", "v", "wi"),
        embedding="shared",
        norm="final_layer_norm",
        backbone="encoder",
        parameters=("k.weight",),
    ),
    "bert-classifier": Architecture(
        transformers.BertForPreTraining,
        _BLOCKS | {"vocab_size": VOCABULARY, "max_position_embeddings": 16},
        transformers.BertForSequenceClassification,
        task="SEQ_CLS",
        linears=("query", "value", "intermediate.dense"),
        embedding="word_embeddings",
        head="classifier",
        norm="output.LayerNorm",
        backbone="bert",
        parameters=("key.weight",),
        arguments={"num_labels": LABELS},
    ),
    "llama-classifier": Architecture(
        transformers.LlamaForCausalLM,
        _DECODER,
        transformers.LlamaForSequenceClassification,
        task="SEQ_CLS",
        head="score",
        arguments={"num_labels": LABELS},
    ),
    "llava": Architecture(
        transformers.LlavaForConditionalGeneration,
        {
            "text_config": _DECODER | {"model_type": "llama"},
            "vision_config": _BLOCKS | {"model_type": "clip_vision_model", "image_size": 4, "patch_size": 4},
            "image_token_index": VOCABULARY - 1,
            "vision_feature_layer": -1,
        },
        backbone="model.language_model",
    ),
}
