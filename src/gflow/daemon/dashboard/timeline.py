"""What each GPU did, does, is reserved for and should do next."""

from collections import defaultdict
from collections.abc import Iterator

from msgspec import Struct

from gflow.daemon.engine import Engine
from gflow.daemon.jobs.pacing import paced
from gflow.model.states import State
from gflow.scheduler.explain.forecast import Forecast
from gflow.store import dashboard_queries

MOST_JOBS = 10_000
_FINEST = 1 / 300
"""Of the period shown. Shorter runs that follow each other closely become one bar."""


class Bar(Struct, kw_only=True, omit_defaults=True, gc=False):
    kind: str
    """The job's state, or Preempted, Requeued, Expected or Many."""
    start: float
    end: float | None
    """For a job that runs or is expected, when its limit is reached; null if it has none."""
    job: int
    name: str | None
    user: str
    runs: int = 1


class Lane(Struct):
    gpu: int
    bars: list[Bar]


class ReservedSpan(Struct):
    id: int
    user: str
    start: float
    end: float
    gpus: tuple[int, ...]
    count: int
    """Of a reservation that names no GPUs."""


class Timeline(Struct):
    """Times are Unix seconds."""

    start: float
    now: float
    end: float
    complete_since: float
    """Later than `start` if more jobs ran than are read."""
    lanes: list[Lane]
    reservations: list[ReservedSpan]


def _bars(engine: Engine, use: dashboard_queries.GpuUse) -> Iterator[tuple[tuple[int, ...], Bar]]:
    def bar(kind: str, start: float, end: float | None) -> Bar:
        return Bar(kind=kind, start=start, end=end, job=use.job, name=use.name_suffix, user=use.user)

    for run in use.preempted_runs:
        yield run.gpus, bar("Requeued" if run.requeued else "Preempted", run.start, run.end)
    if use.started_at is not None:
        end = use.finished_at
        if (live := engine.queue.jobs.get(use.job)) and live.run_limit is not None:
            end = use.started_at + live.run_limit
        yield use.gpus, bar(use.state, use.started_at, end)


def _expected(engine: Engine, now: float, horizon: float) -> Iterator[tuple[tuple[int, ...], Bar]]:
    for job_id, start, end, gpus in Forecast(engine.queue, now).runs_until(horizon):
        job = engine.queue.jobs[job_id]
        name = job.name.removeprefix(f"gjob-{job_id}").removeprefix("-") or None
        yield gpus, Bar(kind="Expected", start=start, end=end, job=job_id, name=name, user=job.spec.user)


def _thinned(bars: list[Bar], finest: float) -> list[Bar]:
    kept: list[Bar] = []
    crowd = None
    for bar in sorted(bars, key=lambda bar: bar.start):
        if bar.kind in (State.RUNNING, "Expected") or bar.end is None or bar.end - bar.start >= finest:
            kept.append(bar)
        elif crowd is not None and bar.start - (end := kept[crowd].end or 0) < finest:
            first = kept[crowd]
            kept[crowd] = Bar(
                kind="Many",
                start=first.start,
                end=max(end, bar.end),
                job=first.job,
                name=None,
                user=first.user if first.user == bar.user else "",
                runs=first.runs + 1,
            )
        else:
            crowd = len(kept)
            kept.append(bar)
    return kept


async def timeline(engine: Engine, now: float, back_secs: int, ahead_secs: int) -> Timeline:
    start, end = now - back_secs, now + ahead_secs
    on_gpu: defaultdict[int, list[Bar]] = defaultdict(list)

    def add(bars: Iterator[tuple[tuple[int, ...], Bar]]) -> None:
        for gpus, bar in bars:
            if bar.kind is State.RUNNING or bar.end is None or bar.end > start:
                for index in gpus:
                    on_gpu[index].append(bar)

    add(_expected(engine, now, end))
    complete_since, read = start, 0
    async for page in paced(dashboard_queries.gpu_uses(engine.store, start)):
        if read >= MOST_JOBS:
            complete_since = page[0].finished_at or now
            break
        read += len(page)
        for use in page:
            add(_bars(engine, use))
    indices = sorted(on_gpu.keys() | {gpu.index for gpu in engine.queue.machine.gpus})
    lanes = [Lane(index, _thinned(on_gpu[index], (end - start) * _FINEST)) async for index in paced(indices)]
    reservations = [
        ReservedSpan(r.id, r.user, r.start, until, r.indices, r.count)
        for r in engine.queue.controls.reservations
        if (until := min(r.end, r.cancelled_at or r.end)) > max(start, r.start) and r.start < end
    ]
    return Timeline(start, now, end, complete_since, lanes, reservations)
