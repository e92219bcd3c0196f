"""An ordinary PyTorch program saves under each real launcher. `make recipes` sets them up and runs this."""

import shutil
import subprocess
from pathlib import Path

import pytest

from tests.support import releases
from tests.support.lab import Lab, until

TOOLS = Path(__file__).parents[2] / ".tools"
BIN = TOOLS / "recipes" / "bin"
TRAINING = """
import os, signal, sys, time, torch

def train(rank):
    asked = []
    signal.signal(signal.SIGTERM, lambda *_: asked.append(1))
    for step, _ in enumerate(torch.utils.data.DataLoader(range(10**9), num_workers=2)):
        if step == 10:
            print("training", flush=True)
        if asked:
            if rank == 0:
                time.sleep(1.5)
                print("saved", flush=True)
            sys.exit(143)
        time.sleep(0.01)

if __name__ == "__main__":
    if sys.argv[1:] == ["spawn"]:
        torch.multiprocessing.spawn(train, nprocs=2)
    else:
        train(int(os.environ.get("RANK", 0)))
"""
COMMANDS = {
    "alone": ("python train.py", 1),
    "tee": ("python train.py | tee copy", 1),
    "traps": ("trap 'echo bye' EXIT; trap 'exit 1' TERM; python train.py", 1),
    "mp.spawn": ("python train.py spawn", 2),
    "torchrun": ("torchrun --nproc-per-node=2 train.py", 2),
    "uv": ("$UV run --no-project python train.py", 1),
    "uv, mp.spawn": ("$UV run --no-project python train.py spawn", 2),
    "uv, torchrun": ("$UV run --no-project torchrun --nproc-per-node=2 train.py", 2),
    "conda": (f"$CONDA run --no-capture-output {BIN}/python train.py", 1),
    "accelerate": ("accelerate launch train.py", 1),
    "accelerate, two": ("accelerate launch --multi_gpu --num_processes 2 train.py", 2),
}


@pytest.fixture(scope="session")
def conda():
    prefix = TOOLS / "conda"
    if not prefix.exists():
        tool = shutil.which("micromamba") or shutil.which("mamba") or "conda"
        subprocess.run([tool, "create", "-qy", "-p", prefix, "-c", "conda-forge", "conda"], check=True)
    return prefix / "bin" / "conda"


@pytest.fixture
def lab(tmp_path, conda):
    lab = Lab(tmp_path)
    lab.env |= {"PATH": f"{BIN}:{lab.env['PATH']}", "UV": str(releases.uv()), "CONDA": str(conda)}
    yield lab.start()
    lab.close()


@pytest.mark.parametrize("launcher", COMMANDS)
def test_it_saves_and_the_script_does_not_go_on(lab, launcher):
    command, ranks = COMMANDS[launcher]
    (lab.work / "train.py").write_text(TRAINING)
    job = lab.submit("-g", "2", "--resumable", f"{command}; echo went on")
    until(lambda: lab.log(job).count("training") == ranks, "each rank to train", 150)
    lab.until_state(lab.blocker("-g", "2", "--priority", "20"), "Running")
    log = lab.log(job)
    assert ("saved\n" in log, "went on\n" in log, "DataLoader worker" in log) == (True, False, False), log
