"""Resumable training with Lightning: gbatch -g 1 --resumable python train_lightning.py

Lightning handles TERM itself: it finishes the batch and raises SIGTERMException. It saves nothing unless told to.
"""

import os
import sys

import lightning
import torch
from common import CHECKPOINTS, STOPPED, commit, shield_workers
from lightning.pytorch.utilities.exceptions import SIGTERMException
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, SAVE_EVERY = 500, 100
LAST, PARTIAL = CHECKPOINTS / "last.ckpt", CHECKPOINTS / "last.partial"


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        print(f"step {self.global_step + 1} loss {loss.item():.6f}", flush=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def save(trainer: lightning.Trainer) -> None:
    """Lightning's own write goes through the temporary directory, and is not atomic across file systems."""
    trainer.save_checkpoint(PARTIAL)
    commit(PARTIAL, LAST)


class Saving(lightning.Callback):
    def on_train_batch_end(self, trainer: lightning.Trainer, *_: object) -> None:
        if trainer.global_step % SAVE_EVERY == 0 or trainer.global_step == STEPS:
            save(trainer)

    def on_exception(self, trainer: lightning.Trainer, _: object, exception: BaseException) -> None:
        if isinstance(exception, SIGTERMException):
            save(trainer)


def main() -> int:
    shield_workers()
    torch.manual_seed(0)
    points = torch.randn(2048, 8)
    data = TensorDataset(points, points.sum(1, keepdim=True).sin())
    # Lightning does not skip the batches that an epoch has had, so with one seed each run would see the same ones.
    order = torch.Generator().manual_seed(int(os.environ.get("GFLOW_RESTARTS", "0")))
    loader = DataLoader(data, batch_size=16, shuffle=True, generator=order, num_workers=2)
    trainer = lightning.Trainer(
        max_steps=STEPS,
        devices=1,
        callbacks=[Saving()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    try:
        trainer.fit(Model(), loader, ckpt_path=LAST if LAST.exists() else None)
    except SIGTERMException:  # left alone, it exits with 0
        return STOPPED
    return 0


if __name__ == "__main__":
    sys.exit(main())
