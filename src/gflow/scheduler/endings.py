"""What becomes of a job when a run of it has ended."""

from gflow.model.job import Ending, Job, Stop
from gflow.model.states import State
from gflow.scheduler.books import Books
from gflow.scheduler.events import Exited
from gflow.scheduler.submissions import retry

_ASKED_FOR = {Stop.CANCEL: State.CANCELLED, Stop.FINISH: State.FINISHED, Stop.FAIL: State.FAILED}


def exited(books: Books, event: Exited, now: float) -> None:
    job, ending = books.jobs.get(event.job), event.ending
    if job is None or job.state is not State.RUNNING or job.run != event.run:
        return
    if job.stop in _ASKED_FOR:
        state = _ASKED_FOR[job.stop]
    elif not ending.began:
        books.requeue(job, None, now)
        return
    elif job.stop is Stop.PREEMPT and ending.stopped:
        books.requeue(job, ending.at, now)
        return
    else:
        state = _natural_state(ending)
        if _is_retried(job, state, books.policy.accounts):
            retry(books, job, now)
    job.exit_code, job.signal, job.error = ending.exit_code, ending.signal, ending.error
    books.end(job, state, ending.at, now)


def _natural_state(ending: Ending) -> State:
    if ending.timed_out:
        return State.TIMEOUT
    if ending.abandoned:
        return State.CANCELLED
    return State.FINISHED if ending.exit_code == 0 and ending.error is None else State.FAILED


def _is_retried(job: Job, state: State, accounts: frozenset[int]) -> bool:
    spec = job.spec
    wanted = (state is State.FAILED and spec.retry_failure) or (state is State.TIMEOUT and spec.retry_timeout)
    return wanted and spec.uid in accounts and job.attempt <= spec.max_retries
