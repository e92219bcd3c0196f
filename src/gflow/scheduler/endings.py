"""What becomes of a job when a run of it has ended."""

from gflow.model.job import LOCAL, REMOTE, Ending, Job, Stop
from gflow.model.measures import HostUse
from gflow.model.states import State
from gflow.scheduler.books import Books
from gflow.scheduler.events import Exited
from gflow.scheduler.submissions import retry
from gflow.scheduler.watch import with_host_use

_ASKED_FOR = {Stop.CANCEL: State.CANCELLED, Stop.FINISH: State.FINISHED, Stop.FAIL: State.FAILED}


def exited(books: Books, event: Exited, now: float) -> None:
    job, ending = books.jobs.get(event.job), event.ending
    if job is None or not job.is_placed or job.run != event.run:
        return
    if job.stop in _ASKED_FOR:
        state = _ASKED_FOR[job.stop]
    elif not ending.began:
        if ending.retry_after_secs:
            job.begin_at = now + ending.retry_after_secs
        books.requeue(job, None, now)
        job.error = ending.error
        return
    elif _is_queued_again(job, ending):
        books.requeue(job, ending.at, now)
        return
    else:
        state = _natural_state(ending)
        if _is_retried(job, state, books.policy.daemon_uid):
            retry(books, job, now)
    job.exit_code, job.signal, job.error = ending.exit_code, ending.signal, job.error or ending.error
    job.measured = with_host_use(job.measured, HostUse(ending.cpu_secs, ending.peak_memory_mb))
    books.end(job, state, ending.at, now)


def _is_queued_again(job: Job, ending: Ending) -> bool:
    if ending.interrupted and (job.spec.requeue or job.spec.preemptible):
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
