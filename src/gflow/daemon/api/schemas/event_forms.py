"""The events of /events, and which of them a committed step gives."""

from collections.abc import Iterator
from typing import Literal

from msgspec import Struct

from gflow.daemon.api.schemas.job_forms import Reason, ended_reason
from gflow.daemon.engine import Step
from gflow.model.measures import WarningKind
from gflow.model.states import ENDED, State
from gflow.scheduler import events

Cause = Literal["started", "held", "released", "preempted", "not_begun", "requeued"]


class _Tagged(Struct, gc=False):
    pass


class JobSubmitted(_Tagged, tag="job_submitted"):
    job_id: int
    state: State


class JobUpdated(_Tagged, tag="job_updated"):
    job_id: int


class JobStateChanged(_Tagged, tag="job_state_changed"):
    job_id: int
    old_state: State
    new_state: State
    reason: Literal["JobHeldUser"] | None
    cause: Cause


class JobCompleted(_Tagged, tag="job_completed"):
    job_id: int
    final_state: State
    gpu_ids: tuple[int, ...] | None
    memory_mb: int | None
    reason: Reason
    exit_code: int | None
    signal: int | None


class JobTimedOut(_Tagged, tag="job_timed_out"):
    job_id: int
    run_name: str


class JobWarning(_Tagged, tag="job_warning"):
    job_id: int
    kind: WarningKind
    text: str


class GpuAvailabilityChanged(_Tagged, tag="gpu_availability_changed"):
    gpu_index: int
    available: bool


class ManualGpuOverrideChanged(_Tagged, tag="manual_gpu_override_changed"):
    gpu_index: int
    available: bool


class ReservationCreated(_Tagged, tag="reservation_created"):
    reservation_id: int


class ReservationCancelled(_Tagged, tag="reservation_cancelled"):
    reservation_id: int


EventForm = (
    JobSubmitted
    | JobUpdated
    | JobStateChanged
    | JobCompleted
    | JobTimedOut
    | JobWarning
    | GpuAvailabilityChanged
    | ManualGpuOverrideChanged
    | ReservationCreated
    | ReservationCancelled
)


def _cause(move: events.Transition, event: events.Event) -> Cause:
    if move.after is State.RUNNING:
        return "started"
    if move.after is State.HOLD:
        return "held"
    if isinstance(event, events.Exited) and not event.ending.began:
        return "not_begun"
    if isinstance(event, events.Exited):
        return "requeued" if move.job.preempted_runs[-1].requeued else "preempted"
    return "requeued" if isinstance(event, events.Requeue) else "released"


def _transition(move: events.Transition, event: events.Event) -> EventForm:
    job, after = move.job, move.after
    if move.before is None:
        return JobSubmitted(job.id, after)
    if after is State.TIMEOUT:
        return JobTimedOut(job.id, job.name)
    if after in ENDED:
        return JobCompleted(
            job.id, after, job.gpu_ids, job.spec.memory_mb, ended_reason(job), job.exit_code, job.signal
        )
    reason: Literal["JobHeldUser"] | None = "JobHeldUser" if after is State.HOLD else None
    return JobStateChanged(job.id, move.before, after, reason, _cause(move, event))


def event_forms(step: Step, was_available: dict[int, bool], available: dict[int, bool]) -> Iterator[EventForm]:
    for event, outcome in step.applied:
        match event:
            case events.Update() | events.SetGroupLimit():
                yield from (JobUpdated(job.id) for job in outcome.done)
            case events.RemoteSeen() if outcome.jobs and not outcome.transitions:
                yield JobUpdated(event.job)
            case events.Observed():
                yield from (JobWarning(job.id, alert.kind, alert.text) for job, alert in outcome.alerts)
            case events.IgnoreProcess():
                yield ManualGpuOverrideChanged(event.gpu, available.get(event.gpu, False))
            case events.Reserve() if outcome.reservation:
                yield ReservationCreated(outcome.reservation.id)
            case events.CancelReservation():
                yield ReservationCancelled(event.reservation)
        for move in outcome.transitions:
            yield _transition(move, event)
    for index in sorted(was_available.keys() | available.keys()):
        if was_available.get(index, False) != available.get(index, False):
            yield GpuAvailabilityChanged(index, available.get(index, False))
