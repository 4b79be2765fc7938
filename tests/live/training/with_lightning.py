"""Lightning, which saves no config and puts the attribute's name before each of the model's."""

import pytorch_lightning as pl
import torch
import torch.distributed as dist
from pytorch_lightning.strategies import DDPStrategy, DeepSpeedStrategy

from . import common


class Task(pl.LightningModule):
    def __init__(self, learning_rate):
        super().__init__()
        self.save_hyperparameters()
        self.language_model = common.load_model()

    def training_step(self, batch, index):
        return self.language_model(**batch).loss

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=self.hparams.learning_rate)


class CpuStrategy(DeepSpeedStrategy):
    root_device = torch.device("cpu", 0)

    def setup_environment(self):  # skips the check for a CUDA device
        DDPStrategy.setup_environment(self)


def lightning():
    pl.strategies.deepspeed._validate_device_index_selection = lambda devices: None
    strategy = CpuStrategy(config=common.ds_config(2), process_group_backend="gloo")
    trainer = pl.Trainer(
        accelerator="cpu",
        devices=dist.get_world_size(),
        strategy=strategy,
        max_steps=common.STEPS,
        precision="bf16-true",
        logger=False,
        enable_checkpointing=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    trainer.fit(Task(common.LEARNING_RATE), torch.utils.data.DataLoader(common.examples(), batch_size=2))
    trainer.save_checkpoint("last.ckpt")
    common.record(strategy.deepspeed_engine, submodule="language_model")
