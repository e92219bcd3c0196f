"""Each library's own record of a finished run, read without pygflow, and how to run each script.

    .tools/libraries/bin/python examples/libraries/records.py LIBRARY DIR

prints the record in DIR as JSON. Only the event files need that environment: the rest is the standard library.
"""

import csv
import json
import sys
from collections.abc import Callable
from pathlib import Path
from typing import NamedTuple

Curve = list[tuple[int, float]]


def only(out: Path, pattern: str) -> Path:
    (path,) = out.glob(pattern)
    return path


def from_csv(path: Path, column: str) -> Curve:
    return [(int(row["epoch"]), float(row[column])) for row in csv.DictReader(path.read_text().splitlines())]


def from_events(folder: Path, tag: str) -> Curve:
    from tensorboard.backend.event_processing.event_accumulator import EventAccumulator

    return [(event.step, event.value) for event in EventAccumulator(str(folder)).Reload().Scalars(tag)]


def lightning(out: Path) -> Curve:
    """A step is a batch, counted from 0."""
    return from_events(only(out, "lightning_logs/version_*"), "val_loss")


def transformers(out: Path) -> Curve:
    """A step is a batch, counted from 1."""
    history = json.loads((out / "trainer_state.json").read_text())["log_history"]
    return [(entry["step"], entry["eval_loss"]) for entry in history if "eval_loss" in entry]


def keras(out: Path) -> Curve:
    """A step is an epoch, counted from 0 as in the files. The console counts from 1."""
    return list(enumerate(json.loads((out / "history.json").read_text())["val_loss"]))


def xgboost(out: Path) -> Curve:
    """A step is a round, counted from 0. The first set, validation_0, is the training data."""
    return list(enumerate(json.loads((out / "evals_result.json").read_text())["validation_1"]["mlogloss"]))


def lightgbm(out: Path) -> Curve:
    """A step is a round, counted from 1."""
    return list(enumerate(json.loads((out / "evals_result.json").read_text())["valid_0"]["multi_logloss"], 1))


def timm(out: Path) -> Curve:
    """A step is an epoch, counted from 0."""
    return from_csv(out / "summary.csv", "eval_top1")


def ultralytics(out: Path) -> Curve:
    """A step is an epoch, counted from 1."""
    return from_csv(only(out, "*/results.csv"), "metrics/mAP50(B)")


def sb3(out: Path) -> Curve:
    """A step is a step of the environment."""
    return from_events(only(out, "PPO_*"), "rollout/ep_rew_mean")


def mmengine(out: Path) -> Curve:
    """A step is an epoch, counted from 1. In the same file, the training loss has batches for steps."""
    rows = map(json.loads, only(out, "*/vis_data/scalars.json").read_text().splitlines())
    return [(row["step"], row["accuracy/top1"]) for row in rows if "accuracy/top1" in row]


def hydra(out: Path) -> Curve:
    """A step is an epoch, counted from 0."""
    return list(enumerate(json.loads((out / "history.json").read_text())["val_loss"]))


class Library(NamedTuple):
    script: str
    metric: str  # as a user would give it to --metric
    best: Callable[..., float]
    rates: tuple[str, str, str]
    record: Callable[[Path], Curve]
    arguments: str = "--lr {lr} --out {job_dir}"


LIBRARIES = {
    "lightning": Library("train_lightning.py", "val_loss", min, ("0.0001", "0.01", "0.001"), lightning),
    "transformers": Library("train_transformers.py", "eval_loss", min, ("0.0001", "0.01", "0.001"), transformers),
    "keras": Library("train_keras.py", "val_loss", min, ("0.0001", "0.01", "0.001"), keras),
    "xgboost": Library("train_xgboost.py", "validation_1-mlogloss", min, ("0.01", "0.3", "0.1"), xgboost),
    "lightgbm": Library("train_lightgbm.py", "multi_logloss", min, ("0.01", "0.1", "0.03"), lightgbm),
    "timm": Library("train_timm.py", "Acc@1", max, ("0.0001", "0.01", "0.001"), timm),
    "ultralytics": Library("train_ultralytics.py", "mAP50", max, ("0.00001", "0.002", "0.0001"), ultralytics),
    "sb3": Library("train_sb3.py", "ep_rew_mean", max, ("0.000001", "0.001", "0.0001"), sb3),
    "mmengine": Library("train_mmengine.py", "accuracy/top1", max, ("0.0001", "0.01", "0.001"), mmengine),
    "hydra": Library(
        "train_hydra.py", "val_loss", min, ("0.0001", "0.01", "0.001"), hydra, "lr={lr} hydra.run.dir={job_dir}"
    ),
}

if __name__ == "__main__":
    print(json.dumps(LIBRARIES[sys.argv[1]].record(Path(sys.argv[2]))))
