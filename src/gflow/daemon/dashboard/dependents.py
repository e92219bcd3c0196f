"""The jobs that depend on a job: those that wait for it, those that its end cancelled, and those that it would."""

from collections import defaultdict
from collections.abc import Iterable, Iterator, Sequence
from itertools import chain, islice

from gflow.daemon.engine import Engine
from gflow.daemon.jobs.pacing import paced
from gflow.model.access import Actor
from gflow.model.job import After, Dependency, Job
from gflow.model.states import State
from gflow.scheduler.dependencies import DependencyStatus, Target, WaitGroup
from gflow.scheduler.state import QueueState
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


async def _needing_success(queue: QueueState) -> dict[Target, list[tuple[WaitGroup, Dependency]]]:
    """For each job or sweep, the wait groups that still need it to succeed."""
    needs, seen = defaultdict(list), set[WaitGroup]()
    async for job_id in paced(list(queue.jobs)):
        if (group := queue.dependencies.of(job_id)) and group not in seen:
            seen.add(group)
            for dependency in queue.dependencies.unmet(group, DependencyStatus.PENDING):
                if dependency.after is After.OK:
                    needs[dependency.job, dependency.sweep].append((group, dependency))
    return needs


async def cancelled_with(queue: QueueState, ids: Sequence[int]) -> list[int]:
    """Those that would end too, however indirectly, if these jobs were cancelled now."""
    needs, broken = await _needing_success(queue), defaultdict[WaitGroup, set[Dependency]](set)
    ending, work = set(ids), list(ids)

    def cannot_start(job: Job) -> Iterable[Job]:
        for group, dependency in chain(needs.pop((job.id, False), ()), needs.pop((job.sweep, True), ())):
            broken[group].add(dependency)
            if len(broken[group]) == (group.counts[DependencyStatus.PENDING] if group.any else 1):
                yield from group.jobs.values()
        for client in queue.clients.of.get(job.id, {}).values():
            if not (client.spec.any_dependency and len(client.dependencies) > 1):
                yield client

    def ends_with(job: Job) -> Iterator[int]:
        for other in cannot_start(job):
            if other.state is State.QUEUED and not other.is_placed and other.spec.auto_cancel:
                yield other.id
        for server in filter(None, map(queue.jobs.get, queue.clients.servers_of(job))):
            if server.spec.stop_with_dependents and all(
                each in ending for each in reversed(queue.clients.of[server.id])
            ):
                yield server.id

    async for job_id in paced(work):  # which grows meanwhile
        for other in ends_with(queue.jobs[job_id]) if job_id in queue.jobs else ():
            if len(work) - len(ids) > MOST_COUNTED:
                break
            if other not in ending:
                ending.add(other)
                work.append(other)
    return sorted(work[len(ids) :])
