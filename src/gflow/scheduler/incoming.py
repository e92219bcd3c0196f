"""The jobs of large submissions, which are accepted at once and then enter the queue in turns.

A submission is stored whole when it is accepted. So it is all or nothing, also if the daemon dies between two turns.
"""

from collections.abc import Iterator, Sequence
from itertools import islice

from gflow.model.job import Job, Spec


class Incoming:
    def __init__(self) -> None:
        self.jobs: dict[int, Job] = {}
        self.last_ids: dict[int, int] = {}
        """For each submission that has jobs here, by its first id."""

    def add(self, jobs: list[Job]) -> None:
        """Takes what is left of one submission."""
        self.jobs |= {job.id: job for job in jobs}
        self.last_ids[jobs[0].sweep] = jobs[-1].id

    def take(self, most: int) -> list[Job]:
        """The next jobs of the oldest submission."""
        sweep, last_id = next(iter(self.last_ids.items()))
        jobs = [job for job in islice(self.jobs.values(), most) if job.sweep == sweep]
        for job in jobs:
            del self.jobs[job.id]
        if jobs[-1].id == last_id:
            del self.last_ids[sweep]
        return jobs

    def specs(self) -> Iterator[tuple[Spec, int]]:
        """With the number of jobs that are still to enter. A large submission has one owner and project."""
        for sweep, last_id in self.last_ids.items():
            first = next(iter(self.jobs)) if sweep == next(iter(self.last_ids)) else sweep
            yield self.jobs[last_id].spec, last_id + 1 - first

    def submissions_among(self, spans: Sequence[range]) -> set[int]:
        """The first ids of those that any of these ids belongs to."""
        ends = self.last_ids.items()
        return {first for first, last in ends if any(span.start <= last and first < span.stop for span in spans)}
