"""Runs a trace through the scheduler. It is told of each job at its submission, and learns its run time at its end."""

from collections.abc import Callable, Sequence
from heapq import heappop, heappush
from math import inf
from typing import NamedTuple

from gflow.model.errors import GflowError
from gflow.model.gpus import Gpu, Machine
from gflow.model.job import Ending, Job, Spec
from gflow.model.rules import Policy
from gflow.model.states import State
from gflow.model.text.encoding import to_bytes
from gflow.scheduler.core import Scheduler
from gflow.scheduler.events import Exited, JobBatch, Launch, Schedule, Submit
from gflow.scheduler.state import SavedState


class TraceJob(NamedTuple):
    submit: float
    user: str
    gpus: int
    runtime: float
    limit: float | None = None
    name: str = ""
    """It stands for the command: a user's jobs of one name are alike."""
    resumable: bool = False


class Run(NamedTuple):
    row: int
    """The job's place in the trace, from 0."""
    start: float
    end: float


class Replay(NamedTuple):
    runs: list[Run]
    waits: dict[int, float]
    """For each job that ended: the time from its submission to its end, less its run time."""
    refused: dict[int, str]


class _NoHistory:
    """A trace has no dependencies or groups, so the scheduler finds no ended job."""

    def job(self, job_id: int) -> None:
        return None

    def sweep_failures(self, sweep: int) -> Sequence[int]:
        return ()

    def cancelled_by(self, dependency: int) -> Sequence[Job]:
        return ()

    def group_members(self, group: str) -> Sequence[Job]:
        return ()

    def group_owner(self, group: str) -> None:
        return None

    def sweep_members_in(self, sweep: int, state: State, limit: int = -1) -> Sequence[int]:
        return ()

    def failed_tasks(self, sweep: int) -> set[int]:
        return set()

    def array_tasks(self, sweep: int) -> dict[int, int]:
        return {}

    def live_namesakes(self, user: str, name: bytes | None) -> Sequence[int]:
        return ()

    def gpu_secs_held(self, since: float, until: float) -> dict[tuple[str, str | None], float]:
        return {}


def scheduler_for(policy: Policy, gpus: int, memory_mb: int = 0) -> Scheduler:
    machine = Machine(memory_mb, tuple(Gpu(index, f"gpu-{index}") for index in range(gpus)))
    return Scheduler(policy, machine, _NoHistory(), SavedState(), now=0)


def replay(
    jobs: Sequence[TraceJob],
    policy: Policy,
    gpus: int,
    restart_secs: float = 0,
    on_progress: Callable[[int], None] = lambda ended: None,
) -> Replay:
    """A job that is told to stop does so at once, and spends `restart_secs` of each later run on getting back."""
    scheduler, result = scheduler_for(policy, gpus), Replay([], {}, {})
    origin = min((job.submit for job in jobs), default=0)
    coming = sorted(range(len(jobs)), key=lambda row: (jobs[row].submit, row), reverse=True)
    rows: dict[int, int] = {}
    left = [job.runtime for job in jobs]
    running: dict[int, Run] = {}
    ends: list[tuple[float, int]] = []

    def end(job_id: int, stopped: bool) -> None:
        row, start, planned_end = running.pop(job_id)
        result.runs.append(Run(row, origin + start, origin + now))
        left[row] = min(left[row], planned_end - now)
        ending = Ending(at=now, exit_code=0, stopped=stopped)
        scheduler.handle(Exited(job_id, scheduler.queue.jobs[job_id].run, ending), now)
        if not stopped:
            result.waits[row] = max(0, origin + now - jobs[row].submit - jobs[row].runtime)
            on_progress(len(result.waits))

    now = 0.0
    while now < inf:
        while ends and ends[0][0] <= now:
            at, job_id = heappop(ends)
            if job_id in running and running[job_id].end == at:
                end(job_id, stopped=False)
        while coming and jobs[coming[-1]].submit - origin <= now:
            row = coming.pop()
            try:
                rows[scheduler.handle(Submit([JobBatch(_spec_of(jobs[row]))]), now).done[0].id] = row
            except GflowError as refusal:
                result.refused[row] = str(refusal)
        effects = scheduler.handle(Schedule(), now).effects
        for effect in effects:
            if isinstance(effect, Launch):
                setup = restart_secs if scheduler.queue.jobs[effect.job].restarts else 0
                run = running[effect.job] = Run(rows[effect.job], now, now + setup + left[rows[effect.job]])
                heappush(ends, (run.end, effect.job))
            else:
                end(effect.job, stopped=True)
        if all(isinstance(effect, Launch) for effect in effects):  # or else another pass gives out what was freed
            arrival = jobs[coming[-1]].submit - origin if coming else inf
            now = max(now, min(arrival, ends[0][0] if ends else inf, scheduler.next_wake(now) or inf))
    result.runs.sort()
    return result


def _spec_of(job: TraceJob) -> Spec:
    command = to_bytes(job.name or "job")
    return Spec(uid=0, user=job.user, command=command, gpus=job.gpus, time_limit=job.limit, resumable=job.resumable)
