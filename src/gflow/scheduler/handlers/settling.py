"""What follows for other jobs when a job starts or ends. It is done after every event, a turn's worth at a time."""

from collections.abc import Iterable
from itertools import islice

from gflow.model.job import Job, Stop
from gflow.model.states import State
from gflow.scheduler.dependencies import DependencyStatus, WaitGroup
from gflow.scheduler.state import QueueState


def settle(queue: QueueState, now: float) -> None:
    """Releases the jobs whose dependencies are now met, and cancels those whose dependencies have failed.

    It also ends the services with `--stop-with-dependents` whose last client has gone.
    A cancellation may fail further dependencies. They join the same work list, so there is no recursion.
    """
    _settle_dependencies(queue, now)
    while queue.lost_a_client:
        server_id, uid = queue.lost_a_client.pop()
        server = queue.jobs.get(server_id)
        if server and server.spec.stop_with_dependents and server.spec.uid == uid and _has_done_its_work(queue, server):
            reason = "the jobs that depended on it have ended"
            if server.is_placed:
                queue.stop(server, Stop.FINISH, now, reason)
            else:
                queue.end(server, State.CANCELLED, now, now, reason)
            _settle_dependencies(queue, now)


def _has_done_its_work(queue: QueueState, server: Job) -> bool:
    """Only its owner's jobs count, so that nobody else can end it, or keep it and its GPUs for ever."""
    clients = queue.clients.of.get(server.id, {}).values()
    return not server.stop and all(client.spec.uid != server.spec.uid for client in clients)


def _settle_dependencies(queue: QueueState, now: float) -> None:
    while queue.turn_left > 0 and (group := queue.dependencies.take_moved()):
        status = group.status
        if status is DependencyStatus.MET:
            not_before = _end_of_delays(queue, group) if group.has_delays else 0
            for job in _for_this_turn(queue, group, group.jobs.values()):
                queue.meet_dependencies(job, not_before, group.may_reopen, now)
        elif status is DependencyStatus.BROKEN and group.jobs:
            failed, reason = queue.dependencies.why_broken(group)
            to_cancel = (job for job in group.jobs.values() if job.state is State.QUEUED and job.spec.auto_cancel)
            for job in _for_this_turn(queue, group, to_cancel):
                queue.end_for_dependency(job, failed, reason, now)


def _for_this_turn(queue: QueueState, group: WaitGroup, jobs: Iterable[Job]) -> list[Job]:
    taken = list(islice(jobs, queue.turn_left))
    if len(taken) == queue.turn_left:
        queue.dependencies.put_back(group)
    queue.turn_left -= len(taken)
    return taken


def _end_of_delays(queue: QueueState, group: WaitGroup) -> float:
    delayed = [d for d in queue.dependencies.unmet(group, DependencyStatus.MET) if d.delay or group.any]
    ends = []
    for dependency in delayed:
        job = queue.job(dependency.job) if dependency.delay else None
        ends.append(0 if job is None else (job.started_at or job.finished_at or 0) + dependency.delay)
    return (min if group.any else max)(ends, default=0)
