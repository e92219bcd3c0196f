"""Tries learning rates as jobs: python examples/executor.py [GPUS FOR EACH JOB]"""

import sys
from concurrent.futures import as_completed

import gflow

POINTS = [(x / 10, 3 * x / 10) for x in range(-20, 21)]


def fit(lr: float, steps: int = 20) -> tuple[float, float]:
    """Gradient descent on a line's slope. Returns the loss and the slope."""
    slope = loss = 0.0
    for step in range(steps):
        slope -= lr * sum(2 * (slope * x - y) * x for x, y in POINTS) / len(POINTS)
        loss = sum((slope * x - y) ** 2 for x, y in POINTS) / len(POINTS)
        print(f"step {step}: loss {loss:.4g}")  # gjob log shows this
        if loss > 1e6:
            raise OverflowError(f"the loss is {loss:.3g} at step {step}")
    return loss, slope


results = {}
with gflow.Executor(gpus=sys.argv[1] if sys.argv[1:] else 0, time="5m") as executor:
    rates = {executor.submit(fit, lr): lr for lr in (0.003, 0.03, 0.3, 1.5)}
    for future in as_completed(rates):
        lr = rates[future]
        try:
            results[lr] = future.result()
            print(f"Job {future.job_id}: lr={lr} loss={results[lr][0]:.4f}")
        except OverflowError as error:
            print(f"Job {future.job_id}: lr={lr} diverged: {error}")

best = min(results, key=results.__getitem__)
print(f"Best: lr={best} slope={results[best][1]:.2f}")
