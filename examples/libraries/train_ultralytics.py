"""A small YOLO learns to find red and green boxes."""

import argparse
import os
import random
import tempfile
from pathlib import Path

os.environ["YOLO_OFFLINE"] = "true"

from PIL import Image
from ultralytics import YOLO
from ultralytics.data import utils

utils.check_font = lambda name: None  # Even offline, it would try to download a font for its plots.

parser = argparse.ArgumentParser()
parser.add_argument("--lr", type=float, default=0.002)
parser.add_argument("--out", type=Path, required=True)
parser.add_argument("--seed", type=int, default=0)
args = parser.parse_args()


def draw(folder: Path, count: int) -> None:
    folder.mkdir()
    for number in range(count):
        kind, size, x, y = random.randrange(2), random.randint(20, 32), random.randrange(32), random.randrange(32)
        image = Image.new("RGB", (64, 64))
        image.paste(("red", "green")[kind], (x, y, x + size, y + size))
        image.save(folder / f"{number}.png")
        box = (x + size / 2) / 64, (y + size / 2) / 64, size / 64, size / 64
        (folder / f"{number}.txt").write_text(" ".join(map(str, (kind, *box))))


random.seed(args.seed)
with tempfile.TemporaryDirectory() as folder:
    draw(Path(folder, "train"), 128)
    draw(Path(folder, "val"), 32)
    data = Path(folder, "boxes.yaml")
    data.write_text(f"path: {folder}\ntrain: train\nval: val\nnames: [red, green]\n")
    YOLO("yolov8n.yaml").train(
        data=data,
        project=args.out.absolute(),
        seed=args.seed,
        optimizer="AdamW",  # The default, "auto", ignores lr0.
        lr0=args.lr,
        epochs=14,
        imgsz=64,
        batch=8,
        nbs=8,
        warmup_epochs=0,
        mosaic=0,
        plots=False,
    )
