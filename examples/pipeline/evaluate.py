"""Picks the model with the lowest held-out loss, and measures it on the test points."""

import json
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from train import measure

runs = [json.loads(path.read_text()) for path in Path("out/models").glob("*.json")]
best = min(runs, key=lambda run: run["loss"])
_, accuracy = measure(best["model"], json.loads(Path("out/scratch/test.json").read_text()))
print(f"Best of {len(runs)} models: lr={best['lr']}, test accuracy {accuracy:.2f}")
