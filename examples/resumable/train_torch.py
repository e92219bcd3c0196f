"""A resumable PyTorch loop, alone or under torchrun: gbatch -g 1 --resumable python train_torch.py"""

import os
import sys

import torch
import torch.distributed as dist
from common import CHECKPOINTS, STOPPED, commit, listen_for_stop, must_stop
from torch import nn
from torch.utils.data import DataLoader, DistributedSampler, TensorDataset

STEPS, SAVE_EVERY, BATCH = int(os.environ.get("STEPS", "500")), 100, 16
LAST, PARTIAL = CHECKPOINTS / "last.pt", CHECKPOINTS / "last.partial"


def train(rank: int, ranks: int, device: torch.device) -> int:
    torch.manual_seed(0)
    points = torch.randn(2048, 8)
    data = TensorDataset(points, points.sum(1, keepdim=True).sin())
    model = nn.Sequential(nn.Linear(8, 32), nn.Tanh(), nn.Linear(32, 1)).to(device)
    optimizer = torch.optim.AdamW(model.parameters(), lr=0.01)
    step = 0
    if LAST.exists():
        saved = torch.load(LAST, map_location="cpu")
        model.load_state_dict(saved["model"])
        optimizer.load_state_dict(saved["optimizer"])
        step = saved["step"]
    forward = nn.parallel.DistributedDataParallel(model) if dist.is_initialized() else model
    sampler = DistributedSampler(data, ranks, rank)

    listen_for_stop()
    while step < STEPS:
        epoch, done = divmod(step, len(sampler) // BATCH)
        sampler.set_epoch(epoch)
        rest = list(sampler)[done * BATCH :]
        for inputs, targets in DataLoader(data, BATCH, sampler=rest, drop_last=True, num_workers=2):
            loss = nn.functional.mse_loss(forward(inputs.to(device)), targets.to(device))
            optimizer.zero_grad()
            loss.backward()
            optimizer.step()
            step += 1
            stopping = must_stop(device)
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


def main() -> int:
    device = torch.device("cpu")
    if torch.cuda.is_available():
        torch.cuda.set_device(device := torch.device("cuda", int(os.environ.get("LOCAL_RANK", "0"))))
    if not dist.is_torchelastic_launched():
        return train(rank=0, ranks=1, device=device)
    dist.init_process_group("nccl" if device.type == "cuda" else "gloo")
    code = train(dist.get_rank(), dist.get_world_size(), device)
    dist.barrier()  # no rank leaves until the first has saved
    dist.destroy_process_group()
    return code


if __name__ == "__main__":
    sys.exit(main())
