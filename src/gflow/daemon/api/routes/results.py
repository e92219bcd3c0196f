"""Routes for what jobs came to: their curves, their submissions' results, and the environment that they ran in."""

import asyncio
import time
from typing import Annotated

from aiohttp import web
from msgspec import Meta, Struct

from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, path_job, query, reply
from gflow.daemon.api.schemas import result_forms, wire
from gflow.daemon.api.schemas.result_forms import CauseForm, Value, value_form
from gflow.daemon.jobs import selection
from gflow.daemon.jobs.pacing import paced
from gflow.daemon.results import sweeps
from gflow.daemon.server import identity
from gflow.model.errors import Forbidden, NotFound, TooLarge
from gflow.model.job import Job
from gflow.model.states import LIVE, State
from gflow.model.text.encoding import readable
from gflow.model.text.metrics import parse_metric
from gflow.scheduler.explain import causes
from gflow.scheduler.handlers import rights

routes = web.RouteTableDef()

_MOST_JOBS, _MOST_POINTS = 1000, 1_000_000
_LATELY_SECS = 7 * 86400


class _CurvesQuery(Struct):
    ids: str
    user: str = "unknown"
    name: str | None = None
    """Only this metric."""


class JobCurves(Struct):
    id: int
    title: str
    state: State
    curves: dict[str, list[tuple[float, Value]]]
    """Steps and values, thinned. The last, the lowest and the highest are exact."""
    warnings: list[str]


class _SweepQuery(Struct):
    objective: wire.Name | None = None
    """Such as `acc:max`, in place of the first `--metric`."""


class _RecentQuery(Struct):
    user: str | None = None
    since: wire.AnySeconds | None = None
    limit: Annotated[int, Meta(ge=1, le=_MOST_JOBS)] = _MOST_JOBS
    live: bool = True


class Leader(Struct):
    id: int
    state: State
    stopped_early: bool
    value: float
    parameters: dict[str, str]


class Failures(Struct):
    count: int
    state: State
    first_id: int
    cause: CauseForm


class SweepSummary(Struct, kw_only=True):
    id: int
    user: str
    title: str
    """Its name, or else its program."""
    comment: str | None
    submitted_at: wire.Time
    finished_at: wire.Time | None
    states: dict[State, int]
    stopped_early: int
    objective: str | None
    higher_is_better: bool
    metric_names: list[str]
    leaders: list[Leader]
    """The best first."""
    failures: list[Failures]
    """The commonest first."""
    warnings: list[str]


@routes.get("/jobs/metrics")
@described("The curves of jobs' metrics", query=_CurvesQuery, reply=list[JobCurves])
async def job_curves(request: web.Request) -> web.Response:
    """Of at most 1,000 jobs. A curve is a list of `[step, value]`."""
    service, wanted, by = request.app[SERVICE], query(request, _CurvesQuery), identity.caller(request)
    ids = selection.select(service.store, wanted.ids, identity.counted_name(request, wanted.user))
    if len(ids) > _MOST_JOBS:
        raise TooLarge(f"That is {len(ids):,} jobs, and curves are given for {_MOST_JOBS:,} at once; name fewer")
    await service.results.caught_up(set(ids))
    found, points, is_anothers = [], 0, False
    async for job_id in paced(ids):
        if (job := service.engine.job(job_id)) is None:
            raise NotFound(f"Job {job_id} not found")
        is_anothers |= rights.check_manages(job, by, "read its metrics")
        curves = service.results.curves_of(job)
        names = (name for name in dict.fromkeys([*job.spec.printed_metrics, *curves]) if wanted.name in (None, name))
        forms = {n: [(step, value_form(value)) for step, value in curves[n].points()] for n in names if n in curves}
        if (points := points + sum(map(len, forms.values()))) > _MOST_POINTS:
            raise TooLarge(f"These curves have more than {_MOST_POINTS:,} points; name fewer jobs, or one metric")
        found.append(JobCurves(job.id, result_forms.title_of(job), job.state, forms, result_forms.metric_warnings(job)))
    if is_anothers:
        identity.audit(request)
    return reply(found)


@routes.get("/sweeps/{id}")
@described("The results of the submission that a job belongs to", query=_SweepQuery, reply=SweepSummary)
async def sweep_results(request: web.Request) -> web.Response:
    """`leaders` has the best task first, by the first metric or by an `objective` such as `acc:max`."""
    service, job, wanted = request.app[SERVICE], path_job(request), query(request, _SweepQuery)
    objective = None if wanted.objective is None else parse_metric(wanted.objective)
    if objective and ":" not in (wanted.objective or ""):  # as it was declared
        objective = objective[0], dict(map(parse_metric, job.spec.metrics)).get(objective[0], False)
    await service.results.caught_up_with_sweep(job.sweep)
    found = await sweeps.results_of(service.engine, job.sweep, identity.caller(request), objective)
    return reply(_summary(found, found.first or job))


@routes.get("/sweeps")
@described("The results of live and recent submissions, by id", query=_RecentQuery, reply=list[SweepSummary])
async def recent_results(request: web.Request) -> web.Response:
    engine, wanted = request.app[SERVICE].engine, query(request, _RecentQuery)
    users = [name.strip() for name in (wanted.user or "").split(",")[:_MOST_JOBS] if name.strip()]
    since, summaries = time.time() - _LATELY_SECS if wanted.since is None else wanted.since, []
    async for sweep in sweeps.recent(engine, users, since, wanted.live):
        found = await sweeps.results_of(engine, sweep, identity.caller(request))
        if found.first is not None:
            summaries.append(_summary(found, found.first, most=3))
        if len(summaries) >= wanted.limit:
            break
        await asyncio.sleep(0)
    return reply(sorted(summaries, key=lambda summary: summary.id))


def _parameters_of(job: Job) -> dict[str, str]:
    return {name: readable(value[:1000]) for name, value in (job.task.parameters or {}).items()}


def _summary(found: sweeps.SweepResults, first: Job, most: int | None = None) -> SweepSummary:
    name, is_higher_better = found.objective or (None, False)
    leaders = [
        Leader(job.id, job.state, job.stopped_early, figure.last, _parameters_of(job))
        for job in found.leaders[:most]
        if job.results and (figure := job.results.figure(name or ""))
    ]
    failures = [
        Failures(
            count, job.state, job.id, CauseForm(cause.kind, cause.summary, cause.evidence, causes.hint_for(job, cause))
        )
        for count, job, cause in sorted(found.failures.values(), key=lambda each: -each[0])[:most]
    ]
    is_over, lacking = found.states.keys().isdisjoint(LIVE), found.without_objective
    is_alone = found.states.total() == 1
    unnamed = result_forms.title_of(first) if is_alone else result_forms.program_of(first)
    return SweepSummary(
        id=first.sweep,
        user=first.spec.user,
        title=readable(first.task.name) if first.task.name else unnamed,
        comment=first.spec.comment,
        submitted_at=wire.time_of(first.submitted_at),
        finished_at=wire.time_of(found.finished_at) if is_over and found.finished_at else None,
        states=dict(found.states),
        stopped_early=found.stopped_early,
        objective=name,
        higher_is_better=is_higher_better,
        metric_names=list(dict.fromkeys([*first.spec.printed_metrics, *found.metric_names])),
        leaders=leaders,
        failures=failures,
        warnings=[f"Job {lacking.id}: {text}" for text in result_forms.metric_warnings(lacking)] if lacking else [],
    )


@routes.get("/jobs/{id}/environment")
@described("The variables that a job was submitted with, for its owner alone", reply=dict[str, str])
async def environment(request: web.Request) -> web.Response:
    job = path_job(request)
    if job.spec.uid != identity.caller(request).uid:
        raise Forbidden(f"Job {job.id} belongs to {job.spec.user}, and only its owner can see its environment")
    if job.spec.environment is None:
        raise NotFound(f"Job {job.id} was submitted without an environment")
    entries = request.app[SERVICE].store.blob(job.spec.environment).split(b"\0")
    return reply(dict(sorted(readable(entry).partition("=")[::2] for entry in entries if entry)))
