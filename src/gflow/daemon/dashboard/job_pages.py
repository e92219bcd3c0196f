"""The start of a filtered and sorted list of jobs, and how long the list is."""

import time
from typing import NamedTuple

from gflow.daemon.engine import Engine
from gflow.daemon.jobs.pacing import paced
from gflow.model.states import LIVE, WAITING, State
from gflow.scheduler.explain import queue_order
from gflow.store import dashboard_queries, search

_IDS_AT_ONCE = 500


class Head(NamedTuple):
    ids: list[int]
    total: int
    total_is_exact: bool = True


async def by_column(
    engine: Engine,
    wanted: dashboard_queries.PageFilter,
    column: dashboard_queries.Column,
    descending: bool,
    needed: int,
) -> Head:
    now, shows_estimates = time.time(), column == "started" and State.QUEUED in wanted.states
    runs = engine.scheduler.explainer(now).expected_runs() if shows_estimates else ()
    ranking = dashboard_queries.Ranking(column, descending, needed, now, {run.job: run.start for run in runs})
    async for _ in paced(ranking.gather(engine.store, wanted)):
        pass
    return Head(ranking.ids, ranking.total, ranking.total_is_exact)


async def in_queue_order(engine: Engine, wanted: dashboard_queries.PageFilter, needed: int) -> Head:
    states = set(wanted.states)
    if wanted == dashboard_queries.PageFilter(states=wanted.states) and set(WAITING) <= states <= set(LIVE):
        return await _whole_queue(engine, State.RUNNING in states, needed)
    place, total = queue_order.queue_position_key(engine.queue, time.time()), 0
    best: list[tuple[queue_order.Place, int]] = []
    async for ids in paced(dashboard_queries.matching(engine.store, wanted)):
        jobs = engine.queue.jobs
        found = [(place(jobs[job_id]), job_id) for job_id in ids if job_id in jobs]
        total += len(found)
        if found and (len(best) < needed or min(found) < best[-1]):
            best = sorted(best + found)[:needed]
    return Head(list(dict.fromkeys(job_id for _, job_id in best)), total)


async def _whole_queue(engine: Engine, with_running: bool, needed: int) -> Head:
    """Looks only at the jobs that it returns, however many wait."""
    queue, store = engine.queue, engine.store
    running = [
        job_id
        for page in dashboard_queries.matching(store, dashboard_queries.PageFilter(states=[State.RUNNING]))
        for job_id in page
    ]
    total = len(queue.jobs) - (0 if with_running else len(running))
    ids = dict.fromkeys(running[:needed] if with_running else ())
    ids |= dict.fromkeys(job.id for job in queue_order.first_in_queue(queue, time.time(), needed - len(ids)))
    async for page in paced(search.pages(store, search.Query(states=WAITING), _IDS_AT_ONCE)):
        if len(ids) >= needed:
            break
        ids |= dict.fromkeys(page)  # by now every job that waits for resources is among them
    return Head(list(ids)[:needed], total)
