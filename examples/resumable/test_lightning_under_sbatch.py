"""Lightning's own support for Slurm, under the look-alikes. `make recipes` sets it up and runs this."""

from pathlib import Path

import pytest

from tests.support.lab import until
from tests.support.look_alikes import SETTINGS, SlurmLab

PYTHON = Path(__file__).parents[2] / ".tools" / "recipes" / "bin" / "python"
TRAINING = """
import os, time, lightning, torch

class Model(lightning.LightningModule):
    def __init__(self):
        super().__init__()
        self.layer = torch.nn.Linear(1, 1)

    def training_step(self, batch, index):
        run = os.environ.get("SLURM_RESTART_COUNT", "0")
        line = f"run {run} rank {self.global_rank} of {self.trainer.world_size} step {self.global_step}\\n"
        os.write(1, line.encode())
        self.trainer.should_stop = run != "0"
        time.sleep(0.05)
        return self.layer(batch).sum()

    def configure_optimizers(self):
        return torch.optim.SGD(self.parameters(), lr=0.001)

trainer = lightning.Trainer(accelerator="cpu", devices=2, strategy="ddp", max_epochs=-1, enable_progress_bar=False)
trainer.fit(Model(), torch.utils.data.DataLoader(torch.ones(1000, 1)))
"""


@pytest.fixture
def node(tmp_path):
    node = SlurmLab(tmp_path)
    node.env |= {"GLOO_SOCKET_IFNAME": "lo"}
    yield node.start(SETTINGS)
    node.close()


@pytest.mark.timeout(600)
def test_two_ranks_save_requeue_themselves_and_go_on(node):
    (node.work / "train.py").write_text(TRAINING)
    job = node.sbatch("--ntasks-per-node=2", "--signal=USR1@90", "-t60", script=f"srun {PYTHON} train.py")
    until(lambda: "run 0 rank 1 of 2 step 5\n" in node.printed(job), "five steps", 200)
    node.run("scancel", "--signal=USR1", job)  # as the warning before the time limit does
    until(lambda: node.job(job)["finished_at"], "the end", 200)
    resumed = [line.split() for line in node.printed(job).splitlines() if line.startswith("run 1 ")]
    assert (node.job(job)["state"], {words[3] for words in resumed}) == ("Finished", {"0", "1"})
    assert min(int(words[-1]) for words in resumed) >= 5
