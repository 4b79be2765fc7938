"""The model, data and settings that the scenarios share, and the record of what they trained."""

from pathlib import Path

import torch
import torch.distributed as dist
from tokenizers import Tokenizer, models, pre_tokenizers
from transformers import (
    AutoModelForCausalLM,
    AutoTokenizer,
    LlamaConfig,
    LlamaForCausalLM,
    PreTrainedTokenizerFast,
)

from tests.corpus.generator.truth import read_truth

STEPS = 4
LEARNING_RATE = 0.01
SENTENCES = [
    "the cat sat on the mat",
    "a dog ran to the park",
    "the bird flew over a tree",
    "a fish swam in the lake",
] * STEPS
CHAT_TEMPLATE = (
    "{% for message in messages %}{{ message.role }} : {{ message.content }} </s> {% endfor %}"
    "{% if add_generation_prompt %}assistant : {% endif %}"
)


def write_tiny_base():
    words = ["<pad>", "<s>", "</s>", "<unk>", "user", "assistant", ":"]
    words += sorted(set(" ".join(SENTENCES).split()))
    backend = Tokenizer(models.WordLevel({word: i for i, word in enumerate(words)}, unk_token="<unk>"))
    backend.pre_tokenizer = pre_tokenizers.WhitespaceSplit()
    special = {"pad_token": "<pad>", "bos_token": "<s>", "eos_token": "</s>", "unk_token": "<unk>"}
    tokenizer = PreTrainedTokenizerFast(tokenizer_object=backend, chat_template=CHAT_TEMPLATE, **special)
    tokenizer.save_pretrained("base")
    config = LlamaConfig(
        vocab_size=len(words),
        hidden_size=16,
        intermediate_size=22,
        num_hidden_layers=2,
        num_attention_heads=4,
        num_key_value_heads=2,
        pad_token_id=0,
        tie_word_embeddings=True,
    )
    torch.manual_seed(0)
    LlamaForCausalLM(config).bfloat16().save_pretrained("base")


def load_model():
    # By its absolute path, which is what an adapter's config then records.
    return AutoModelForCausalLM.from_pretrained(str(Path("base").absolute()), dtype=torch.bfloat16).train()


def load_tokenizer():
    return AutoTokenizer.from_pretrained("base")


def examples():
    rows = load_tokenizer()(SENTENCES, truncation=True, max_length=6, return_tensors="pt").input_ids
    return [{"input_ids": row, "labels": row} for row in rows]


def batches():
    """This rank's share of the examples."""
    return torch.utils.data.DataLoader(examples()[dist.get_rank() :: dist.get_world_size()], batch_size=2)


def ds_config(stage):
    zero = {"stage": stage, "reduce_bucket_size": 500_000, "allgather_bucket_size": 500_000}
    return {
        "train_micro_batch_size_per_gpu": 2,
        "zero_allow_untested_optimizer": True,
        "zero_optimization": zero | {"stage3_param_persistence_threshold": 20},
        "bf16": {"enabled": True},
    }


def trainer_options(stage):
    """For TrainingArguments and TRL's subclasses of it. The run folder gets two steps."""
    return {
        "output_dir": "run",
        "deepspeed": ds_config(stage) | {"gradient_accumulation_steps": 1},
        "max_steps": STEPS,
        "save_steps": STEPS // 2,
        "per_device_train_batch_size": 2,
        "learning_rate": LEARNING_RATE,
        "lr_scheduler_type": "constant",
        "optim": "adamw_torch",
        "bf16": True,
        "report_to": "none",
        "disable_tqdm": True,
        "dataloader_pin_memory": False,
    }


def record(engine, path="live.pt", submodule=""):
    """Every rank calls this. The weights are the fp32 masters, under the model's in-memory names."""
    weights = read_truth(engine).tensors
    input_ids = examples()[0]["input_ids"][None]
    with torch.no_grad():
        logits = engine.module.get_submodule(submodule).eval()(input_ids=input_ids).logits
    if dist.get_rank() == 0:
        prefix = f"{submodule}." if submodule else ""
        weights = {name.removeprefix(prefix): weight for name, weight in weights.items()}
        torch.save({"weights": weights, "input_ids": input_ids, "logits": logits}, path)
