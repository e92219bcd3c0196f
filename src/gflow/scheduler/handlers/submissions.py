"""How new jobs come to be: submitted or retried."""

from collections.abc import Collection, Iterator
from typing import Any

from msgspec import structs

from gflow.model.errors import Invalid
from gflow.model.job import After, Dependency, Job, Spec, Task
from gflow.model.limits import check_job_count
from gflow.model.states import State
from gflow.model.text.parameters import check_bulk
from gflow.scheduler.events import JobBatch, Redo, Submit, Update
from gflow.scheduler.handlers import admission, rights
from gflow.scheduler.handlers.gpus import gpu_claims
from gflow.scheduler.state import QueueState

_PROMPT_RETRIES, _INSTANT_SECS = 3, 10
_BACK_OFF_SECS = (1, 2, 4, 8, 15, 30, 60, 120, 300)
"""Before each later retry of a job that fails at once."""


def _with_plain_dependencies(queue: QueueState, request: JobBatch) -> Iterator[JobBatch]:
    """With plain dependencies in the place of `singleton` and `aftercorr`."""
    spec = request.spec
    plain = [d for d in spec.dependencies if d.after is not After.SAME_TASK]
    arrays = [d.job for d in spec.dependencies if d.after is After.SAME_TASK]
    if not request.singleton and not arrays:
        yield request
        return
    if request.singleton:
        if spec.any_dependency:
            raise Invalid("singleton cannot be one of several alternatives; join it to the others with a comma")
        plain += (Dependency(job_id, After.ANY) for job_id in queue.live_namesakes(spec.user, request.tasks[0].name))
    others = [(array, queue.array_tasks(job.sweep) if (job := queue.job(array)) else {}) for array in arrays]
    for tasks in ([task] for task in request.tasks) if arrays else [request.tasks]:
        # As in Slurm, a task that has no counterpart waits for the whole of the other submission.
        own = (
            Dependency(ids[tasks[0].index]) if tasks[0].index in ids else Dependency(array, sweep=True)
            for array, ids in others
        )
        yield structs.replace(request, spec=structs.replace(spec, dependencies=(*plain, *own)), tasks=tasks)


def submit(queue: QueueState, event: Submit, now: float) -> None:
    check_job_count(sum(len(request.tasks) for request in event.requests))
    requests = [part for request in event.requests for part in _with_plain_dependencies(queue, request)]
    specs = [admission.admitted(queue, rights.entitled(queue, request, event.by)) for request in requests]
    admission.check_queue_quotas(queue, zip(specs, (len(request.tasks) for request in requests), strict=True))
    first = queue.next_id
    jobs: list[Job] = []
    for spec, request in zip(specs, requests, strict=True):
        earlier = queue.job(request.redone_from) if request.redone_from else None  # gflow's own `gjob redo`
        first_id = earlier.first_job_id if earlier else None
        for task in request.tasks:
            jobs.append(
                Job(
                    id=first + len(jobs),
                    spec=spec,
                    task=admission.check_parameters(spec, task),
                    sweep=first,
                    submitted_at=now,
                    state=State.HOLD if request.hold else State.QUEUED,
                    begin_at=request.begin_at,
                    redone_from=request.redone_from,
                    retried_from=request.retried_from,
                    first_id=first_id,
                )
            )
    jobs = gpu_claims.with_family_claims(queue, jobs)
    if event.dry_run:
        queue.out.previews = jobs
    else:
        queue.add(jobs, now)
        queue.out.done = jobs


def retry(queue: QueueState, failed: Job, now: float, counts: bool = True) -> None:
    """Queues the next attempt and moves the failed one's dependents to it. The queue quota does not apply."""
    delay = failed.spec.retry_delay
    if failed.attempt > _PROMPT_RETRIES and now - (failed.started_at or 0) < _INSTANT_SECS:
        delay = max(delay, _BACK_OFF_SECS[min(failed.attempt - _PROMPT_RETRIES, len(_BACK_OFF_SECS)) - 1])
    attempt = Job(
        id=queue.next_id,
        spec=failed.spec,
        task=failed.task,
        sweep=failed.sweep,
        submitted_at=now,
        begin_at=now + delay if delay else None,
        dependencies_met=failed.dependencies_met and not queue.clients.servers_of(failed),
        first_id=failed.first_job_id,
        attempt=failed.attempt + counts,
        retried_from=failed.id,
        redone_from=failed.redone_from or failed.id,
    )
    queue.add([attempt], now, replacing=[failed])
    for group in queue.dependencies.waiting_for(failed.id):
        dependencies = moved(group.dependencies, {failed.id: attempt.id})
        specs = SpecEditor(dependencies=dependencies)
        for job in list(group.jobs.values()):
            queue.edit(job, now, spec=specs.edited(job.spec))


def moved(dependencies: tuple[Dependency, ...], new_ids: dict[int, int]) -> tuple[Dependency, ...]:
    changed = (d if d.sweep else structs.replace(d, job=new_ids.get(d.job, d.job)) for d in dependencies)
    return tuple(dict.fromkeys(changed))


def check_new_parameters(event: Update | Redo, jobs: int) -> None:
    """Each job stores its own copy, so a change is held to the limits of a submission."""
    if given := event.parameters:
        check_bulk(values=jobs * len(given), size=jobs * sum(len(name) + len(value) for name, value in given.items()))


def updated_task(task: Task, event: Update | Redo) -> Task:
    if event.parameters is not None:
        kept = (task.parameters or {}) if event.merge_parameters else {}
        task = structs.replace(task, parameters={**kept, **event.parameters} or None)
    return structs.replace(task, command=None) if event.changes.get("command") else task


class SpecEditor:
    """Makes one change to many specs, so that jobs which shared a spec share the new one."""

    def __init__(self, **changes: Any) -> None:
        self._changes = changes
        self._edited: dict[int, tuple[Spec, Spec]] = {}

    def edited(self, spec: Spec) -> Spec:
        if id(spec) not in self._edited:
            self._edited[id(spec)] = spec, self.finish(structs.replace(spec, **self._changes))
        return self._edited[id(spec)][1]

    def finish(self, spec: Spec) -> Spec:
        return spec


class AdmittingEditor(SpecEditor):
    def __init__(self, queue: QueueState, judged: Collection[str] = Spec.__struct_fields__, **changes: Any) -> None:
        super().__init__(**admission.with_one_claim(changes))
        self._queue, self._judged = queue, judged

    def finish(self, spec: Spec) -> Spec:
        return admission.admitted(self._queue, spec, self._judged)
