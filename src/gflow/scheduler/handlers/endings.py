"""What becomes of a job when a run of it has ended."""

from gflow.model.job import LOCAL, REMOTE, Ending, Job, Stop
from gflow.model.states import State
from gflow.scheduler.events import Exited
from gflow.scheduler.handlers.submissions import retry
from gflow.scheduler.state import QueueState

_ASKED_FOR = {Stop.CANCEL: State.CANCELLED, Stop.FINISH: State.FINISHED, Stop.FAIL: State.FAILED}


def exited(queue: QueueState, event: Exited, now: float) -> None:
    job, ending = queue.jobs.get(event.job), event.ending
    if job is None or not job.is_placed or job.run != event.run:
        return
    if job.stop in _ASKED_FOR:
        state = _ASKED_FOR[job.stop]
    elif not ending.began:
        queue.postpone(job, ending, now)
        return
    elif _is_queued_again(job, ending):
        queue.requeue(job, ending.at, now)
        return
    else:
        state = _natural_state(ending)
        if _is_retried(job, state, queue.policy.daemon_uid):
            retry(queue, job, now)
    queue.end_run(job, state, ending, now)


def _is_queued_again(job: Job, ending: Ending) -> bool:
    if ending.interrupted and (job.spec.requeue or job.spec.can_be_preempted):
        return True
    return job.stop is Stop.REQUEUE or (job.stop is Stop.PREEMPT and ending.stopped)


def _natural_state(ending: Ending) -> State:
    if ending.timed_out:
        return State.TIMEOUT
    if ending.abandoned:
        return State.CANCELLED
    return State.FINISHED if ending.exit_code == 0 and not (ending.error or ending.interrupted) else State.FAILED


def _is_retried(job: Job, state: State, daemon_uid: int) -> bool:
    spec = job.spec
    wanted = (state is State.FAILED and spec.retry_failure) or (state is State.TIMEOUT and spec.retry_timeout)
    # Nobody has vouched for the owner of a run that gflow began.
    is_vouched_for = job.backend in (LOCAL, REMOTE) or spec.uid == daemon_uid
    return wanted and is_vouched_for and job.attempt <= spec.max_retries
