"""LightGBM learns to read digits. It has no log file, so the script saves its scores at the end."""

import argparse
import json
from pathlib import Path

import lightgbm
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.1)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

x, val_x, y, val_y = train_test_split(*load_digits(return_X_y=True), random_state=args.seed)
train = lightgbm.Dataset(x, y)
scores: dict[str, dict[str, list[float]]] = {}
lightgbm.train(
    {"objective": "multiclass", "num_class": 10, "learning_rate": args.lr, "seed": args.seed},
    train,
    num_boost_round=20,
    valid_sets=[train.create_valid(val_x, val_y)],
    # Without the first of these, LightGBM prints no scores.
    callbacks=[lightgbm.log_evaluation(), lightgbm.record_evaluation(scores)],
)
args.out.mkdir(parents=True, exist_ok=True)
(args.out / "evals_result.json").write_text(json.dumps(scores))
