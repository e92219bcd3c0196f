"""Writes the data set. Its first attempt fails on purpose, as a download might."""

import json
import os
import sys
from pathlib import Path

sys.path.insert(0, str(Path(__file__).resolve().parent.parent))

from train import make_points

if os.environ.get("GFLOW_ATTEMPT") == "1":
    sys.exit("The download broke off (on purpose, to show a retry).")
Path("out/scratch").mkdir(parents=True, exist_ok=True)
Path("out/scratch/train.json").write_text(json.dumps(make_points(500, seed=1)))
Path("out/scratch/test.json").write_text(json.dumps(make_points(200, seed=2)))
print("Wrote 500 training points and 200 test points.")
