"""How new jobs come to be: submitted, redone by hand, or retried."""

from collections.abc import Collection, Iterator, Sequence
from typing import Any

from msgspec import structs

from gflow.model.access import Actor
from gflow.model.errors import Conflict, Invalid, NotFound
from gflow.model.job import After, Dependency, Job, Spec, Task
from gflow.model.limits import check_job_count
from gflow.model.states import State
from gflow.scheduler.events import JobBatch, Redo, Submit, Update
from gflow.scheduler.handlers import admission, rights
from gflow.scheduler.handlers.gpus import gpu_claims
from gflow.scheduler.state import QueueState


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
    attempt = Job(
        id=queue.next_id,
        spec=failed.spec,
        task=failed.task,
        sweep=failed.sweep,
        submitted_at=now,
        begin_at=now + delay if delay else None,
        dependencies_met=failed.dependencies_met,
        attempt=failed.attempt + counts,
        retried_from=failed.id,
        redone_from=failed.redone_from or failed.id,
    )
    queue.add([attempt], now, replacing=[failed])
    for group in queue.dependencies.waiting_for(failed.id):
        dependencies = _moved(group.dependencies, {failed.id: attempt.id})
        specs = SpecEditor(dependencies=dependencies)
        for job in list(group.jobs.values()):
            queue.edit(job, now, spec=specs.edited(job.spec))


def _moved(dependencies: tuple[Dependency, ...], new_ids: dict[int, int]) -> tuple[Dependency, ...]:
    moved = (d if d.sweep else structs.replace(d, job=new_ids.get(d.job, d.job)) for d in dependencies)
    return tuple(dict.fromkeys(moved))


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


class _RedoEditor(AdmittingEditor):
    """A redo stays its owner's: as anyone else's, it would run the owner's code with that person's rights."""

    def __init__(self, queue: QueueState, redo: Redo, **changes: Any) -> None:
        super().__init__(queue, parent=None, **changes)
        self._redo = redo

    def finish(self, spec: Spec) -> Spec:
        out, by, highest = self._queue.out, self._redo.by, self._queue.policy.max_priority
        if spec.uid == by.uid:
            spec = structs.replace(spec, user=self._redo.user)
        else:
            out.privileged = True
            out.warn(f"the new job is still {spec.user}'s, and gets a login environment instead of the stored one")
            spec = structs.replace(spec, environment=None)
        if spec.priority > highest and not by.is_admin:
            out.warn(f"the priority is {highest}, since a higher one is for administrators")
            spec = structs.replace(spec, priority=highest)
        return super().finish(spec)


def redo_sources(queue: QueueState, ids: Sequence[int], cascade: bool, by: Actor) -> tuple[list[Job], list[Job]]:
    """The jobs named, and with `cascade` those that were cancelled because of them."""
    named = []
    for job_id in ids:
        job = queue.job(job_id)
        if job is None:
            raise NotFound(f"Job {job_id} not found")
        rights.check_manages(job, by, "redo it")
        rights.check_may_run_imported(queue, job, by)
        if job.is_live:
            raise Conflict(f"Job {job_id} is in state '{job.state}' and cannot be redone; wait for it or cancel it")
        if job.spec.terminal is not None:
            raise Conflict(f"Job {job_id} ran on the terminal of a grun; run grun again instead")
        named.append(job)
    found = {job.id: job for job in named}
    frontier = list(found) if cascade else []
    dependents = []
    while frontier:
        for job in queue.cancelled_by(frontier.pop()):
            spec = job.spec
            is_theirs = spec.uid == by.uid or (by.is_admin and not spec.imported)
            if job.id not in found and job.replaced_by is None and spec.terminal is None and is_theirs:
                found[job.id] = job
                dependents.append(job)
                frontier.append(job.id)
    return named, sorted(dependents, key=lambda job: job.id)


def _successor(queue: QueueState, job_id: int, new_ids: dict[int, int]) -> int:
    """What a redone job waits for instead, if its dependency is redone with it, or failed and was redone before."""
    while job_id not in new_ids and (job := queue.job(job_id)) and job.replaced_by and job.state is not State.FINISHED:
        job_id = job.replaced_by
    return new_ids.get(job_id, job_id)


def redo(queue: QueueState, event: Redo, now: float) -> None:
    named, dependents = redo_sources(queue, event.ids, event.cascade, event.by)
    sources = named + dependents
    check_job_count(len(sources))
    new_ids = {source.id: queue.next_id + position for position, source in enumerate(sources)}
    for job in named:
        rights.check_may_change(job, event.by, {*event.changes, *["parameters"] * (event.parameters is not None)})
    if "priority" in event.changes:
        rights.check_priority(queue, event.changes["priority"], event.by)
    editors = _RedoEditor(queue, event, **event.changes), _RedoEditor(queue, event)
    specs: dict[int, Spec] = {}
    jobs = []
    for position, source in enumerate(sources):
        admitted = editors[position >= len(named)].edited(source.spec)
        # A job that was replaced before is no longer a member of its sweep, and its redo stands alone.
        sweep = source.sweep if source.replaced_by is None else new_ids[source.id]
        if id(admitted) not in specs:
            keep = position < len(named) and "dependencies" in event.changes
            moves = {d.job: _successor(queue, d.job, new_ids) for d in admitted.dependencies if not d.sweep}
            dependencies = admitted.dependencies if keep else _moved(admitted.dependencies, moves)
            text = event.scripts.get((admitted.uid, admitted.script or b""), admitted.script_text)
            specs[id(admitted)] = structs.replace(admitted, dependencies=dependencies, script_text=text)
        spec, task = specs[id(admitted)], updated_task(source.task, event) if position < len(named) else source.task
        jobs.append(
            Job(
                id=new_ids[source.id],
                spec=spec,
                task=admission.check_parameters(spec, task),
                sweep=sweep,
                submitted_at=now,
                redone_from=source.id,
            )
        )
    admission.check_no_cycle_through_sweeps(queue, jobs)
    admission.check_queue_quotas(queue, ((job.spec, 1) for job in jobs))
    jobs = gpu_claims.with_family_claims(queue, jobs)
    queue.add(jobs, now, replacing=[source if source.replaced_by is None else None for source in sources])
    queue.out.done, queue.out.cascaded = jobs, len(dependents)
