"""The dashboard's files, and routes that give it what the others do not. They hold no environment."""

import socket
import time
from functools import cache
from pathlib import Path
from typing import Annotated, Literal

from aiohttp import web
from msgspec import Meta, Struct

import gflow
from gflow import __version__
from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, path_job, query, reply
from gflow.daemon.api.schemas import wire
from gflow.daemon.api.schemas.job_forms import JobForm, job_form
from gflow.daemon.dashboard import gpu_history, job_pages, sweeps, timeline
from gflow.daemon.server import identity
from gflow.model.errors import Invalid, NotFound
from gflow.model.states import LIVE, State, parse_states
from gflow.scheduler.explain.drain_notice import drain_notice
from gflow.scheduler.handlers import rights
from gflow.store import dashboard_queries

routes = web.RouteTableDef()

_HISTORY = web.AppKey("gpu_history", gpu_history.GpuHistory)
_Period = Annotated[int, Meta(ge=0, le=31 * 86400)]


class _PageQuery(Struct):
    state: str | None = None
    user: str | None = None
    project: str | None = None
    sweep: wire.U32 | None = None
    search: Annotated[str, Meta(max_length=300)] | None = None
    sort: Literal["queue"] | dashboard_queries.Column = "id"
    order: Literal["asc", "desc"] = "asc"
    offset: Annotated[int, Meta(ge=0, le=10_000)] = 0
    limit: Annotated[int, Meta(ge=1, le=200)] = 50


class _TimelineQuery(Struct):
    back: _Period = 6 * 3600
    ahead: _Period = 6 * 3600


class _SweepQuery(Struct):
    metric: wire.Name | None = None


class Summary(Struct):
    now: float
    host: str
    version: str
    running: int
    queued: int
    held: int
    draining: bool
    drain_notice: str | None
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
    engine.observers.add(lambda step: history.note(engine.queue.machine, time.monotonic()))


@routes.get("/dashboard/summary")
@described("The daemon's clock, and how many jobs are live", reply=Summary)
async def summary(request: web.Request) -> web.Response:
    engine = request.app[SERVICE].engine
    running, held = (dashboard_queries.count(engine.store, state) for state in (State.RUNNING, State.HOLD))
    return reply(
        Summary(
            now=time.time(),
            host=socket.gethostname(),
            version=__version__,
            running=running,
            queued=len(engine.queue.jobs) - running - held,
            held=held,
            draining=engine.queue.controls.draining,
            drain_notice=drain_notice(engine.queue.controls, time.time()),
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
    filters = dashboard_queries.PageFilter(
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
    jobs = [job_form(job, explainer, identity.caller(request)) for job in engine.jobs(head.ids[wanted.offset :])]
    return reply(JobPage(head.total, head.total_is_exact, jobs))


@routes.get("/dashboard/sweeps/{id}")
@described("The outcomes of the sweep that a job belongs to, by parameter", query=_SweepQuery, reply=sweeps.Sweep)
async def sweep_outcomes(request: web.Request) -> web.Response:
    job, metric = path_job(request), query(request, _SweepQuery).metric
    metric = metric if rights.may_read_log(job, identity.caller(request)) else None
    return reply(await sweeps.sweep(request.app[SERVICE].store, job.sweep, metric))


_ROOT = Path(gflow.__file__).with_name("web")
_TYPES = {".html": "text/html", ".js": "text/javascript", ".css": "text/css", ".svg": "image/svg+xml"}
_POLICY = (
    "default-src 'none'",
    *(f"{kind}-src 'self'" for kind in ("script", "style", "img", "connect")),
    *(f"{directive} 'none'" for directive in ("base-uri", "form-action", "frame-ancestors", "trusted-types")),
    "require-trusted-types-for 'script'",  # the browser itself then refuses to read any string as HTML
)
_HEADERS = {
    "Content-Security-Policy": "; ".join(_POLICY),
    "X-Frame-Options": "DENY",
    "Cross-Origin-Opener-Policy": "same-origin",
    "Cross-Origin-Resource-Policy": "same-origin",
    "Referrer-Policy": "same-origin",
    "Cache-Control": "no-cache",
}


@cache
def _files() -> dict[str, Path]:
    """A request chooses among these, and never becomes a path."""
    return {path.relative_to(_ROOT).as_posix(): path for path in _ROOT.rglob("*") if path.suffix in _TYPES}


@routes.get("/ui")
@routes.get("/ui/{path:.*}")
@described("The dashboard: its files under static/, and its page at every other path", media="*/*")
async def dashboard_file(request: web.Request) -> web.FileResponse:
    folder, _, name = request.match_info.get("path", "").partition("/")
    file = _files().get(name if folder == "static" else "index.html")
    if file is None:
        raise NotFound(f"The dashboard has no file {name!a}")
    return web.FileResponse(file, headers={"Content-Type": f"{_TYPES[file.suffix]}; charset=utf-8", **_HEADERS})
