"""A synthetic lab, replayed through the real scheduler on a virtual clock."""

from collections import deque
from collections.abc import Sequence
from heapq import heappop, heappush
from math import inf
from statistics import median
from typing import NamedTuple

from bench.workload import GPUS, Arrival, lab_workload
from gflow.model.gpus import Gpu, Machine
from gflow.model.job import Ending, Job, Spec
from gflow.model.limits import MAX_DURATION_SECS
from gflow.model.rules import Policy
from gflow.scheduler.core import Scheduler
from gflow.scheduler.events import Exited, JobBatch, Launch, Schedule, Submit
from gflow.scheduler.state import SavedState

WIDTHS = {"1": (1,), "2-3": (2, 3), "4-6": (4, 6), "8": (8,)}
_WIDE = (4, 6, 8)
_SEEDS = range(1, 9)
_HOUR = 3600


class NoHistory:
    """The replay has no dependencies or groups, so nothing is ever looked up."""

    def job(self, job_id: int) -> None:
        return None

    def sweep_failures(self, sweep: int) -> Sequence[int]:
        return ()

    def cancelled_by(self, dependency: int) -> Sequence[Job]:
        return ()

    def group_members(self, group: str) -> Sequence[Job]:
        return ()


def scheduler_for(policy: Policy, memory_mb: int = 1 << 20) -> Scheduler:
    machine = Machine(memory_mb, tuple(Gpu(index, f"gpu-{index}") for index in range(GPUS)))
    return Scheduler(policy, machine, NoHistory(), SavedState(), now=0)


class Result(NamedTuple):
    jobs: Sequence[Arrival]
    starts: Sequence[float]

    @property
    def utilisation(self) -> float:
        """Up to the last arrival, so that a policy which falls behind is not flattered by catching up afterwards."""
        end = self.jobs[-1].at
        pairs = zip(self.jobs, self.starts, strict=True)
        return sum(job.gpus * max(0, min(job.runs_for, end - start)) for job, start in pairs) / (GPUS * end)

    def waits(self, widths: Sequence[int]) -> list[float]:
        return [start - job.at for job, start in zip(self.jobs, self.starts, strict=True) if job.gpus in widths]


def replay(jobs: Sequence[Arrival], policy: Policy, one_at_a_time: bool = False) -> Result:
    """With `one_at_a_time` the scheduler sees a job only when all before it have started: strict first-come."""
    scheduler = scheduler_for(policy)
    coming = deque(jobs)
    ends: list[tuple[float, int]] = []
    starts = [inf] * len(jobs)
    now = 0.0
    while coming or scheduler.queue.jobs:
        while ends and ends[0][0] <= now:
            scheduler.handle(Exited(heappop(ends)[1], 1, Ending(at=now, exit_code=0)), now)
        while coming and coming[0].at <= now and not (one_at_a_time and scheduler.queue.ready):
            job = coming.popleft()
            scheduler.handle(Submit([JobBatch(Spec(uid=0, user=job.user, gpus=job.gpus, time_limit=job.limit))]), now)
        for effect in scheduler.handle(Schedule(), now).effects:
            assert isinstance(effect, Launch)
            starts[effect.job - 1] = now
            heappush(ends, (now + jobs[effect.job - 1].runs_for, effect.job))
        arrival = coming[0].at if coming and not (one_at_a_time and scheduler.queue.ready) else inf
        now = max(now, min(arrival, ends[0][0] if ends else inf, scheduler.next_wake(now) or inf))
    return Result(jobs, starts)


def compare(jobs: Sequence[Arrival]) -> dict[str, Result]:
    return {
        "greedy": replay(jobs, Policy(queue="greedy")),
        "strict first-come": replay(jobs, Policy(queue="greedy"), one_at_a_time=True),
        "backfill without seniority": replay(jobs, Policy(overdue_secs=MAX_DURATION_SECS)),
        "backfill": replay(jobs, Policy()),
    }


def run(quick: bool) -> None:
    runs = {seed: compare(lab_workload(seed, 2000 if quick else 10_000)) for seed in _SEEDS[: 1 if quick else None]}
    print(f"Seed {_SEEDS[0]}; waits in hours, median / worst, by the job's number of GPUs.\n")
    print(f"| Policy | Utilisation | {' | '.join(WIDTHS)} |\n|---|---|{'---|' * len(WIDTHS)}")
    for name, result in runs[_SEEDS[0]].items():
        waits = [result.waits(widths) for widths in WIDTHS.values()]
        cells = " | ".join(f"{median(each) / _HOUR:.1f} / {max(each) / _HOUR:.0f}" for each in waits)
        print(f"| {name} | {result.utilisation:.1%} | {cells} |")
    print("\n| Seed | Worst wait of 4 to 8 GPUs: greedy | backfill | ratio (aim: 0.33) | Utilisation (aim: -3) | |")
    print("|---|---|---|---|---|---|")
    for seed, results in runs.items():
        greedy, ours = (max(results[name].waits(_WIDE)) / _HOUR for name in ("greedy", "backfill"))
        points = 100 * (results["backfill"].utilisation - results["greedy"].utilisation)
        verdict = "met" if ours <= greedy / 3 and points >= -3 else "missed"
        print(f"| {seed} | {greedy:.0f} h | {ours:.0f} h | {ours / greedy:.2f} | {points:+.1f} points | {verdict} |")
