"""The recipes with the real libraries, under a real daemon. `make recipes` sets them up and runs this."""

import os
import random
import re
import time
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.lab import ENDED, Lab, until

HERE = Path(__file__).parent
PYTHON = HERE.parents[1] / ".tools" / "recipes" / "bin" / "python"
STEPS, SAVE_EVERY = 500, 100
LIBRARIES = ("torch", "lightning", "transformers")
PREEMPTIONS = int(os.environ.get("PREEMPTIONS", "20"))
SLOW = 150
pytestmark = pytest.mark.timeout(3600)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    lab.env |= {"OMP_NUM_THREADS": "1", "HF_HUB_OFFLINE": "1", "GLOO_SOCKET_IFNAME": "lo"}
    yield lab
    lab.close()


def _command(library, ranks=1):
    recipe = HERE / f"train_{library}.py"
    if library == "lightning":
        return [PYTHON, recipe, ranks]
    return [PYTHON, recipe] if ranks == 1 else [PYTHON.with_name("torchrun"), f"--nproc-per-node={ranks}", recipe]


def _steps(log):
    return [int(number) for number in re.findall(r"^step (\d+)\b", log, re.MULTILINE)]


def _losses(log):
    return re.findall(r"^step \d+ loss .*", log, re.MULTILINE)


def _directly(lab, command, **variables):
    with lab.spawn(*command, env=variables) as process:
        log, errors = process.communicate(timeout=SLOW)
    assert process.returncode == 0, errors
    return log


@pytest.mark.parametrize("ranks", [1, 2])
@pytest.mark.parametrize("library", LIBRARIES)
def test_preempted_at_random_moments_it_takes_each_step_once_and_never_hangs(lab, library, ranks):
    lab.start(gpus=2)
    moments = random.Random(f"{library} {ranks}")
    job = lab.submit("-g", "2", "--resumable", *_command(library, ranks), env={"STEPS": "1000000"})
    start_up_secs = 0
    for _ in range(PREEMPTIONS):
        lab.until_state(job, "Running")
        began, before = time.monotonic(), len(lab.log(job))
        if start_up_secs and moments.random() < 0.25:
            time.sleep(moments.uniform(0, start_up_secs))
        else:
            until(lambda: _steps(lab.log(job)[before:]) or lab.job(job)["state"] in ENDED, "a step", SLOW)  # noqa: B023
            start_up_secs = time.monotonic() - began
            time.sleep(moments.uniform(0, 1.5))
        urgent = lab.blocker("-g", "2", "--priority", "20")
        lab.until_state(urgent, "Running")  # well within the grace time, so nothing had to be killed
        assert lab.job(job)["state"] == "Queued", lab.log(job)[-3000:]
        lab.unblock(urgent)
    lab.run("gcancel", job)
    assert lab.ended(job)["preemptions"] == PREEMPTIONS
    reached = _steps(lab.log(job))[-1]
    last_steps = {"STEPS": str(reached + 5), "GFLOW_JOB_DIR": lab.job(job)["job_dir"]}
    log = lab.log(job) + _directly(lab, _command(library, ranks), **last_steps)
    assert "DataLoader worker" not in log
    assert _steps(log) == list(range(1, reached + 6)), "each step is taken exactly once"
    if library == "torch":
        assert _losses(log) == _losses(_directly(lab, _command(library, ranks), STEPS=str(reached + 5)))


@pytest.mark.parametrize("library", LIBRARIES)
def test_without_a_term_it_goes_on_from_the_last_whole_checkpoint(lab, library):
    path = lab.work / "log"
    with path.open("w") as file, lab.spawn(*_command(library), stdout=file, stderr=file):
        until(lambda: SAVE_EVERY + 10 in _steps(path.read_text()), "a checkpoint", SLOW)
        for process in lab.processes():
            with suppress(psutil.NoSuchProcess):
                process.kill()
    reached = _steps(path.read_text())[-1]
    checkpoints = lab.work / "checkpoints"
    (checkpoints / "last.partial").write_text("half")
    (checkpoints / "checkpoint-499").mkdir()

    first, *_ = steps = _steps(_directly(lab, _command(library)))
    assert first % SAVE_EVERY == 1
    assert max(SAVE_EVERY, reached - SAVE_EVERY) < first
    assert steps == list(range(first, STEPS + 1))
    assert _steps(_directly(lab, _command(library))) == [], "a run that was stopped after its last step"
