"""Between the scheduler and the store, which do not know each other."""

from gflow.model.rules import Controls
from gflow.scheduler.events import Outcome
from gflow.scheduler.policy.estimates import LEARNT_FROM, RunTimes
from gflow.scheduler.state import SavedState
from gflow.store import curves, digests
from gflow.store.database import Store

_RUNS_RELEARNT = 200
"""For each user. Run times are not stored apart: at a start they are learnt again from the history."""


def load(store: Store) -> SavedState:
    run_times = RunTimes()
    for job in sorted(store.latest_of_each_user(LEARNT_FROM, _RUNS_RELEARNT), key=lambda job: job.finished_at or 0):
        run_times.learn(job)
    controls = store.setting("controls", Controls, Controls())
    return SavedState(store.live_jobs(), store.next_id, controls, store.usage(), run_times)


def save(store: Store, outcome: Outcome) -> None:
    store.save_jobs(outcome.jobs.values(), outcome.respecified)
    if outcome.revived:
        digests.forget(store, outcome.revived)
    curves.save(store, outcome.curves)
    store.save_usage(outcome.usage)
    if outcome.controls is not None:
        store.save_setting("controls", outcome.controls)
