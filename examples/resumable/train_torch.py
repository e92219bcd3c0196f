"""A resumable PyTorch loop, alone or under torchrun: gbatch -g 1 --resumable python train_torch.py"""

import sys

import torch
import torch.distributed as dist
from common import CHECKPOINTS, STOPPED, commit, shield_workers
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

import gflow

STEPS, SAVE_EVERY, BATCH = 500, 100, 16
LAST, PARTIAL = CHECKPOINTS / "last.pt", CHECKPOINTS / "last.partial"


def must_stop() -> bool:
    """Ranks hear of a stop at different steps, and one that left alone would break the others."""
    asked = torch.tensor(int(gflow.stop_requested()))
    if dist.is_initialized():
        dist.all_reduce(asked, dist.ReduceOp.MAX)
    return bool(asked)


def train(rank: int, ranks: int) -> int:
    torch.manual_seed(0)
    points = torch.randn(2048, 8)
    data = TensorDataset(points, points.sum(1, keepdim=True).sin())
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1))
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step = 0
    if LAST.exists():
        saved = torch.load(LAST, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    forward = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    sampler = DistributedSampler(data, ranks, rank)

    gflow.stop_requested()  # from here on, TERM does not end this process
    while step < STEPS:
        epoch, done = divmod(step, len(sampler) // BATCH)
        sampler.set_epoch(epoch)
        rest = list(sampler)[done * BATCH :]
        for inputs, targets in DataLoader(data, BATCH, sampler=rest, drop_last=True, num_workers=2):
            loss = nn.functional.mse_loss(forward(inputs), targets)
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            stopping = must_stop()
            if rank == 0:
                if stopping or step % SAVE_EVERY == 0 or step == STEPS:
                    CHECKPOINTS.mkdir(parents=True, exist_ok=True)
                    state = {"model": model.state_dict(), "optimizer": optimizer.state_dict(), "step": step}
                    torch.save(state, PARTIAL)
                    commit(PARTIAL, LAST)
                print(f"step {step} loss {loss.item():.6f}", flush=True)
            if step == STEPS:
                break
            if stopping:
                return STOPPED
    return 0


if __name__ == "__main__":
    shield_workers()
    if not dist.is_torchelastic_launched():
        sys.exit(train(rank=0, ranks=1))
    dist.init_process_group("gloo")
    code = train(dist.get_rank(), dist.get_world_size())
    dist.destroy_process_group()
    sys.exit(code)
