"""XGBoost learns to read digits. It has no log file, so the script saves its scores at the end."""

import argparse
import json
from pathlib import Path

import xgboost
from sklearn.datasets import load_digits
from sklearn.model_selection import train_test_split

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.3)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()

x, val_x, y, val_y = train_test_split(*load_digits(return_X_y=True), random_state=args.seed)
model = xgboost.XGBClassifier(n_estimators=20, learning_rate=args.lr, random_state=args.seed)
model.fit(x, y, eval_set=[(x, y), (val_x, val_y)])
args.out.mkdir(parents=True, exist_ok=True)
(args.out / "evals_result.json").write_text(json.dumps(model.evals_result()))
