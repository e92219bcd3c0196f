"""Sweeps, attempts and replacements, which gflow does not record, from what it does."""

from collections.abc import Sequence

from gflow.model.job import Job

_TOGETHER_SECS = 0.05  # the jobs of one batch are stamped microseconds apart


def link(jobs: Sequence[Job], timed: bool) -> None:
    """Takes jobs in the order of their ids, each still a sweep of its own. `timed`: gflow saved submission times."""
    by_id: dict[int, Job] = {}
    groups: dict[str, int] = {}
    tasks: set[object] = set()
    for job in jobs:
        previous = by_id.get(job.id - 1)
        task = job.task.index, frozenset((job.task.parameters or {}).items())
        if job.retried_from is not None or job.redone_from is not None:
            _succeed(job, by_id.get(job.retried_from or job.redone_from or 0))
        elif job.spec.group is not None:
            job.sweep = groups.setdefault(job.spec.group, job.id)
        elif previous and task not in tasks and _came_together(previous, job, timed):
            job.sweep = previous.sweep
        if job.sweep == job.id:
            tasks.clear()
        tasks.add(task)
        by_id[job.id] = job


def _succeed(job: Job, source: Job | None) -> None:
    if job.retried_from is not None:
        job.attempt = (source.attempt if source else 1) + 1
    if source is not None and not source.is_live and source.replaced_by is None:
        job.sweep, source.replaced_by = source.sweep, job.id


def _template(job: Job) -> tuple[object, ...]:
    """What the tasks of one submission share, less what people often update in one of them."""
    spec, task = job.spec, job.task
    work = spec.user, spec.project, spec.group, spec.directory, spec.script, spec.command
    return *work, job.redone_from, job.retried_from, task.index is None, set(task.parameters or ())


def _came_together(previous: Job, job: Job, timed: bool) -> bool:
    return (
        (job.task.index is not None or job.task.parameters is not None)
        and (not timed or abs(job.submitted_at - previous.submitted_at) <= _TOGETHER_SECS)
        and _template(previous) == _template(job)
    )
