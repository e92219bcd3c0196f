"""The queue as it is shown to people: who is next."""

from collections.abc import Callable
from itertools import islice

from gflow.model.job import Job
from gflow.model.states import State
from gflow.scheduler.state import QueueState

Place = tuple[int, int, float, int]

_RUNNING, _READY, _NOT_READY = range(3)


def queue_position_key(queue: QueueState, now: float) -> Callable[[Job], Place]:
    """A sort key: what runs, then what waits for resources in the scheduler's order, then the rest by id."""
    order = queue.order(now)

    def place(job: Job) -> Place:
        if job.id in queue.ready:
            return _READY, *queue.ready.rank_of(job, order)
        return _RUNNING if job.state is State.RUNNING else _NOT_READY, 0, 0, job.id

    return place


def first_in_queue(queue: QueueState, now: float, count: int) -> list[Job]:
    """The first of those that wait for resources, found without looking at the others."""
    return list(islice(queue.ready.in_order(queue.order(now)), count))
