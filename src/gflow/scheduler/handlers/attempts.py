"""Following a job to the last of the retries, and perhaps redos, that took its place."""

from gflow.model.job import Job
from gflow.scheduler.state import QueueState


class LastAttempts:
    """For use while the queue gains no attempt. It walks each chain once, however many of its jobs are asked about."""

    def __init__(self, queue: QueueState, through_redos: bool = False) -> None:
        self._queue, self._through_redos = queue, through_redos
        self._found: dict[int, Job] = {}

    def of(self, job: Job) -> Job:
        walked = []
        while job.replaced_by and job.id not in self._found:
            successor = self._queue.job(job.replaced_by)
            if successor is None or not (self._through_redos or successor.retried_from == job.id):
                break
            walked.append(job.id)
            job = successor
        last = self._found.get(job.id, job)
        self._found |= dict.fromkeys(walked, last)
        return last
