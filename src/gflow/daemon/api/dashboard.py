"""Routes that give the dashboard what the others do not. They hold no log text and no environment."""

import socket
import time
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

from gflow import __version__
from gflow.daemon.api import wire
from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, path_job, query, reply
from gflow.daemon.api.job_forms import JobForm, job_form
from gflow.daemon.dashboard import gpu_history, job_pages, sweeps, timeline
from gflow.model.errors import Invalid
from gflow.model.states import LIVE, State, parse_states
from gflow.store import browsing

routes = web.RouteTableDef()

_HISTORY = web.AppKey("gpu_history", gpu_history.GpuHistory)
_Period = Annotated[int, Meta(ge=0, le=31 * 86400)]


class _PageQuery(Struct):
    state: str | None = None
    user: str | None = None
    project: str | None = None
    sweep: wire.U32 | None = None
    search: Annotated[str, Meta(max_length=300)] | None = None
    sort: Literal["queue"] | browsing.Column = "id"
    order: Literal["asc", "desc"] = "asc"
    offset: Annotated[int, Meta(ge=0, le=10_000)] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 50


class _TimelineQuery(Struct):
    back: _Period = 6 * 3600
    ahead: _Period = 6 * 3600


class Summary(Struct):
    now: float
    host: str
    version: str
    running: int
    queued: int
    held: int
    draining: bool
    store_fault: str | None


class GpuReadings(Struct):
    step_secs: int
    gpus: list[gpu_history.Series]


class JobPage(Struct):
    total: int
    total_is_exact: bool
    """If not, there are more."""
    jobs: list[JobForm]


def set_up(app: web.Application) -> None:
    app[_HISTORY] = history = gpu_history.GpuHistory()
    engine = app[SERVICE].engine
    engine.observers.add(lambda step: history.note(engine.books.machine, time.monotonic()))


@routes.get("/dashboard/summary")
@described("The daemon's clock, and how many jobs are live", reply=Summary)
async def summary(request: web.Request) -> web.Response:
    engine = request.app[SERVICE].engine
    running, held = (browsing.count(engine.store, state) for state in (State.RUNNING, State.HOLD))
    return reply(
        Summary(
            now=time.time(),
            host=socket.gethostname(),
            version=__version__,
            running=running,
            queued=len(engine.books.jobs) - running - held,
            held=held,
            draining=engine.books.controls.draining,
            store_fault=engine.store_fault,
        )
    )


@routes.get("/dashboard/gpus")
@described("Each GPU's load and memory over the last half hour", reply=GpuReadings)
async def gpu_readings(request: web.Request) -> web.Response:
    return reply(GpuReadings(gpu_history.STEP_SECS, request.app[_HISTORY].series(time.monotonic())))


@routes.get("/dashboard/timeline")
@described("Runs, reservations and expected starts on each GPU", query=_TimelineQuery, reply=timeline.Timeline)
async def gpu_timeline(request: web.Request) -> web.Response:
    wanted = query(request, _TimelineQuery)
    return reply(await timeline.timeline(request.app[SERVICE].engine, time.time(), wanted.back, wanted.ahead))


@routes.get("/dashboard/jobs")
@described("One page of a filtered and sorted list of jobs, and its length", query=_PageQuery, reply=JobPage)
async def job_page(request: web.Request) -> web.Response:
    engine, wanted = request.app[SERVICE].engine, query(request, _PageQuery)
    states = parse_states(wanted.state) if wanted.state else LIVE if wanted.sort == "queue" else tuple(State)
    filters = browsing.Filter(
        states=states, user=wanted.user, project=wanted.project, sweep=wanted.sweep, text=wanted.search
    )
    needed = wanted.offset + wanted.limit
    if wanted.sort != "queue":
        head = await job_pages.by_column(engine, filters, wanted.sort, wanted.order == "desc", needed)
    elif wanted.order == "asc" and set(states) <= set(LIVE):
        head = await job_pages.in_queue_order(engine, filters, needed)
    else:
        raise Invalid("The order of the queue is only for jobs that have not ended, and cannot be reversed")
    explainer = engine.scheduler.explainer(time.time())
    jobs = [job_form(job, explainer) for job in engine.jobs(head.ids[wanted.offset :])]
    return reply(JobPage(head.total, head.total_is_exact, jobs))


@routes.get("/dashboard/sweeps/{id}")
@described("The outcomes of the sweep that a job belongs to, by parameter", reply=sweeps.Sweep)
async def sweep_outcomes(request: web.Request) -> web.Response:
    return reply(await sweeps.sweep(request.app[SERVICE].store, path_job(request).sweep))
