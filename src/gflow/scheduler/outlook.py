"""The queue as it is shown to people: who is next, and where and when they should start."""

from collections.abc import Callable
from itertools import islice
from typing import NamedTuple

from gflow.model.job import Job
from gflow.model.states import State
from gflow.scheduler.books import Books
from gflow.scheduler.forecast import Forecast
from gflow.scheduler.ready import key_of, level_of

Place = tuple[int, int, float, int]

_RUNNING, _READY, _NOT_READY = range(3)
_KEPT_TURN = -2.0  # before every fair-share standing, which is from -1 to 0


def place_in_line(books: Books, now: float) -> Callable[[Job], Place]:
    """A sort key: what runs, then what waits for resources in the order of its turns, then the rest by id."""
    factor = books.factors(now)
    turns = {turn.job: position for position, turn in enumerate(books.turns.kept)}

    def place(job: Job) -> Place:
        if job.id not in books.ready:
            return _RUNNING if job.state is State.RUNNING else _NOT_READY, 0, 0, job.id
        key = key_of(job)
        if job.id in turns:
            return _READY, level_of(key), _KEPT_TURN, turns[job.id]
        return _READY, level_of(key), -factor(job.spec.user), key

    return place


def next_in_line(books: Books, now: float, count: int) -> list[Job]:
    """The first of those that wait for resources, found without looking at the others."""
    kept = [books.jobs[turn.job] for turn in books.turns.kept if turn.job in books.ready]
    head = islice(books.ready.in_order(books.factors(now)), count)
    return sorted({job.id: job for job in (*kept, *head)}.values(), key=place_in_line(books, now))[:count]


class Expected(NamedTuple):
    job: int
    start: float
    gpus: tuple[int, ...]


class Outlook(Forecast):
    """The forecast, with the GPUs that each job gets in it."""

    def starts_until(self, horizon: float) -> list[Expected]:
        expected: dict[int, Expected] = {}
        while self._books is not None and (now := self._now) is not None and now <= horizon:
            self._step(now)
            for job_id, tenant in self._books.tenants.items():
                if job_id in self._covered and job_id not in expected:
                    expected[job_id] = Expected(job_id, now, tenant.gpus)
        return list(expected.values())
