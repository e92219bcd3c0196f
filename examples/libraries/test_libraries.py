"""With each real library, the queue's values, steps and winner are the library's own. `make recipes` runs this."""

import json
import subprocess
from pathlib import Path

import pytest

from examples.libraries.records import LIBRARIES
from tests.support.lab import Lab

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".tools" / "libraries" / "bin" / "python"
# The Trainer's console has four digits, and counts epochs. Its event files have it all.
MORE_ARGUMENTS = {"transformers": "--report-to tensorboard"}
pytestmark = pytest.mark.timeout(900)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    lab.env |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "YOLO_CONFIG_DIR": str(tmp_path)}
    yield lab.start()
    lab.close()


def record_of(name, directory):
    return json.loads(subprocess.check_output([PYTHON, HERE / "records.py", name, directory]).splitlines()[-1])


@pytest.mark.parametrize("name", LIBRARIES)
def test_values_steps_and_winner(lab, name):
    library = LIBRARIES[name]
    command = f"{PYTHON} {HERE / library.script} {library.arguments} {MORE_ARGUMENTS.get(name, '')}"
    lab.run("gbatch", "--wait", "-g1", "--metric", library.metric, "--param", f"lr={','.join(library.rates)}", command)
    records = {job: record_of(name, lab.job(job)["job_dir"]) for job in (1, 2, 3)}
    for found in lab.get("/jobs/metrics?ids=sweep:1"):
        steps, values = zip(*found["curves"][library.metric], strict=True)
        assert list(steps) == [step for step, _ in records[found["id"]]]
        assert values == pytest.approx([value for _, value in records[found["id"]]], rel=2e-4, abs=5e-5)
    for by, value_of in (("last", lambda values: values[-1]), ("best", library.best)):
        winner = library.best(records, key=lambda job: value_of([value for _, value in records[job]]))
        assert int(lab.out("gjob", "sweep", 1, "--best", "--by", by)) == winner


def test_a_trainer_that_diverges_does_not_win_with_its_loss_of_zero(lab):
    command = f"{PYTHON} {HERE / 'train_transformers.py'} --lr {{lr}} --out {{job_dir}}"
    lab.run("gbatch", "--wait", "--metric", "loss", "--param", "lr=1e10,0.01", command)
    assert (lab.job(1)["metrics"]["loss"]["last"], lab.out("gjob", "sweep", 1, "--best")) == (0, "2\n")
