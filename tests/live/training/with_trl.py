"""TRL's trainers on conversations."""

from datasets import Dataset
from peft import LoraConfig, get_peft_model
from trl import DPOConfig, DPOTrainer, SFTConfig, SFTTrainer

from tests.corpus.generator.cpu import allow_accelerate_on_cpu

from . import common

LORA = {"r": 3, "lora_alpha": 6, "target_modules": ["q_proj", "v_proj"], "task_type": "CAUSAL_LM"}
QUESTION = [{"role": "user", "content": "the cat"}]


def answer(text):
    return [{"role": "assistant", "content": text}]


def sft_lora():
    allow_accelerate_on_cpu()
    arguments = SFTConfig(**common.trainer_options(3))
    rows = [{"messages": QUESTION + answer(sentence)} for sentence in common.SENTENCES]
    train(SFTTrainer, common.load_model(), arguments, rows, peft_config=LoraConfig(**LORA))


def dpo():
    allow_accelerate_on_cpu()
    arguments = DPOConfig(**common.trainer_options(2))
    train(DPOTrainer, common.load_model(), arguments, preferences(), ref_model=common.load_model())


def dpo_lora():
    """Given a PEFT model, TRL adds a frozen adapter named `ref`, which the checkpoint leaves out."""
    allow_accelerate_on_cpu()
    arguments = DPOConfig(**common.trainer_options(2))
    train(DPOTrainer, get_peft_model(common.load_model(), LoraConfig(**LORA)), arguments, preferences())


def preferences():
    rejected = answer("a tree sat")
    return [{"prompt": QUESTION, "chosen": answer(text), "rejected": rejected} for text in common.SENTENCES]


def train(trainer_class, model, arguments, rows, **options):
    data = {"train_dataset": Dataset.from_list(rows), "processing_class": common.load_tokenizer()}
    trainer = trainer_class(model, args=arguments, **data, **options)
    trainer.train()
    common.record(trainer.model_wrapped)
