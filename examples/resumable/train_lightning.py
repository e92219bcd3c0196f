"""Resumable training with Lightning: gbatch -g 2 --resumable python train_lightning.py 2"""

import os
import sys

import lightning
import torch
from common import CHECKPOINTS, STOPPED, commit, listen_for_stop, must_stop
from torch import Tensor, nn
from torch.utils.data import DataLoader, TensorDataset

STEPS, SAVE_EVERY = int(os.environ.get("STEPS", "500")), 100
LAST, PARTIAL = CHECKPOINTS / "last.ckpt", CHECKPOINTS / "last.partial"


class Model(lightning.LightningModule):
    def __init__(self) -> None:
        super().__init__()
        self.layers = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))

    def training_step(self, batch: list[Tensor]) -> Tensor:
        loss = nn.functional.mse_loss(self.layers(batch[0]), batch[1])
        self.print(f"step {self.global_step + 1} loss {loss.item():.6f}", flush=True)
        return loss

    def configure_optimizers(self) -> torch.optim.Optimizer:
        return torch.optim.AdamW(self.parameters(), lr=0.01)


class Saving(lightning.Callback):
    def on_train_start(self, *_: object) -> None:
        listen_for_stop()

    def on_train_batch_end(self, trainer: lightning.Trainer, model: Model, *_: object) -> None:
        stopping = must_stop(model.device)
        if stopping or trainer.global_step % SAVE_EVERY == 0 or trainer.global_step == STEPS:
            # Lightning's own write goes through the temporary directory, and is not atomic across file systems.
            trainer.save_checkpoint(PARTIAL)
            if trainer.is_global_zero:
                commit(PARTIAL, LAST)
            trainer.strategy.barrier()
        trainer.should_stop |= stopping


def main(devices: int) -> int:
    torch.manual_seed(0)
    points = torch.randn(2048, 8)
    data = TensorDataset(points, points.sum(1, keepdim=True).sin())
    # Lightning does not skip the batches that an epoch has had, so with one seed each run would see the same ones.
    lightning.seed_everything(int(os.environ.get("GFLOW_RESTARTS", "0")), verbose=False)
    trainer = lightning.Trainer(
        max_steps=STEPS,
        devices=devices,
        callbacks=[Saving()],
        enable_checkpointing=False,
        enable_progress_bar=False,
        logger=False,
    )
    # Lightning's own handler of TERM talks to the other ranks in the middle of a step, and can hang them.
    trainer._signal_connector.register_signal_handlers = lambda: None
    loader = DataLoader(data, batch_size=16, shuffle=True, num_workers=2)
    trainer.fit(Model(), loader, ckpt_path=LAST if LAST.exists() else None)
    # The first rank has started the others, and kills them and itself if one exits with another code than 0.
    return STOPPED if trainer.global_step < STEPS and trainer.is_global_zero else 0


if __name__ == "__main__":
    sys.exit(main(devices=int(sys.argv[1]) if sys.argv[1:] else 1))
