"""Routes that read jobs, or wait for them to end."""

import time
from collections.abc import Callable
from uuid import UUID

from aiohttp import web
from msgspec import Struct

from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, encode, path_id, path_job, query, reply, stream
from gflow.daemon.api.job_lists import send_jobs
from gflow.daemon.api.schemas import wire
from gflow.daemon.api.schemas.job_forms import BriefForm, JobForm, brief_form, job_form
from gflow.daemon.jobs import selection
from gflow.daemon.jobs.waiting import JobWaiter
from gflow.daemon.server import identity
from gflow.model.errors import Invalid
from gflow.model.job import Job
from gflow.model.states import WAITING, State, parse_states
from gflow.scheduler.explain import sentences
from gflow.scheduler.explain.reasons import Explainer
from gflow.store import search

routes = web.RouteTableDef()

_MOST_WORDS = 1000


class _ListQuery(Struct):
    state: str | None = None
    user: str | None = None
    created_after: wire.AnySeconds | None = None
    ended_after: wire.AnySeconds | None = None
    order: str = "asc"
    offset: wire.Count = 0
    limit: wire.Count | None = None
    cursor: wire.U32 | None = None
    id: str | None = None
    caller: str = "unknown"
    project: str | None = None
    name: str | None = None
    group: UUID | None = None


class _ShorthandQuery(Struct):
    username: str
    shorthand: str


class Resolved(Struct):
    job_id: int


class Why(Struct):
    job_id: int
    state: State
    text: str
    waiting_for: str | None
    remedy: str | None
    position: int | None
    estimated_start: wire.Time | None


def _words(text: str | None) -> list[str]:
    words = list(dict.fromkeys(word.strip() for word in (text or "").split(",") if word.strip()))
    if len(words) > _MOST_WORDS:
        raise web.HTTPBadRequest(text=f"Failed to deserialize query string: a list takes {_MOST_WORDS} names at most")
    return words


def _states(text: str | None) -> list[State]:
    """As in gflow, words that name no state are skipped; but if that leaves none, it is a mistake."""
    states: list[State] = []
    mistakes = []
    for word in _words(text):
        try:
            states += parse_states(word)
        except Invalid as error:
            mistakes.append(error)
    if mistakes and not states:
        raise web.HTTPBadRequest(text=f"Failed to deserialize query string: {mistakes[0]}")
    return list(dict.fromkeys(states))


@routes.get("/jobs")
@described("List jobs", query=_ListQuery, reply=list[JobForm])
async def list_jobs(request: web.Request) -> web.StreamResponse:
    return await _list(request, job_form)


@routes.get("/jobs/brief")
@described("List jobs, with a few fields of each", query=_ListQuery, reply=list[BriefForm])
async def list_briefly(request: web.Request) -> web.StreamResponse:
    return await _list(request, brief_form)


async def _list(request: web.Request, form: Callable[[Job, Explainer], object]) -> web.StreamResponse:
    service, wanted = request.app[SERVICE], query(request, _ListQuery)
    wanted.caller = identity.counted_name(request, wanted.caller)
    filters = search.Query(
        states=_states(wanted.state),
        users=_words(wanted.user),
        project=wanted.project,
        group=str(wanted.group) if wanted.group else None,
        names=_words(wanted.name),
        ids=None if wanted.id is None else selection.select(service.store, wanted.id, wanted.caller, replaced_too=True),
        created_after=wanted.created_after,
        ended_after=wanted.ended_after,
        descending=wanted.order.lower() == "desc",
        cursor=wanted.cursor,
    )
    return await send_jobs(request, filters, wanted.offset, wanted.limit, form=form)


@routes.get("/jobs/resolve-dependency")
@described("The id that @ or @~N means for a user", query=_ShorthandQuery, reply=Resolved)
async def resolve_shorthand(request: web.Request) -> web.Response:
    wanted = query(request, _ShorthandQuery)
    try:
        if wanted.shorthand.strip().startswith("@") and "," not in wanted.shorthand:
            return reply(Resolved(int(selection.pinned(request.app[SERVICE].store, wanted.shorthand, wanted.username))))
    except Invalid:
        pass
    raise Invalid(f"Cannot resolve dependency '{wanted.shorthand}' for user '{wanted.username}'")


@routes.get("/jobs/{id}")
@described("One job", reply=JobForm, empty_404=True)
async def get_job(request: web.Request) -> web.Response:
    engine = request.app[SERVICE].engine
    job = engine.job(path_id(request))
    return reply(job_form(job, engine.scheduler.explainer(time.time()))) if job else web.Response(status=404)


@routes.get("/jobs/{id}/why")
@described("Why a job waits, or how it ended", reply=Why)
async def why(request: web.Request) -> web.Response:
    engine, job = request.app[SERVICE].engine, path_job(request)
    explainer = engine.scheduler.explainer(time.time())
    wait = explainer.wait(job) if job.state in WAITING else None
    start = explainer.estimated_start(job)
    return reply(
        Why(
            job_id=job.id,
            state=job.state,
            text=sentences.why(job, explainer, len(engine.queue.ready)),
            waiting_for=wait.rule if wait else None,
            remedy=wait.remedy if wait else None,
            position=explainer.position(job),
            estimated_start=None if start is None else wire.time_of(start),
        )
    )


_PROGRESS_EVERY_SECS = 0.5


class _WaitQuery(Struct):
    ids: str
    user: str = "unknown"


class Progress(Struct):
    ids: str
    done: bool
    waiting: int
    running: int
    ended: dict[State, int]
    first_failure: JobForm | None


@routes.get("/jobs/wait")
@described("Report progress until jobs have ended", query=_WaitQuery, reply=Progress, media="application/x-ndjson")
async def wait(request: web.Request) -> web.StreamResponse:
    service, wanted = request.app[SERVICE], query(request, _WaitQuery)
    engine, wanted.user = service.engine, identity.counted_name(request, wanted.user)
    ids = selection.pinned(service.store, wanted.ids, wanted.user)
    waiter = JobWaiter(engine, selection.select(service.store, ids, wanted.user))
    with waiter.watching():
        response = await stream(request, "application/x-ndjson")
        while True:
            running = sum(job_id in waiter.live for job_id in engine.queue.allocations)
            done, failure = not waiter.live, waiter.first_failure
            failed = None if failure is None else job_form(failure, engine.scheduler.explainer(time.time()))
            progress = Progress(ids, done, len(waiter.live) - running, running, waiter.ended, failed)
            await response.write(encode(progress) + b"\n")
            if done:
                return response
            await waiter.wait(_PROGRESS_EVERY_SECS)
