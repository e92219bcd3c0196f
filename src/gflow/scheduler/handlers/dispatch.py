"""Applying a scheduling pass, and knowing when the next one is due."""

from collections.abc import Collection

from gflow.model.job import Stop
from gflow.scheduler.events import Schedule
from gflow.scheduler.handlers import budgets, clusters, draining, results, settling
from gflow.scheduler.handlers.gpus import gpu_claims, gpu_suspects
from gflow.scheduler.policy.planner import make_plan
from gflow.scheduler.policy.quotas import JobCounts
from gflow.scheduler.state import BETWEEN_TURNS_SECS, JOBS_PER_TURN, QueueState

_DISK_EVERY_SECS = 1


def schedule(queue: QueueState, event: Schedule, now: float) -> None:
    """A start can meet an `after` dependency, whose job then has its chance at once."""
    queue.disk_fault = event.disk_fault
    if queue.incoming.jobs and event.takes_turn:
        jobs = gpu_claims.with_family_claims(queue, queue.incoming.take(JOBS_PER_TURN))
        queue.let_in(results.held_if_failing(queue, jobs), now)
    settling.settle(queue, now)
    queue.follow_machine(now)
    queue.release_due_jobs(now)
    draining.keep_to_the_time(queue, now)
    if queue.devices.suspicions:
        gpu_suspects.review(queue, now)
    budgets.review(queue, now)
    _pass(queue, now)
    while queue.dependencies.has_moved and queue.turn_left:
        settling.settle(queue, now)
        _pass(queue, now)
    budgets.share_out(queue, now)
    if queue.out.jobs:  # a start or a new share changes when a budget runs out
        budgets.review(queue, now)


def _pass(queue: QueueState, now: float) -> None:
    queue.look_again_at = None
    claims = _start_here(queue, now) if queue.ready else {}
    if queue.cluster_queues:
        claimed = JobCounts()
        for job_id in claims:
            claimed.count(queue.jobs[job_id], 1, running=True)
        clusters.send_on(queue, claims, claimed, now)


def _start_here(queue: QueueState, now: float) -> Collection[int]:
    """Returns the jobs that start as soon as others have given way."""
    plan = make_plan(queue, now)
    for victim in plan.victims:
        queue.stop(victim, Stop.PREEMPT, now)
    for start in plan.starts:
        queue.start(start.job, start.gpus, start.fills_for, start.passes, now)
    queue.look_again_at = plan.look_again_at()
    return plan.claims


def next_wake(queue: QueueState, now: float) -> float | None:
    """The next time at which a job could start with no event to cause it."""
    if queue.has_work_left:
        return now + BETWEEN_TURNS_SECS
    times = [
        queue.timers.next_time(),
        queue.look_again_at,
        now + _DISK_EVERY_SECS if queue.disk_fault and queue.jobs else None,
        queue.budgets.next_change,
        *gpu_suspects.review_times(queue),
        *draining.due_times(queue),
    ]
    times += (cluster_queue.timers.next_time() for cluster_queue in queue.cluster_queues.values())
    if queue.ready:
        edges = [edge for r in queue.controls.reservations if r.cancelled_at is None for edge in (r.start, r.end)]
        times += (edge for edge in edges if edge > now)
    return min((time for time in times if time is not None), default=None)
