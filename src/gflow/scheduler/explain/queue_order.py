"""The queue as it is shown to people: who is next, and where and when they should start."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from gflow.model.job import Job
from gflow.model.states import State
from gflow.scheduler.explain.forecast import Forecast
from gflow.scheduler.policy.ready import key_of, level_of
from gflow.scheduler.state import QueueState

Place = tuple[int, int, float, int]

_RUNNING, _READY, _NOT_READY = range(3)
_KEPT_TURN = -2.0  # before every fair-share standing, which is from -1 to 0


def queue_position_key(queue: QueueState, now: float) -> Callable[[Job], Place]:
    """A sort key: what runs, then what waits for resources in the order of its turns, then the rest by id."""
    factor = queue.factors(now)
    turns = {turn.job: position for position, turn in enumerate(queue.turns.kept)}

    def place(job: Job) -> Place:
        if job.id not in queue.ready:
            return _RUNNING if job.state is State.RUNNING else _NOT_READY, 0, 0, job.id
        key = key_of(job)
        if job.id in turns:
            return _READY, level_of(key), _KEPT_TURN, turns[job.id]
        return _READY, level_of(key), -factor(job.spec.user), key

    return place


def first_in_queue(queue: QueueState, now: float, count: int) -> list[Job]:
    """The first of those that wait for resources, found without looking at the others."""
    kept = [queue.jobs[turn.job] for turn in queue.turns.kept if turn.job in queue.ready]
    head = islice(queue.ready.in_order(queue.factors(now)), count)
    return sorted({job.id: job for job in (*kept, *head)}.values(), key=queue_position_key(queue, now))[:count]


class ExpectedStart(NamedTuple):
    job: int
    start: float
    gpus: tuple[int, ...]


class GpuForecast(Forecast):
    """The forecast, with the GPUs that each job gets in it."""

    def starts_until(self, horizon: float) -> list[ExpectedStart]:
        expected: dict[int, ExpectedStart] = {}
        while self._queue is not None and (now := self._now) is not None and now <= horizon:
            self._step(now)
            for job_id, allocation in self._queue.allocations.items():
                if job_id in self._covered and job_id not in expected:
                    expected[job_id] = ExpectedStart(job_id, now, allocation.gpus)
        return list(expected.values())
