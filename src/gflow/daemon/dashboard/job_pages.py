"""The start of a filtered and sorted list of jobs, and how long the list is."""

import time
from typing import NamedTuple

from gflow.daemon.engine import Engine
from gflow.daemon.pacing import paced
from gflow.model.states import LIVE, WAITING, State
from gflow.scheduler import outlook
from gflow.store import browsing, search

_IDS_AT_ONCE = 500


class Head(NamedTuple):
    ids: list[int]
    total: int
    total_is_exact: bool = True


async def by_column(
    engine: Engine, wanted: browsing.Filter, column: browsing.Column, descending: bool, needed: int
) -> Head:
    ranking = browsing.Ranking(column, descending, needed, time.time())
    async for _ in paced(ranking.gather(engine.store, wanted)):
        pass
    return Head(ranking.ids, ranking.total, ranking.total_is_exact)


async def in_queue_order(engine: Engine, wanted: browsing.Filter, needed: int) -> Head:
    states = set(wanted.states)
    if wanted == browsing.Filter(states=wanted.states) and set(WAITING) <= states <= set(LIVE):
        return await _whole_queue(engine, State.RUNNING in states, needed)
    place, total = outlook.place_in_line(engine.books, time.time()), 0
    best: list[tuple[outlook.Place, int]] = []
    async for ids in paced(browsing.matching(engine.store, wanted)):
        jobs = engine.books.jobs
        found = [(place(jobs[job_id]), job_id) for job_id in ids if job_id in jobs]
        total += len(found)
        if found and (len(best) < needed or min(found) < best[-1]):
            best = sorted(best + found)[:needed]
    return Head(list(dict.fromkeys(job_id for _, job_id in best)), total)


async def _whole_queue(engine: Engine, with_running: bool, needed: int) -> Head:
    """Looks only at the jobs that it returns, however many wait."""
    books, store = engine.books, engine.store
    running = [job_id for page in browsing.matching(store, browsing.Filter(states=[State.RUNNING])) for job_id in page]
    total = len(books.jobs) - (0 if with_running else len(running))
    ids = dict.fromkeys(running[:needed] if with_running else ())
    ids |= dict.fromkeys(job.id for job in outlook.next_in_line(books, time.time(), needed - len(ids)))
    async for page in paced(search.pages(store, search.Query(states=WAITING), _IDS_AT_ONCE)):
        if len(ids) >= needed:
            break
        ids |= dict.fromkeys(page)  # by now every job that waits for resources is among them
    return Head(list(ids)[:needed], total)
