"""The jobs that depend on a job: those that wait for it, those that its end cancelled, and those that it would."""

import time
from collections.abc import Iterator, Sequence
from itertools import chain, islice

from gflow.daemon.engine import Engine
from gflow.daemon.jobs.pacing import paced
from gflow.model.access import Actor
from gflow.model.job import Job
from gflow.scheduler.explain.cancel_preview import CancelPreview
from gflow.store import dashboard_queries

MOST_COUNTED = 1000
"""Each search stops once it has found more than this."""
_AT_ONCE = 500


def direct(engine: Engine, job: Job) -> list[int]:
    """Those that still wait for it, and those that were cancelled because of it."""
    groups = engine.queue.dependencies.waiting_for(job.id)
    waiting = (job_id for group in groups for each in chain([group], group.derived) for job_id in each.jobs)
    cancelled = dashboard_queries.cancelled_by(engine.store, [job.id], MOST_COUNTED + 1, replaced_too=True)
    return sorted({*islice(waiting, MOST_COUNTED + 1), *cancelled})


async def redone_with(engine: Engine, ids: Sequence[int], by: Actor) -> list[int]:
    """Those that a redo of these jobs adds with `cascade`."""
    named, found, frontier = set(ids), set[int](), list(ids)

    def steps() -> Iterator[list[int]]:
        while frontier and len(found) <= MOST_COUNTED:
            causes = frontier[-_AT_ONCE:]
            del frontier[-_AT_ONCE:]
            yield dashboard_queries.cancelled_by(engine.store, causes, MOST_COUNTED + 1, replaced_too=False)

    async for cancelled in paced(steps()):
        for job in engine.jobs([job_id for job_id in cancelled if job_id not in named and job_id not in found]):
            if job.spec.terminal is None and (job.spec.uid == by.uid or (by.is_admin and not job.spec.imported)):
                found.add(job.id)
                frontier.append(job.id)
    return sorted(found)


async def preview_cancel(engine: Engine, ids: Sequence[int], by: Actor) -> CancelPreview:
    preview = CancelPreview(engine.queue, ids, by, time.time())
    async for _ in paced(preview.steps()):
        pass
    return preview
