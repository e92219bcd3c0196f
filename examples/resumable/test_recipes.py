"""The recipes with the real libraries, under a real daemon. `make recipes` sets them up and runs this."""

import re
import shlex
from contextlib import suppress
from pathlib import Path

import psutil
import pytest

from tests.support.lab import ENDED, Lab, free_port, until

HERE = Path(__file__).parent
ROOT = HERE.parents[1]
PYTHON = ROOT / ".tools" / "recipes" / "bin" / "python"
STEPS, SAVE_EVERY = 500, 100
LIBRARIES = ("torch", "lightning", "transformers")
SLOW = 150
pytestmark = pytest.mark.timeout(600)


@pytest.fixture
def lab(tmp_path):
    lab = Lab(tmp_path)
    lab.env |= {
        "PYTHONPATH": str(ROOT / "src"),
        "OMP_NUM_THREADS": "1",
        "HF_HUB_OFFLINE": "1",
        "GLOO_SOCKET_IFNAME": "lo",
    }
    yield lab
    lab.close()


def _recipe(library):
    return str(HERE / f"train_{library}.py")


def _steps(log):
    return [int(number) for number in re.findall(r"^step (\d+)\b", log, re.MULTILINE)]


def _losses(log):
    return re.findall(r"^step \d+ loss .*", log, re.MULTILINE)


def _training(lab, library):
    """The recipe's processes, with their workers."""
    found = []
    for process in lab.processes():
        with suppress(psutil.Error):
            if process.cmdline()[-1:] == [_recipe(library)]:
                found.append(process)
    return found


def _freeze_after(lab, library, read_log, step):
    """Holds the training still, so that it cannot finish before its stop. The queue sends CONT after TERM."""
    until(lambda: max(_steps(read_log()), default=0) >= step, f"step {step}", SLOW)
    processes = _training(lab, library)
    for process in processes:
        with suppress(psutil.NoSuchProcess):
            process.suspend()
    return processes


def _preempt_twice(lab, library, *command):
    lab.start(gpus=1)
    job = lab.submit("-g", "1", "--resumable", *command)
    for step in (10, 270):
        _freeze_after(lab, library, lambda: lab.log(job), step)
        urgent = lab.blocker("-g", "1", "--priority", "20")
        lab.until_state(urgent, "Running")  # well within the grace time, so nothing had to be killed
        assert lab.job(job)["state"] == "Queued"
        assert step <= _steps(lab.log(job))[-1] < STEPS
        assert _training(lab, library) == []
        lab.unblock(urgent)
    until(lambda: lab.job(job)["state"] in ENDED, "the job's end", SLOW)
    log = lab.output(job)
    assert "DataLoader worker" not in log, log
    assert _steps(log) == list(range(1, STEPS + 1)), "each step is taken exactly once"
    assert [path.name for path in (lab.work / "checkpoints").iterdir()] == [str(job)]
    return log


def _directly(lab, *command):
    with lab.spawn(*command) as process:
        log, errors = process.communicate(timeout=SLOW)
    assert process.returncode == 0, errors
    return log


@pytest.mark.parametrize("library", LIBRARIES)
def test_a_preempted_job_goes_on_from_the_step_it_reached(lab, library):
    log = _preempt_twice(lab, library, PYTHON, _recipe(library))
    assert "Traceback" not in log, log
    if library == "torch":
        assert _losses(log) == _losses(_directly(lab, PYTHON, _recipe(library)))


def test_the_death_of_a_shell_around_it_does_not_cut_the_saving_short(lab):
    log = _preempt_twice(lab, "torch", f"{shlex.join([str(PYTHON), _recipe('torch')])} && echo evaluating")
    assert log.count("evaluating") == 1


def test_two_ranks_under_torchrun_stop_at_the_same_step(lab):
    options = ["--nproc-per-node=2", "--master-addr=127.0.0.1", f"--master-port={free_port()}"]
    command = [PYTHON.with_name("torchrun"), *options, "--shutdown-timeout=110", _recipe("torch")]
    assert _losses(_preempt_twice(lab, "torch", *command)) == _losses(_directly(lab, *command))


@pytest.mark.parametrize("library", LIBRARIES)
def test_without_a_term_it_goes_on_from_the_last_whole_checkpoint(lab, library):
    path = lab.work / "log"
    with path.open("w") as file, lab.spawn(PYTHON, _recipe(library), stdout=file, stderr=file):
        for process in _freeze_after(lab, library, path.read_text, SAVE_EVERY + 10):
            with suppress(psutil.NoSuchProcess):
                process.kill()
    reached = _steps(path.read_text())[-1]
    checkpoints = lab.work / "checkpoints" / "local"
    (checkpoints / "last.partial").write_text("half")
    (checkpoints / "checkpoint-499").mkdir()

    first, *_ = steps = _steps(_directly(lab, PYTHON, _recipe(library)))
    assert first % SAVE_EVERY == 1
    assert max(SAVE_EVERY, reached - SAVE_EVERY) < first
    assert steps == list(range(first, STEPS + 1))
    assert _steps(_directly(lab, PYTHON, _recipe(library))) == [], "a run that was stopped after its last step"


def test_shielded_workers_do_not_keep_a_crashed_program_alive(lab):
    code = """if True:
        import common, torch
        common.shield_workers()
        batches = iter(torch.utils.data.DataLoader(range(100), num_workers=2))
        next(batches)
        raise ValueError("a bug")
    """
    process = lab.spawn(PYTHON, "-c", code, cwd=HERE)
    assert process.communicate(timeout=60)[1].endswith("ValueError: a bug\n")
    assert lab.processes() == []
