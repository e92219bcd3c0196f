"""Between the scheduler and the store, which do not know each other."""

import msgspec

from gflow.model.job import Job
from gflow.model.rules import Controls
from gflow.scheduler.events import Outcome, Submission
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
    incoming = [_still_to_enter(store, body) for body in store.submissions()]
    return SavedState(store.live_jobs(), store.next_id, controls, store.usage(), run_times, incoming)


def _still_to_enter(store: Store, body: bytes) -> list[Job]:
    jobs = msgspec.msgpack.decode(body, type=Submission).jobs()
    last_stored = store.last_id_among(jobs[0].id, jobs[-1].id)
    return [job for job in jobs if job.id > last_stored]


def save(store: Store, outcome: Outcome) -> None:
    store.save_jobs(outcome.jobs.values(), outcome.respecified, late=outcome.entered)
    if outcome.accepted is not None:
        store.save_submission(outcome.accepted.first_id, msgspec.msgpack.encode(outcome.accepted))
        store.spend_ids(outcome.done[-1].id)
    if outcome.entered_whole is not None:
        store.forget_submission(outcome.entered_whole)
    digests.forget(store, (*outcome.revived, *outcome.entered))
    curves.save(store, outcome.curves)
    store.save_usage(outcome.usage)
    if outcome.controls is not None:
        store.save_setting("controls", outcome.controls)
