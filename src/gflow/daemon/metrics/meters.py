"""What has happened since the daemon started, in plain numbers, so that counting needs no metrics library."""

from bisect import bisect_left
from collections import Counter
from itertools import accumulate

from gflow.daemon.engine import Step
from gflow.model.states import ENDED, State
from gflow.scheduler.events import Exited


class Histogram:
    def __init__(self, *bounds: float) -> None:
        self._bounds = bounds
        self._counts = [0] * (len(bounds) + 1)
        self.sum = 0.0

    def observe(self, value: float) -> None:
        self._counts[bisect_left(self._bounds, value)] += 1
        self.sum += value

    def buckets(self) -> list[tuple[str, float]]:
        return list(zip([*map(str, self._bounds), "+Inf"], accumulate(self._counts), strict=True))


class Meters:
    def __init__(self) -> None:
        self.submitted: Counter[str] = Counter()
        self.preempted: Counter[str] = Counter()
        self.ended: dict[State, Counter[str]] = {state: Counter() for state in ENDED}
        self.pass_secs = Histogram(0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 2, 5)
        self.commit_secs = Histogram(0.0005, 0.001, 0.005, 0.01, 0.05, 0.1, 0.5, 1, 5)
        self.wait_secs = Histogram(0.1, 1, 10, 60, 300, 1800, 3600, 14400, 43200, 86400, 259200)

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
