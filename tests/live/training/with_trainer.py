"""transformers' Trainer at stage 3 without gathering, so that its step folders hold no usable weights."""

from transformers import Trainer, TrainingArguments

from tests.corpus.generator.cpu import allow_accelerate_on_cpu

from . import common


def trainer():
    allow_accelerate_on_cpu()
    arguments = TrainingArguments(**common.trainer_options(3))
    run = Trainer(
        common.load_model(),
        arguments,
        train_dataset=common.examples(),
        processing_class=common.load_tokenizer(),
    )
    run.train()
    common.record(run.model_wrapped)
