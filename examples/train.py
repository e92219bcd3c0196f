"""Trains a small neural network by SGD to tell the inside of a ring from the outside.

It needs only the standard library, so it computes on the CPU and merely reports the GPU that the queue gave it.
"""

import argparse
import json
import math
import os
import random
import time
from pathlib import Path

Point = tuple[float, float, int]
Model = list[list[float]]
"""For each hidden unit: two input weights, a bias and an output weight."""


def make_points(count: int, seed: int) -> list[Point]:
    draw = random.Random(seed)
    places = [(draw.uniform(-1, 1), draw.uniform(-1, 1)) for _ in range(count)]
    return [(x, y, int(math.hypot(x, y) < 0.8)) for x, y in places]


def forward(model: Model, x: float, y: float) -> tuple[list[float], float]:
    hidden = [math.tanh(wx * x + wy * y + bias) for wx, wy, bias, _ in model]
    score = sum(value * unit[3] for value, unit in zip(hidden, model, strict=True))
    return hidden, (1 + math.tanh(score / 2)) / 2


def measure(model: Model, points: list[Point]) -> tuple[float, float]:
    """The cross-entropy loss and the accuracy."""
    chances = [abs(1 - label - forward(model, x, y)[1]) for x, y, label in points]
    loss = -sum(math.log(max(chance, 1e-12)) for chance in chances) / len(points)
    return loss, sum(chance > 0.5 for chance in chances) / len(points)


def step(model: Model, point: Point, rate: float) -> None:
    x, y, label = point
    hidden, chance = forward(model, x, y)
    error = rate * (chance - label)
    for unit, value in zip(model, hidden, strict=True):
        inner = error * unit[3] * (1 - value * value)
        unit[:] = unit[0] - inner * x, unit[1] - inner * y, unit[2] - inner, unit[3] - error * value


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--lr", type=float, default=0.03, help="learning rate")
    parser.add_argument("--hidden", type=int, default=12, help="hidden units")
    parser.add_argument("--epochs", type=int, default=100)
    parser.add_argument(
        "--pace", type=float, default=0, help="the least seconds an epoch takes, as a larger model's would"
    )
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--data", type=Path, help="points as JSON; generated if not given")
    parser.add_argument("--save", type=Path, help="write the model here")
    options = parser.parse_args()

    print(f"lr={options.lr} hidden={options.hidden} gpu={os.environ.get('CUDA_VISIBLE_DEVICES') or 'none'}", flush=True)
    points = json.loads(options.data.read_text()) if options.data else make_points(600, seed=1)
    held_out, training = points[: len(points) // 5], points[len(points) // 5 :]
    draw = random.Random(options.seed)
    model = [[draw.gauss(0, 1) for _ in range(4)] for _ in range(options.hidden)]
    for epoch in range(1, options.epochs + 1):
        due = time.monotonic() + options.pace
        draw.shuffle(training)
        for point in training:
            step(model, point, options.lr)
        loss, accuracy = measure(model, held_out)
        print(f"epoch {epoch}: loss={loss:.4f} accuracy={accuracy:.3f}", flush=True)
        time.sleep(max(0, due - time.monotonic()))
    if options.save:
        options.save.parent.mkdir(parents=True, exist_ok=True)
        options.save.write_text(json.dumps({"lr": options.lr, "loss": measure(model, held_out)[0], "model": model}))


if __name__ == "__main__":
    main()
