"""Jobs that wait to be sent to one cluster, and those that it has."""

from gflow.model.job import ANYWHERE, Job
from gflow.model.rules import ClusterPolicy, Policy
from gflow.scheduler.policy.estimates import RunTimes
from gflow.scheduler.policy.ready import ReadyQueue
from gflow.scheduler.timers import Timers


class ClusterQueue:
    def __init__(self, cluster: ClusterPolicy, policy: Policy, run_times: RunTimes) -> None:
        self.cluster = cluster
        self.ready = ReadyQueue(policy, run_times)
        self.timers = Timers()
        """Jobs that may still start on this machine first."""
        self.sent: set[int] = set()
        self.fault: str | None = None
        self.paused: dict[str, str] = {}
        """For each user whose jobs it does not take for now, the reason."""

    def takes(self, job: Job) -> bool:
        wanted = job.spec.cluster
        return wanted == self.cluster.name or (wanted == ANYWHERE and self.cluster.overflow_after_secs is not None)

    def add(self, job: Job, also_waits_here: bool, now: float) -> None:
        due = job.waiting_since + (self.cluster.overflow_after_secs or 0)
        if also_waits_here and due > now:
            self.timers.add(job.id, due)
        else:
            self.ready.add(job)

    def discard(self, job: Job) -> None:
        self.ready.discard(job)
        self.timers.discard(job.id)
        self.sent.discard(job.id)

    def __contains__(self, job_id: int) -> bool:
        return job_id in self.ready or job_id in self.timers

    @property
    def has_room(self) -> bool:
        return self.fault is None and len(self.sent) < self.cluster.max_jobs
