"""Lightning's DDP with a checkpoint after every epoch. Started again, it resumes from there."""

import argparse
import os
from datetime import timedelta

import lightning
import torch
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy
from torch.utils.data import DataLoader

CHECKPOINT = "checkpoints/latest.ckpt"


class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(32, 8)

    def training_step(self, batch):
        return self.layer(batch).square().mean()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.05, momentum=0.9)


def train(timeout_s):
    lightning.seed_everything(0)
    trainer = lightning.Trainer(
        accelerator="cpu",
        devices=2,  # must equal the number of ranks
        strategy=DDPStrategy(timeout=timedelta(seconds=timeout_s)),
        max_epochs=3,
        callbacks=[ModelCheckpoint("checkpoints", "latest", enable_version_counter=False)],
        logger=False,
        enable_progress_bar=False,
        enable_model_summary=False,
    )
    data = DataLoader(torch.randn(32, 32), batch_size=8)  # two steps an epoch
    trainer.fit(Model(), data, ckpt_path=CHECKPOINT if os.path.exists(CHECKPOINT) else None)


if __name__ == "__main__":
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--timeout", type=float, default=30, help="of collectives, in seconds")
    train(parser.parse_args().timeout)
