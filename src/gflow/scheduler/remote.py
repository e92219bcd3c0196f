"""Sending jobs on to clusters, and taking in what becomes of them there."""

from collections.abc import Container
from heapq import heapify, heappop, heappush

from msgspec import structs

from gflow.model.job import Job
from gflow.model.states import State
from gflow.scheduler.books import Books
from gflow.scheduler.events import ClusterSeen, RemoteSeen
from gflow.scheduler.lane import Lane
from gflow.scheduler.ledger import Tally
from gflow.scheduler.outbound import Outbound
from gflow.scheduler.ready import level_of


def send_on(books: Books, starting_here: Container[int], planned: Tally, now: float) -> None:
    """Follows the local pass, so a job that may run anywhere goes only if it cannot start here."""
    for outbound in books.outbound.values():
        for job_id in outbound.timers.pop_due(now):
            outbound.ready.add(books.jobs[job_id])
        if outbound.ready and outbound.has_room and not books.starts_nothing:
            _fill(books, outbound, starting_here, planned, now)


def _fill(books: Books, outbound: Outbound, starting_here: Container[int], planned: Tally, now: float) -> None:
    factor = books.factors(now)

    def head(lane: Lane) -> list[tuple[int, float, int, Job, Lane]]:
        found = next(((key, job) for key, job in lane if job.id not in starting_here), None)
        return [] if found is None else [(level_of(found[0]), -factor(lane.shape.user), *found, lane)]

    lanes = [lane for lane in outbound.ready.lanes() if not books.ledger.blocks(lane.shape, planned)]
    heads = [entry for lane in lanes for entry in head(lane)]
    heapify(heads)
    while heads and outbound.has_room:
        *_, job, lane = heappop(heads)
        if not books.ledger.blocks(lane.shape, planned):
            books.send(job, outbound.cluster.name, now)
            for entry in head(lane):
                heappush(heads, entry)


def seen(books: Books, event: RemoteSeen, now: float) -> None:
    job = books.sent.get(event.job)
    if job is None or job.remote is None or job.run != event.run:
        return
    has_started = event.started_at is not None or job.state is State.RUNNING
    remote = structs.replace(job.remote, id=event.id or job.remote.id, reason=None if has_started else event.reason)
    if remote != job.remote:
        job.remote = remote
        books.save(job)
    if event.started_at is not None and job.state is State.QUEUED:
        job.started_at = min(max(event.started_at, remote.sent_at), now)  # the cluster has its own clock
        books.edit(job, now, state=State.RUNNING)
        books.gates.started(job)


def cluster_seen(books: Books, event: ClusterSeen, now: float) -> None:
    if outbound := books.outbound.get(event.cluster):
        outbound.fault = event.fault
