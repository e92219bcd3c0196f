"""Changes to jobs that exist. Each acts on the ids that it can, and says why it refused the others."""

from collections.abc import Collection, Iterator, Sequence
from contextlib import contextmanager
from math import inf

from msgspec import structs

from gflow.model.access import Actor
from gflow.model.errors import Conflict, Forbidden, GflowError, NotFound
from gflow.model.job import Job, Stop, Task
from gflow.model.states import ENDED, LIVE, State
from gflow.scheduler import admission, backfill, rights
from gflow.scheduler.books import Books
from gflow.scheduler.demand import demand_of
from gflow.scheduler.events import (
    AccountsExpired,
    Cancel,
    Conclude,
    Hold,
    Release,
    Requeue,
    Retime,
    SendSignal,
    SetGroupLimit,
    Signal,
    Update,
)
from gflow.scheduler.planner import make_plan
from gflow.scheduler.room import Lack, Room
from gflow.scheduler.submissions import AdmittingEditor, SpecEditor


def _each(books: Books, ids: Sequence[int], by: Actor, states: Collection[State], refusal: str) -> Iterator[Job]:
    """The jobs that are in one of `states`; the rest are refused. What the caller does not refuse is done."""
    for job_id in ids:
        job = books.job(job_id)
        try:
            if job is None:
                raise NotFound(f"Job {job_id} not found")
            is_anothers = rights.check_manages(job, by)
            if job.state not in states:
                last = admission.last_attempt(books, job)
                hint = f" Its retry is job {last.id}." if last.is_live and last is not job else ""
                raise Conflict(f"Job {job_id} is in state '{job.state}' and cannot be {refusal}{hint}")
        except GflowError as error:
            books.out.refused[job_id] = error.with_traceback(None)
            continue
        yield job
        if job_id not in books.out.refused:
            books.out.done.append(job)
            books.out.privileged |= is_anothers


@contextmanager
def _refusable(books: Books, job: Job) -> Iterator[None]:
    try:
        yield
    except GflowError as error:
        books.out.refused[job.id] = error.with_traceback(None)


def _check_is_here(job: Job) -> None:
    if job.remote is not None:
        raise Conflict(f"Job {job.id} is already in the queue of cluster {job.remote.cluster}; cancel it and redo it")


def cancel(books: Books, event: Cancel, now: float) -> None:
    for job in _each(books, event.ids, event.by, LIVE, "cancelled. It has already ended."):
        _cancel(books, job, None if job.spec.uid == event.by.uid else f"it was cancelled by {event.by.account}", now)


def cancel_for_expired_accounts(books: Books, event: AccountsExpired, now: float) -> None:
    for job in [job for job in books.jobs.values() if job.spec.uid in event.uids and job.stop is not Stop.CANCEL]:
        _cancel(books, job, event.reason, now)


def _cancel(books: Books, job: Job, reason: str | None, now: float) -> None:
    if job.is_placed:
        job.error = reason or job.error
        books.stop(job, Stop.CANCEL, now)
    else:
        job.error = reason
        books.end(job, State.CANCELLED, now, now)


def conclude(books: Books, event: Conclude, now: float) -> None:
    for job in _each(books, event.ids, event.by, (State.RUNNING,), "given a result. Only Running jobs can be."):
        if job.stop is not Stop.CANCEL:
            books.stop(job, Stop.FINISH if event.success else Stop.FAIL, now)


def requeue(books: Books, event: Requeue, now: float) -> None:
    for job in _each(books, event.ids, event.by, (State.RUNNING, *ENDED), "requeued. It is waiting already."):
        with _refusable(books, job):
            spec = job.spec
            rights.check_vouches_for(books, job, event.by)
            if spec.terminal is not None or (spec.slurm is not None and not spec.slurm.requeue):
                cause = "runs on a terminal" if spec.terminal else "was submitted with --no-requeue"
                raise Conflict(f"Job {job.id} {cause}, so it cannot be requeued")
            if job.is_live and job.stop not in (None, Stop.PREEMPT, Stop.REQUEUE):
                raise Conflict(f"Job {job.id} is being stopped for good, so it cannot be requeued")
            if job.is_live:
                books.stop(job, Stop.REQUEUE, now)
                continue
            if job.replaced_by is not None:
                raise Conflict(f"Job {job.replaced_by} has taken the place of job {job.id}; requeue that one")
            if spec.uid != event.by.uid:  # that would be a redo with the stored environment
                raise Forbidden(f"Job {job.id} has ended, and only {spec.user} can requeue it; use gjob redo")
            admission.admitted(books, spec, ("gpus",))
            admission.check_queue_quotas(books, [(spec, 1)])
            if not job.dependencies_met:
                admission.check_no_cycle(books, job, spec.dependencies)
            books.revive(job, now)


def send_signal(books: Books, event: SendSignal, now: float) -> None:
    for job in _each(books, event.ids, event.by, (State.RUNNING,), "signalled. Only Running jobs can be."):
        books.out.effects.append(Signal(job.id, event.signal, event.audience))


def hold(books: Books, event: Hold, now: float) -> None:
    for job in _each(books, event.ids, event.by, (State.QUEUED,), "held. Only Queued jobs can be held."):
        with _refusable(books, job):
            _check_is_here(job)
            books.edit(job, now, state=State.HOLD)


def release(books: Books, event: Release, now: float) -> None:
    for job in _each(books, event.ids, event.by, (State.HOLD,), "released. Only held jobs can be released."):
        with _refusable(books, job):
            rights.check_vouches_for(books, job, event.by)
            if event.at is not None:
                job.begin_at = event.at
            books.edit(job, now, state=State.QUEUED)


def update(books: Books, event: Update, now: float) -> None:
    only_the_limit = event.changes.keys() == {"time_limit"} and event.parameters is None
    states = LIVE if only_the_limit else (State.QUEUED, State.HOLD)
    refusal = "updated. Only queued or held jobs can be updated, but for a running job's time limit."
    editor = AdmittingEditor(books, event.changes.keys(), **event.changes)
    may_cycle: bool | None = None
    fields = {*event.changes, *(() if event.parameters is None else ("parameters",))}
    for job in _each(books, event.ids, event.by, states, refusal):
        with _refusable(books, job):
            rights.check_may_change(job, event.by, fields)
            if job.state is State.RUNNING:
                _retime(books, job, event, now)
                continue
            _check_is_here(job)
            spec = editor.edited(job.spec)
            if spec.priority > job.spec.priority:
                rights.check_priority(books, spec.priority, event.by)
            if "dependencies" in event.changes:
                if may_cycle is None:
                    may_cycle = admission.could_close_a_cycle(books, event.ids, spec.dependencies)
                if may_cycle:
                    admission.check_no_cycle(books, job, spec.dependencies)
                job.dependencies_met = False
            books.edit(job, now, spec=spec, task=_updated_task(job.task, event))


def _updated_task(task: Task, event: Update) -> Task:
    if event.parameters is not None:
        kept = (task.parameters or {}) if event.merge_parameters else {}
        task = structs.replace(task, parameters={**kept, **event.parameters} or None)
    return structs.replace(task, command=None) if event.changes.get("command") else task


def _retime(books: Books, job: Job, event: Update, now: float) -> None:
    spec = structs.replace(job.spec, **event.changes)
    admission.check_times(books, spec)
    if job.stop is not None:
        raise Conflict(f"Job {job.id} is being stopped, so its time limit cannot change")
    if harm := _harm_of_extending(books, job, inf if spec.time_limit is None else spec.time_limit, now):
        if not event.by.is_admin:
            raise Forbidden(f"Extending job {job.id} {harm}; only an administrator can do that")
        books.out.privileged = True
        books.out.warn(f"extending job {job.id} {harm}")
    books.edit(job, now, spec=spec)
    books.out.effects.append(Retime(job.id))


def _harm_of_extending(books: Books, job: Job, limit: float, now: float) -> str | None:
    tenant = books.tenants.get(job.id)
    if tenant is None or limit <= tenant.size.limit:
        return None
    plan = make_plan(books, now, find_hold=True)
    site = plan.room.site
    others = [other for other in plan.room.tenants if other.job is not job]
    end = tenant.end + limit - tenant.size.limit
    if plan.hold is not None:
        later = backfill.plan_hold(plan.hold.job, Room(site, [*others, tenant._replace(end=end)], now), False)
        if plan.hold.start is None:
            delays = bool(set(tenant.gpus) & set(plan.hold.gpus))
        else:
            delays = later is None or later.start is None or later.start > plan.hold.start
        if delays:
            return f"delays job {plan.hold.job.id}"
    if tenant.gpus:
        # The added time is judged as a new job that takes over the same GPUs when the old limit ends.
        then = Room(site, (other for other in others if other.end > tenant.end), tenant.end)
        shape, size = demand_of(structs.replace(job.spec, time_limit=None if limit == inf else limit), site.policy)
        size = size._replace(limit=limit - tenant.size.limit - shape.grace)
        if then.place(shape, size, avoid=set(site.order) - set(tenant.gpus)) is Lack.RESERVATION:
            theirs = [r for r in then.reservations_ahead(shape, size) if r.user != shape.user]
            return f"runs into reservation {theirs[0].id} of {theirs[0].user}"
    return None


def set_group_limit(books: Books, event: SetGroupLimit, now: float) -> None:
    members = list(books.group_members(event.group))
    if not members:
        raise NotFound(f"No jobs found with group_id '{event.group}'")
    for job in members:
        books.out.privileged |= rights.check_manages(job, event.by, "change its group's limit")
    editor = SpecEditor(max_concurrent=event.limit)
    for job in members:
        books.edit(job, now, spec=editor.edited(job.spec))
    books.out.done = members
