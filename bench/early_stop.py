"""Early stopping: the GPU time that it saves in a small training sweep, and whether the best run is kept.

Each sampled sweep runs twice through a daemon with declared GPUs, without and with `--early-stop median`. The
training is deterministic, so the first shows what the stopped runs would have come to.
scikit-learn is installed under .tools.
"""

import subprocess
import sys
import tempfile
from math import inf, isfinite
from pathlib import Path
from typing import Any, NamedTuple
from unittest import SkipTest

from bench.figures import print_table
from tests.support.lab import Lab, seconds

_TOOLS = Path(__file__).parents[1] / ".tools"
_REQUIREMENT = "scikit-learn==1.9.1"
_GPUS, _EPOCHS = 2, 120
_RATES = "lr=loguniform(1e-5,1)"
_COLUMNS = (
    "Seed", "Stopped", "GPU time without, with", "Time saved", "Epochs saved", "Best `val_loss` without, with",
    "Best run", "Kept of the best 3",
)  # fmt: skip
_TRAIN = """
import sys

from sklearn.datasets import load_digits
from sklearn.metrics import log_loss
from sklearn.model_selection import train_test_split
from sklearn.neural_network import MLPClassifier

images, digits = load_digits(return_X_y=True)
x, val_x, y, val_y = train_test_split(images / 16, digits, test_size=0.3, random_state=0)
model = MLPClassifier((128, 64), solver="sgd", batch_size=16, learning_rate_init=float(sys.argv[1]), random_state=0)
for epoch in range(1, int(sys.argv[2]) + 1):
    model.partial_fit(x, y, classes=range(10))
    print(f"epoch {epoch}: loss={model.loss_:.5f} val_loss={log_loss(val_y, model.predict_proba(val_x)):.5f}")
"""


class _Task(NamedTuple):
    secs: float
    epochs: float
    val_loss: float
    """At its end; infinite if it did not get there."""
    was_stopped: bool


def _python() -> Path:
    uv, directory = _TOOLS / "uv" / "bin" / "uv", _TOOLS / "scikit-learn"
    python = directory / "bin" / "python"
    try:
        subprocess.run([uv, "venv", "--quiet", "--allow-existing", "--python", sys.executable, directory], check=True)
        subprocess.run([uv, "pip", "install", "--quiet", "--compile-bytecode", "-p", python, _REQUIREMENT], check=True)
    except (OSError, subprocess.CalledProcessError) as error:
        raise SkipTest(f"{_REQUIREMENT} could not be installed") from error
    return python


def _task(job: dict[str, Any]) -> _Task:
    figure = job["metrics"].get("val_loss", {"step": 0, "last": inf})
    has_result = job["state"] == "Finished" and isfinite(float(figure["last"]))
    secs = seconds(job["finished_at"]) - seconds(job["started_at"])
    return _Task(secs, figure["step"], figure["last"] if has_result else inf, job["stopped_early"])


def _sweep(python: Path, samples: int, seed: int, *options: str) -> list[_Task]:
    with tempfile.TemporaryDirectory(prefix="bench-") as root:
        lab = Lab(root)
        try:
            lab.start(gpus=_GPUS)
            (lab.work / "train.py").write_text(_TRAIN)
            sampling = "--param", _RATES, "--samples", samples, "--seed", seed
            settings = "--gpus", 1, "--metric", "val_loss", "--env", "OMP_NUM_THREADS=1", *options
            sweep = lab.submit(*sampling, *settings, python, "train.py", "{lr}", _EPOCHS)
            lab.spawn("gjob", "wait", f"sweep:{sweep}").communicate()
            return [_task(lab.job(job_id)) for job_id in sorted(lab.states())]
        finally:
            lab.close()


def _row(seed: int, whole: list[_Task], stopping: list[_Task]) -> list[object]:
    secs, secs_stopping = (sum(task.secs for task in tasks) for tasks in (whole, stopping))
    epochs, epochs_stopping = (sum(task.epochs for task in tasks) for tasks in (whole, stopping))
    ranked = sorted(range(len(whole)), key=lambda index: whole[index].val_loss)
    return [
        seed,
        f"{sum(task.was_stopped for task in stopping)} of {len(stopping)}",
        f"{secs:.0f} s, {secs_stopping:.0f} s",
        f"{1 - secs_stopping / secs:.0%}",
        f"{1 - epochs_stopping / epochs:.0%}",
        ", ".join(f"{min(task.val_loss for task in tasks):.4f}" for tasks in (whole, stopping)),
        "**stopped**" if stopping[ranked[0]].was_stopped else "kept",
        sum(not stopping[index].was_stopped for index in ranked[:3]),
    ]


def run(quick: bool) -> None:
    python, samples, seeds = _python(), 6 if quick else 20, (1,) if quick else (1, 2, 3)
    print_table(
        _COLUMNS,
        (
            _row(seed, _sweep(python, samples, seed), _sweep(python, samples, seed, "--early-stop", "median"))
            for seed in seeds
        ),
    )
    print(
        f"\nA perceptron with two hidden layers on scikit-learn's digits, for {_EPOCHS} epochs with `{_RATES}`,"
        f" {_GPUS} at a time. It computes on the CPU, and GPU time is how long the jobs held their declared GPUs."
    )
