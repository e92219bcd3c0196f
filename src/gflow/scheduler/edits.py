"""Changes to jobs that exist. Each acts on the ids that it can, and says why it refused the others."""

from collections.abc import Collection, Iterator, Sequence
from math import inf

from msgspec import structs

from gflow.model.errors import Conflict, Forbidden, GflowError, NotFound
from gflow.model.job import Job, Stop, Task
from gflow.model.states import LIVE, State
from gflow.scheduler import admission, backfill
from gflow.scheduler.books import Books
from gflow.scheduler.demand import demand_of
from gflow.scheduler.events import Cancel, Conclude, Hold, Release, Retime, SetGroupLimit, Update
from gflow.scheduler.planner import make_plan
from gflow.scheduler.room import Lack, Room
from gflow.scheduler.submissions import AdmittingEditor, SpecEditor


def _each(books: Books, ids: Sequence[int], states: Collection[State], refusal: str) -> Iterator[Job]:
    """The jobs that are in one of `states`; the rest are refused. What the caller does not refuse is done."""
    for job_id in ids:
        job = books.job(job_id)
        if job is None:
            books.out.refused[job_id] = NotFound(f"Job {job_id} not found")
        elif job.state not in states:
            last = admission.last_attempt(books, job)
            hint = f" Its retry is job {last.id}." if last.is_live and last is not job else ""
            books.out.refused[job_id] = Conflict(
                f"Job {job_id} is in state '{job.state}' and cannot be {refusal}{hint}"
            )
        else:
            yield job
            if job_id not in books.out.refused:
                books.out.done.append(job)


def cancel(books: Books, event: Cancel, now: float) -> None:
    for job in _each(books, event.ids, LIVE, "cancelled. It has already ended."):
        if job.state is State.RUNNING:
            books.stop(job, Stop.CANCEL, now)
        else:
            books.end(job, State.CANCELLED, now, now)


def conclude(books: Books, event: Conclude, now: float) -> None:
    for job in _each(books, event.ids, (State.RUNNING,), "given a result. Only Running jobs can be."):
        if job.stop is not Stop.CANCEL:
            books.stop(job, Stop.FINISH if event.success else Stop.FAIL, now)


def hold(books: Books, event: Hold, now: float) -> None:
    for job in _each(books, event.ids, (State.QUEUED,), "held. Only Queued jobs can be held."):
        books.edit(job, now, state=State.HOLD)


def release(books: Books, event: Release, now: float) -> None:
    for job in _each(books, event.ids, (State.HOLD,), "released. Only held jobs can be released."):
        if job.spec.uid not in books.policy.accounts:
            books.out.refused[job.id] = Forbidden(
                f"Job {job.id} belongs to uid {job.spec.uid}, and this daemon runs jobs only as its own account;"
                " to run it as that, cancel it and redo it"
            )
            continue
        if event.at is not None:
            job.begin_at = event.at
        books.edit(job, now, state=State.QUEUED)


def update(books: Books, event: Update, now: float) -> None:
    only_the_limit = event.changes.keys() == {"time_limit"} and event.parameters is None
    states = LIVE if only_the_limit else (State.QUEUED, State.HOLD)
    refusal = "updated. Only queued or held jobs can be updated, but for a running job's time limit."
    editor = AdmittingEditor(books, event.changes.keys(), **event.changes)
    may_cycle: bool | None = None
    for job in _each(books, event.ids, states, refusal):
        try:
            if job.state is State.RUNNING:
                _retime(books, job, event, now)
                continue
            spec = editor.edited(job.spec)
            if "dependencies" in event.changes:
                if may_cycle is None:
                    may_cycle = admission.could_close_a_cycle(books, event.ids, spec.dependencies)
                if may_cycle:
                    admission.check_no_cycle(books, job, spec.dependencies)
                job.dependencies_met = False
            books.edit(job, now, spec=spec, task=_updated_task(job.task, event))
        except GflowError as error:
            books.out.refused[job.id] = error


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
        if not event.by_admin:
            raise Forbidden(f"Extending job {job.id} {harm}; only an administrator can do that")
        books.out.warn(f"extending job {job.id} {harm}")
    books.edit(job, now, spec=spec)
    books.out.effects.append(Retime(job.id))


def _harm_of_extending(books: Books, job: Job, limit: float, now: float) -> str | None:
    tenant = books.tenants[job.id]
    if limit <= tenant.size.limit:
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
    editor = SpecEditor(max_concurrent=event.limit)
    for job in members:
        books.edit(job, now, spec=editor.edited(job.spec))
    books.out.done = members
