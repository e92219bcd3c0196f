"""What happened to jobs in one of the engine's events: each transition under exactly one name."""

from collections import defaultdict
from collections.abc import Iterator
from typing import NamedTuple

from gflow.daemon.engine import Applied
from gflow.daemon.notifications.notices import WarningPart, clipped
from gflow.model.job import Job
from gflow.model.states import State
from gflow.scheduler import events

ENDING_EVENTS = {
    State.FINISHED: "job_completed",
    State.FAILED: "job_failed",
    State.TIMEOUT: "job_timeout",
    State.CANCELLED: "job_cancelled",
}
_ARRIVALS = ENDING_EVENTS | {State.RUNNING: "job_started", State.HOLD: "job_held", State.QUEUED: "job_released"}


class JobEvent(NamedTuple):
    """Jobs to which the same thing happened."""

    event: str
    state: State
    jobs: list[Job]
    of_past_run: bool = False
    warning: WarningPart | None = None


def _sent_back(job: Job, state: State, event: events.Event) -> JobEvent:
    has_run = bool(job.preempted_runs) and (not isinstance(event, events.Exited) or event.ending.began)
    is_preempted = has_run and not job.preempted_runs[-1].requeued
    return JobEvent("job_preempted" if is_preempted else "job_requeued", state, [job], of_past_run=has_run)


def _updated(jobs: list[Job], since: Applied) -> Iterator[JobEvent]:
    """An update may be what lets a job start, in the same step."""
    was = {move.job.id: move.before for _, outcome in reversed(since) for move in reversed(outcome.transitions)}
    by_state: dict[State, list[Job]] = defaultdict(list)
    for job in jobs:
        by_state[was.get(job.id) or job.state].append(job)
    return (JobEvent("job_updated", state, same) for state, same in by_state.items())


def job_events(applied: Applied, position: int) -> Iterator[JobEvent]:
    event, outcome = applied[position]
    if isinstance(event, events.Update | events.SetGroupLimit):
        yield from _updated(outcome.done, applied[position:])
    moved: dict[tuple[State | None, State], list[Job]] = defaultdict(list)
    for job, alert in outcome.alerts:
        warning = WarningPart(kind=alert.kind, text=clipped(alert.text))
        yield JobEvent("gpu_warning", State.RUNNING if job.is_live else job.state, [job], warning=warning)
    for move in outcome.transitions:
        if move.before is not None or move.job.id not in outcome.entered:
            moved[move.before, move.after].append(move.job)
    if outcome.accepted is not None:  # one event for the submission, and none for each turn in which its jobs enter
        yield JobEvent("job_submitted", State.HOLD if outcome.accepted.batches[0].hold else State.QUEUED, outcome.done)
    for (before, after), jobs in moved.items():
        if before is None:
            yield JobEvent("job_submitted", after, jobs)
        elif before is State.RUNNING and after is State.QUEUED:
            yield from (_sent_back(job, after, event) for job in jobs)
        elif before in ENDING_EVENTS:
            yield JobEvent("job_requeued", after, jobs)
        elif before is not after:
            yield JobEvent(_ARRIVALS[after], after, jobs)
