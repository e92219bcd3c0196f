"""Following a job to the last of the retries, and perhaps redos, that took its place."""

from gflow.model.job import Job
from gflow.scheduler.state import QueueState


class LastAttempts:
    """It walks each chain once, however many of its jobs are asked about."""

    def __init__(self, queue: QueueState, through_redos: bool = False) -> None:
        self._queue, self._through_redos = queue, through_redos
        self._furthest: dict[int, int] = {}

    def of(self, job: Job) -> Job:
        walked = []
        while job.replaced_by and (later := self._queue.job(self._furthest.get(job.id, job.replaced_by))):
            if not (self._through_redos or job.id in self._furthest or later.retried_from == job.id):
                break
            walked.append(job.id)
            job = later
        self._furthest |= dict.fromkeys(walked, job.id)
        return job
