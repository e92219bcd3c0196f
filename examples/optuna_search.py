"""Lets Optuna choose the trials and the queue run them: python examples/optuna_search.py [GPUS FOR EACH JOB]"""

import sys
from concurrent.futures import FIRST_COMPLETED, wait

import optuna

import gflow

TRIALS, AT_ONCE = 16, 4
POINTS = [(x / 10, 3 * x / 10) for x in range(-20, 21)]


def fit(lr: float, momentum: float, steps: int = 20) -> float:
    """Gradient descent on a line's slope. It runs as a job, so it takes plain values and not the trial."""
    slope = velocity = loss = 0.0
    for step in range(steps):
        velocity = momentum * velocity + sum(2 * (slope * x - y) * x for x, y in POINTS) / len(POINTS)
        slope -= lr * velocity
        loss = sum((slope * x - y) ** 2 for x, y in POINTS) / len(POINTS)
        gflow.log(step=step, loss=loss)  # gjob metrics draws this
        if loss > 1e6:
            raise OverflowError(f"the loss is {loss:.3g} at step {step}")
    return loss


optuna.logging.set_verbosity(optuna.logging.WARNING)
# With constant_liar, the sampler keeps away from the trials that are still running.
study = optuna.create_study(sampler=optuna.samplers.TPESampler(seed=0, constant_liar=True))
with gflow.Executor(gpus=sys.argv[1] if sys.argv[1:] else 0, time="5m") as executor:
    running = {}
    while running or len(study.trials) < TRIALS:
        while len(running) < AT_ONCE and len(study.trials) < TRIALS:
            trial = study.ask()
            lr, momentum = trial.suggest_float("lr", 1e-3, 10, log=True), trial.suggest_float("momentum", 0, 0.9)
            running[executor.submit(fit, lr, momentum)] = trial
        for future in wait(running, return_when=FIRST_COMPLETED).done:
            trial = running.pop(future)
            trial.set_user_attr("job", future.job_id)
            if error := future.exception():  # what fit raised, or JobFailed for a job that was killed or timed out
                study.tell(trial, state=optuna.trial.TrialState.FAIL)
                print(f"Job {future.job_id}: trial {trial.number} failed: {error}")
            else:
                study.tell(trial, future.result())
                print(f"Job {future.job_id}: trial {trial.number} loss={future.result():.3g}")

best = study.best_trial
settings = " ".join(f"{name}={value:.3g}" for name, value in best.params.items())
print(f"Best: job {best.user_attrs['job']} with {settings}: loss={best.value:.3g}")
