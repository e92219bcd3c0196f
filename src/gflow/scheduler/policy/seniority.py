"""Letting the longest-waiting job go out of turn.

The order has no ageing: a job with no limit, or of the busiest user, can be last for as long as others keep coming, and
is never the one that GPUs are held for. So a job that is overdue goes first within its priority, oldest first. Such
jobs get at most half of the machine's time between them, so an old backlog cannot undo fair share.
"""

from collections.abc import Iterator

from msgspec import structs

from gflow.model.job import Job
from gflow.model.rules import Policy, Turns
from gflow.scheduler.policy.demand import Shape
from gflow.scheduler.policy.ready import ReadyQueue

_SHARE = 0.5
_CREDIT_SECS = 6 * 3600  # emptying the machine is costly, so short wide jobs may follow each other for this long


def is_allowed(turns: Turns, gpus_out_of_turn: int, machine_gpus: int, now: float) -> bool:
    return now >= turns.seniority_from and gpus_out_of_turn < _SHARE * machine_gpus


def overdue(ready: ReadyQueue, policy: Policy, now: float) -> Iterator[tuple[Job, Shape]]:
    since = now - policy.overdue_secs
    return ((job, shape) for job, shape in ready.seniors(since) if (job.begin_at or 0) <= since)


def charged(turns: Turns, job: Job, seconds: float, machine_gpus: int) -> Turns:
    """Once a job that went out of turn has ended, the next waits until the others have had as much."""
    if job.id not in turns.out_of_turn:
        return turns
    cost = seconds * job.spec.gpus / (_SHARE * max(machine_gpus, 1))
    return structs.replace(
        turns,
        out_of_turn=tuple(job_id for job_id in turns.out_of_turn if job_id != job.id),
        seniority_from=max(turns.seniority_from, (job.started_at or 0) - _CREDIT_SECS) + cost,
    )
