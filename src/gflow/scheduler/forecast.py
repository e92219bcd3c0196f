"""When waiting jobs will start, if every job runs to its limit and nothing new arrives.

The forecast is the scheduler itself, run ahead on a copy of the running jobs and the head of the queue.
"""

from copy import copy
from itertools import islice
from math import inf

from gflow.model.job import Stop
from gflow.model.states import State
from gflow.scheduler import dispatch
from gflow.scheduler.books import Books, Saved
from gflow.scheduler.events import Launch, Schedule

DEPTH = 100


def _end(books: Books, job_id: int) -> float:
    """When it leaves if it heeds the stop at its limit."""
    tenant = books.tenants[job_id]
    return tenant.end if tenant.job.stop else tenant.end - tenant.shape.grace


class Forecast:
    def __init__(self, books: Books, now: float) -> None:
        self._starts: dict[int, float] = {}
        self._now: float | None = now
        self._books: Books | None = None
        self._covered: set[int] = set()
        if not any(tenant.end < inf for tenant in books.tenants.values()) and dispatch.next_wake(books, now) is None:
            return
        if len(books.jobs) - len(books.tenants) <= DEPTH:
            waiting = [job for job in books.jobs.values() if not job.is_placed]
        else:
            kept = [books.jobs[turn.job] for turn in books.turns.kept if turn.job in books.ready]
            head = islice(books.ready.in_order(books.factors(now)), DEPTH)
            waiting = list({job.id: job for job in (*kept, *head)}.values())
        jobs = [copy(job) for job in (*(tenant.job for tenant in books.tenants.values()), *waiting)]
        saved = Saved(jobs, books.next_id, books.controls, books.usage, books.turns)
        self._books = Books(books.policy, books.machine, books.history, saved, now)
        self._books.ignored = books.ignored
        self._covered = {job.id for job in waiting if job.state is State.QUEUED and job.spec.cluster is None}
        self._steps_left = 4 * len(jobs) + 2 * len(books.controls.reservations) + 2

    def start_of(self, job_id: int) -> float | None:
        while job_id in self._covered and job_id not in self._starts and self._now is not None:
            self._step(self._now)
        return self._starts.get(job_id) if job_id in self._covered else None

    def _step(self, now: float) -> None:
        books = self._books
        assert books is not None
        for job_id in [job_id for job_id in books.tenants if _end(books, job_id) <= now]:
            job = books.jobs[job_id]
            if job.stop in (Stop.PREEMPT, Stop.REQUEUE):
                books.requeue(job, now, now)
            else:
                books.end(job, State.CANCELLED if job.stop else State.FINISHED, now, now)
        books.settle(now)
        dispatch.schedule(books, Schedule(), now)
        for effect in books.out.effects:
            if isinstance(effect, Launch) and effect.job in books.tenants:
                self._starts.setdefault(effect.job, now)
        books.out.effects.clear()
        wake = dispatch.next_wake(books, now)
        following = min([inf if wake is None else wake, *(_end(books, job_id) for job_id in books.tenants)])
        self._steps_left -= 1
        self._now = max(now, following) if following < inf and self._steps_left else None
