"""What has happened since the daemon started."""

from collections import Counter

from prometheus_client import CollectorRegistry, Histogram

from gflow.daemon.engine import Step
from gflow.model.states import ENDED, State
from gflow.scheduler.events import Exited

_PASS_BUCKETS = (0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 2, 5)
_COMMIT_BUCKETS = (0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5)
_WAIT_BUCKETS = (0.1, 1, 10, 60, 300, 1800, 3600, 14400, 43200, 86400, 259200)


class Meters:
    def __init__(self) -> None:
        self.submitted: Counter[str] = Counter()
        self.preempted: Counter[str] = Counter()
        self.ended: dict[State, Counter[str]] = {state: Counter() for state in ENDED}
        self.registry = CollectorRegistry()

        def histogram(name: str, meaning: str, buckets: tuple[float, ...], *labels: str) -> Histogram:
            return Histogram(f"gflow_{name}_seconds", meaning, labels, buckets=buckets, registry=self.registry)

        passes = histogram("scheduler_latency", "Time of a scheduling pass", _PASS_BUCKETS, "operation")
        self.pass_secs = passes.labels("trigger_scheduling")
        self.commit_secs = histogram("commit", "Time to make a change durable", _COMMIT_BUCKETS)
        self.wait_secs = histogram("job_wait", "Time from submission to the first start", _WAIT_BUCKETS)

    def observe(self, step: Step) -> None:
        self.pass_secs.observe(step.pass_secs)
        if step.commit_secs is not None:
            self.commit_secs.observe(step.commit_secs)
        for event, outcome in step.applied:
            for move in outcome.transitions:
                job = move.job
                if move.before is None:
                    self.submitted[job.spec.user] += 1
                elif move.after in self.ended:
                    self.ended[move.after][job.spec.user] += 1
                elif move.after is State.RUNNING and job.run == 1 and job.started_at is not None:
                    self.wait_secs.observe(max(0, job.started_at - job.submitted_at))
                elif move.before is State.RUNNING and isinstance(event, Exited) and event.ending.began:
                    self.preempted[job.spec.user] += not job.preempted_runs[-1].requeued
