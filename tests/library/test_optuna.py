import re
import sys
from pathlib import Path

ROOT = Path(__file__).parents[2]


def test_the_study_outlives_failed_trials_and_names_the_best_job(alone):
    queue = alone.start()
    printed = queue.out(sys.executable, ROOT / "examples" / "optuna_search.py", 1)
    failed = dict.fromkeys(map(int, re.findall(r"Job (\d+): trial \d+ failed: the loss is", printed)), "Failed")
    losses = {int(job): float(loss) for job, loss in re.findall(r"Job (\d+): trial \d+ loss=(\S+)", printed)}
    assert len(failed) + len(losses) == 16
    assert min(failed) < max(losses)
    assert {job: queue.ended(job)["state"] for job in queue.states()} == failed | dict.fromkeys(losses, "Finished")
    best, loss = re.search(r"Best: job (\d+) with lr=\S+ momentum=\S+: loss=(\S+)", printed).groups()
    assert losses[int(best)] == float(loss) == min(losses.values()) < 0.01
    assert "loss" in queue.out("gjob", "metrics", best, "--output", "csv")
