"""When waiting jobs will start, if every job runs to its limit and nothing new arrives.

The forecast is the scheduler itself, run ahead on a copy of the running jobs and the head of the queue.
"""

from copy import copy
from itertools import islice
from math import inf

from gflow.model.job import Stop
from gflow.model.states import State
from gflow.scheduler.events import Launch, Schedule
from gflow.scheduler.handlers import dispatch
from gflow.scheduler.state import QueueState, SavedState

DEPTH = 100


def _end(queue: QueueState, job_id: int) -> float:
    """When it leaves if it heeds the stop at its limit."""
    allocation = queue.allocations[job_id]
    return allocation.end if allocation.job.stop else allocation.end - allocation.shape.grace


class Forecast:
    def __init__(self, queue: QueueState, now: float) -> None:
        self._starts: dict[int, float] = {}
        self._now: float | None = now
        self._queue: QueueState | None = None
        self._covered: set[int] = set()
        if (
            not any(allocation.end < inf for allocation in queue.allocations.values())
            and dispatch.next_wake(queue, now) is None
        ):
            return
        if len(queue.jobs) - len(queue.allocations) <= DEPTH:
            waiting = [job for job in queue.jobs.values() if not job.is_placed]
        else:
            kept = [queue.jobs[turn.job] for turn in queue.turns.kept if turn.job in queue.ready]
            head = islice(queue.ready.in_order(queue.factors(now)), DEPTH)
            waiting = list({job.id: job for job in (*kept, *head)}.values())
        jobs = [copy(job) for job in (*(allocation.job for allocation in queue.allocations.values()), *waiting)]
        saved = SavedState(jobs, queue.next_id, queue.controls, queue.usage, queue.turns)
        self._queue = QueueState(queue.policy, queue.machine, queue.history, saved, now)
        self._queue.ignored = queue.ignored
        self._covered = {job.id for job in waiting if job.state is State.QUEUED and job.spec.cluster is None}
        self._steps_left = 4 * len(jobs) + 2 * len(queue.controls.reservations) + 2

    def start_of(self, job_id: int) -> float | None:
        while job_id in self._covered and job_id not in self._starts and self._now is not None:
            self._step(self._now)
        return self._starts.get(job_id) if job_id in self._covered else None

    def _step(self, now: float) -> None:
        queue = self._queue
        assert queue is not None
        for job_id in [job_id for job_id in queue.allocations if _end(queue, job_id) <= now]:
            job = queue.jobs[job_id]
            if job.stop in (Stop.PREEMPT, Stop.REQUEUE):
                queue.requeue(job, now, now)
            else:
                queue.end(job, State.CANCELLED if job.stop else State.FINISHED, now, now)
        queue.settle(now)
        dispatch.schedule(queue, Schedule(), now)
        for effect in queue.out.effects:
            if isinstance(effect, Launch) and effect.job in queue.allocations:
                self._starts.setdefault(effect.job, now)
        queue.out.effects.clear()
        wake = dispatch.next_wake(queue, now)
        following = min([inf if wake is None else wake, *(_end(queue, job_id) for job_id in queue.allocations)])
        self._steps_left -= 1
        self._now = max(now, following) if following < inf and self._steps_left else None
