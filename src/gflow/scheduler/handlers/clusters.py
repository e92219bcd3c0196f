"""Sending jobs on to clusters, and taking in what becomes of them there."""

from collections.abc import Container

from msgspec import structs

from gflow.scheduler.cluster_queue import ClusterQueue
from gflow.scheduler.events import ClusterPaused, ClusterSeen, RemoteSeen
from gflow.scheduler.policy.demand import Shape
from gflow.scheduler.policy.quotas import JobCounts
from gflow.scheduler.state import QueueState


def send_on(queue: QueueState, starting_here: Container[int], planned: JobCounts, now: float) -> None:
    """Follows the local pass, so a job that may run anywhere goes only if it cannot start here."""
    for cluster_queue in queue.cluster_queues.values():
        for job_id in cluster_queue.timers.pop_due(now):
            cluster_queue.ready.add(queue.jobs[job_id])
        if cluster_queue.ready and cluster_queue.has_room and not queue.starts_nothing:
            _fill(queue, cluster_queue, starting_here, planned, now)


def _fill(
    queue: QueueState, cluster_queue: ClusterQueue, starting_here: Container[int], planned: JobCounts, now: float
) -> None:
    """Chooses first and then sends, since sending changes the queue that is being read."""
    room, planned, chosen = cluster_queue.cluster.max_jobs - len(cluster_queue.sent), planned.copy(), []

    def is_blocked(shape: Shape) -> bool:
        return shape.user in cluster_queue.paused or queue.quota_tracker.blocks(shape, planned)

    for job in cluster_queue.ready.in_order(queue.order(now), skip=is_blocked):
        if job.id not in starting_here:
            chosen.append(job)
            planned.count(job, 1, running=True)
            if len(chosen) == room:
                break
    for job in chosen:
        queue.send(job, cluster_queue.cluster.name, now)


def seen(queue: QueueState, event: RemoteSeen, now: float) -> None:
    job = queue.sent.get(event.job)
    if job is None or job.remote is None or job.run != event.run:
        return
    remote = structs.replace(job.remote, id=event.id or job.remote.id, reason=event.reason)
    started_at = event.started_at and min(max(event.started_at, remote.sent_at), now)  # the cluster has its own clock
    queue.update_remote(job, remote, started_at, now)


def cluster_seen(queue: QueueState, event: ClusterSeen, now: float) -> None:
    if cluster_queue := queue.cluster_queues.get(event.cluster):
        cluster_queue.fault = event.fault


def paused(queue: QueueState, event: ClusterPaused, now: float) -> None:
    if cluster_queue := queue.cluster_queues.get(event.cluster):
        cluster_queue.paused.pop(event.user, None)
        if event.reason is not None:
            cluster_queue.paused[event.user] = event.reason
