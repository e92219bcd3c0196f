"""The time of the decision after a job ends, with a long queue of every kind."""

import time
from itertools import product
from random import Random
from statistics import median, quantiles

from bench.figures import print_table
from bench.lab_replay import scheduler_for
from gflow.model.job import Ending, Spec
from gflow.model.quotas import QuotaLimits, Quotas
from gflow.model.rules import Policy
from gflow.scheduler.core import Scheduler
from gflow.scheduler.events import Exited, JobBatch, Schedule, Submit

_USERS = 100
_MEMORY_MB = 512 << 10
_TARGET_MS = 2
_PRIORITIES = {"one": {10: 1}, "three, for every user": {5: 10, 10: 89, 20: 1}}


def _filled(waiting: int, priorities: dict[int, int], random: Random) -> Scheduler:
    """Every job has a memory size and most a limit of its own. A fifth of the users may use 1 GPU, or none."""
    quotas = Quotas(users={f"u{user}": QuotaLimits(max_running_gpus=user % 2) for user in range(_USERS // 5)})
    scheduler = scheduler_for(Policy(quotas=quotas), _MEMORY_MB)
    specs = (
        Spec(
            uid=0,
            user=f"u{random.randrange(_USERS)}",
            gpus=random.choices((1, 2, 4, 8), (60, 20, 12, 8))[0],
            memory_mb=random.randrange(1 << 10, 200 << 10),
            time_limit=None if random.random() < 0.2 else random.uniform(600, 48 * 3600),
            priority=random.choices(list(priorities), list(priorities.values()))[0],
        )
        for _ in range(waiting)
    )
    scheduler.handle(Submit([JobBatch(spec) for spec in specs]), 0)
    return scheduler


def decision_times(waiting: int, priorities: dict[int, int], count: int) -> list[float]:
    """Jobs end at a random point within their limits, so holds, fill-ins, lapses and overdue jobs all occur."""
    random = Random(1)
    scheduler = _filled(waiting, priorities, random)
    queue, now = scheduler.queue, 0.0
    scheduler.handle(Schedule(), now)
    ends: dict[int, float] = {}
    times: list[float] = []
    while len(times) < count and queue.allocations:
        for job_id, allocation in queue.allocations.items():
            ends.setdefault(job_id, now + random.uniform(0.1, 1) * min(allocation.size.limit, 8 * 3600))
        job_id = min(ends, key=ends.__getitem__)
        now = ends.pop(job_id)
        began = time.perf_counter()
        scheduler.handle(Exited(job_id, 1, Ending(at=now, exit_code=0)), now)
        scheduler.handle(Schedule(), now)
        times.append(1000 * (time.perf_counter() - began))
    return times


def run(quick: bool) -> None:
    rows = []
    for (name, priorities), waiting in product(_PRIORITIES.items(), (1000,) if quick else (10_000, 100_000)):
        times = decision_times(waiting, priorities, 300 if quick else 3000)
        figures = (median(times), quantiles(times, n=100)[-1], max(times))
        within = sum(each <= _TARGET_MS for each in times) / len(times)
        rows.append((f"{waiting:,}", name, *(f"{figure:.2f} ms" for figure in figures), f"{within:.1%}"))
    print_table(["Waiting jobs", "Priorities", "Median", "p99", "Worst", f"Within {_TARGET_MS} ms"], rows)
