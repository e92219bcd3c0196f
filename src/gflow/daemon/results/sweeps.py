"""What a submission has come to: how its tasks stand, which is best, and what killed the rest."""

import heapq
import re
from collections import Counter
from collections.abc import AsyncIterator, Sequence
from itertools import chain
from math import isfinite

from gflow.daemon.engine import Engine
from gflow.daemon.jobs.pacing import paced
from gflow.model.access import Actor
from gflow.model.job import Job
from gflow.model.results import Cause
from gflow.model.states import ENDED, LIVE, State
from gflow.scheduler.explain import causes
from gflow.scheduler.handlers import rights
from gflow.store import maintenance, search

_PAGE = 250
_MOST_LEADERS, _MOST_CAUSES, _MOST_NAMES = 40, 200, 50
_USUAL_OBJECTIVE = ("loss", False)

Objective = tuple[str, bool]
"""A metric's name, and whether higher is better."""


class SweepResults:
    """Of each task's last attempt."""

    def __init__(self, by: Actor, objective: Objective | None) -> None:
        self._by, self.objective = by, objective
        self.first: Job | None = None
        self.states: Counter[State] = Counter()
        self.stopped_early = 0
        self.finished_at: float | None = None
        self.metric_names: dict[str, None] = {}
        self.failures: dict[tuple[State, str, str], tuple[int, Job, Cause]] = {}
        """For those that failed alike: how many, the first of them, and its cause."""
        self.without_objective: Job | None = None
        """One that ran to its end and has no value of it."""
        self._leaders: list[tuple[bool, float, int, Job]] = []

    @property
    def leaders(self) -> list[Job]:
        """By the objective's last value, the best first. Those that failed or were cancelled come after the others."""
        return [job for *_, job in sorted(self._leaders, reverse=True)]

    def count(self, job: Job) -> None:
        self.first = self.first or job
        self.objective = self.objective or job.spec.objective
        self.states[job.state] += 1
        self.stopped_early += job.stopped_early
        if job.finished_at is not None:
            self.finished_at = max(self.finished_at or 0, job.finished_at)
        if job.state in (State.FAILED, State.TIMEOUT) or job.failed_dependency is not None:
            self.count_failure(job)
        if rights.may_read_log(job, self._by):
            self._rank(job)

    def count_failure(self, job: Job) -> None:
        if (cause := causes.cause_of(job, rights.may_read_log(job, self._by))) is None:
            return
        is_from_log = cause.evidence == cause.summary or cause.summary.endswith("…")
        key = job.state, cause.kind, re.sub(r"\d+", "#", cause.summary) if is_from_log else cause.summary
        if key in self.failures or len(self.failures) < _MOST_CAUSES:
            count, first, cause = self.failures.get(key, (0, job, cause))
            self.failures[key] = count + 1, first, cause

    def _rank(self, job: Job) -> None:
        figures = job.results.figures if job.results else ()
        if len(self.metric_names) < _MOST_NAMES:
            self.metric_names |= dict.fromkeys(figure.name for figure in figures)
        name, is_higher_better = self.objective or _USUAL_OBJECTIVE
        figure = next((figure for figure in figures if figure.name == name), None)
        if figure is None and job.state is State.FINISHED and self.objective is not None:
            self.without_objective = job
        if figure is not None and isfinite(figure.last):
            is_sound = job.state not in (State.FAILED, State.CANCELLED)
            entry = (is_sound, figure.last if is_higher_better else -figure.last, -job.id, job)
            (heapq.heappushpop if len(self._leaders) >= _MOST_LEADERS else heapq.heappush)(self._leaders, entry)


async def results_of(engine: Engine, sweep: int, by: Actor, objective: Objective | None = None) -> SweepResults:
    found, ids = SweepResults(by, objective), search.sweep_members(engine.store, sweep, tuple(State), False)
    async for start in paced(range(0, len(ids), _PAGE)):
        for job in engine.jobs(ids[start : start + _PAGE]):
            found.count(job)
            if job.state is State.HOLD and job.retried_from and (failed := engine.job(job.retried_from)):
                found.count_failure(failed)  # which is why `--fail-fast` holds its retry
    if found.objective is None and found.leaders:
        found.objective = _USUAL_OBJECTIVE
    return found


async def recent(engine: Engine, users: Sequence[str], since: float, with_live: bool) -> AsyncIterator[int]:
    """The submissions that have a live job, and then those with one that has ended since then, the newest first."""
    queries = [search.Query(states=ENDED, users=users, ended_after=since, descending=True)]
    queries[:0] = [search.Query(states=LIVE, users=users, descending=True)] * with_live
    seen: set[int] = set()
    async for page in paced(chain.from_iterable(search.pages(engine.store, each, 4 * _PAGE) for each in queries)):
        for sweep in sorted(
            {member.sweep for member in maintenance.jobs_among(engine.store, page)} - seen, reverse=True
        ):
            seen.add(sweep)
            yield sweep
