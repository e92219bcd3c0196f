"""The GPUs that are owed to resumable jobs that gave way.

Such a job lent its GPUs to brief work. It must not then lose them to a job that could keep them for days.
"""

from collections.abc import Callable, Iterable

from gflow.model.job import Job, Stop
from gflow.model.rules import Policy
from gflow.scheduler.policy.demand import Allocation, Shape
from gflow.scheduler.policy.fit.capacity import Capacity, PendingReason
from gflow.scheduler.policy.preemption import MUCH_LESS, secs_run
from gflow.scheduler.state import QueueState

_OWED_SECS = 12 * 3600


def jobs_owed_gpus(queue: QueueState, capacity: Capacity, may_start: Callable[[Job, Shape], bool]) -> list[Job]:
    """The waiting jobs that gave way, and can be back once what took their place has gone."""
    now, owed = capacity.now, list[Job]()
    waiting = [job for job in queue.ready.resumed.values() if _lately_gave_way(job, now)]
    since = min((job.preempted_runs[-1].end for job in waiting), default=now)
    lasting = (each for each in capacity.allocations if not _is_passing(each, since, queue.policy, now))
    then = Capacity(capacity.inventory, lasting, now)
    for job in waiting:
        batch = queue.ready.batch_of(job)
        gpus = then.place(batch.shape, batch.size)
        if not isinstance(gpus, PendingReason) and may_start(job, batch.shape):
            then.add(queue.allocation(job, gpus, now))
            owed.append(job)
    return owed


def any_will_be_owed_gpus(leaving: Iterable[Job], priority: int) -> bool:
    """By a job of this priority that takes their place."""
    return any(
        job.spec.resumable
        and job.stop in (None, Stop.PREEMPT)
        and job.fills_for is None
        and job.spec.priority >= priority
        for job in leaving
    )


def _lately_gave_way(job: Job, now: float) -> bool:
    """With GPUs that were its own, and not ones on which it only filled in."""
    run = job.preempted_runs[-1]
    return bool(run.gpus) and not run.requeued and not run.filled_in and now < run.end + _OWED_SECS


def _is_passing(allocation: Allocation, since: float, policy: Policy, now: float) -> bool:
    """Whether a running job may well be gone soon: it has a brief limit, or is resumable and a newcomer."""
    if allocation.shape.resumable:
        return allocation.start >= since or secs_run(allocation, now) < MUCH_LESS * policy.min_turn_secs
    return allocation.shape.gives_back
