"""A pretrained model in a training loop of one's own."""

import torch

from tests.corpus.generator.cpu import deepspeed

from . import common


def distilgpt2():
    model = common.load_model()
    optimizer = torch.optim.AdamW(model.parameters(), lr=1e-4, fused=True)
    engine = deepspeed.initialize(model=model, optimizer=optimizer, config=common.ds_config(3))[0]
    for batch in list(common.batches())[:2]:
        ids = batch["input_ids"][:1, :3]  # without AVX-512, each token costs a second in bf16
        engine.backward(engine(input_ids=ids, labels=ids).loss)
        engine.step()
    engine.save_checkpoint("checkpoint")
    if engine.global_rank == 0:
        model.config.save_pretrained("checkpoint")
        common.load_tokenizer().save_pretrained("checkpoint")
    common.record(engine)
