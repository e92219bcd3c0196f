"""What the three recipes share. Copy it along with the one that you use."""

import os
import signal
import threading
from pathlib import Path

import torch
import torch.distributed as dist

CHECKPOINTS = Path(os.environ.get("GFLOW_JOB_DIR", "checkpoints"))
STOPPED = 128 + signal.SIGTERM
"""The exit code of a run that saved and left early. With 0, whatever follows would take the training for complete."""

_asked = threading.Event()


def listen_for_stop() -> None:
    """From here on, TERM does not end this process."""
    signal.signal(signal.SIGTERM, lambda *_: _asked.set())


def must_stop(device: torch.device) -> bool:
    """Every rank calls this at each step. They hear of a stop at different steps, and must leave at the same one."""
    if not dist.is_initialized():
        return _asked.is_set()
    asked = torch.tensor(int(_asked.is_set()), device=device)  # NCCL reduces only what is on a GPU
    dist.all_reduce(asked, dist.ReduceOp.MAX)
    return bool(asked)


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def commit(partial: Path, path: Path) -> None:
    """Renames a file so that a KILL or a power cut leaves the whole old one or the whole new one."""
    sync(partial)
    partial.replace(path)
    sync(path.parent)
