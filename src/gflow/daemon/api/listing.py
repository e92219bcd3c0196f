"""Routes that read jobs."""

import asyncio
import time
from collections.abc import Iterator
from itertools import chain, islice
from typing import Annotated
from uuid import UUID

from aiohttp import web
from msgspec import Meta, Struct

from gflow.daemon import narrative, selection
from gflow.daemon.api import wire
from gflow.daemon.api.exchange import SERVICE, encode, path_id, path_job, query, reply, stream
from gflow.daemon.api.job_forms import JobForm, job_form
from gflow.daemon.engine import Engine
from gflow.model.errors import Invalid
from gflow.model.states import WAITING, State, parse_states
from gflow.store import search

routes = web.RouteTableDef()

_PAGE = 500
_Count = Annotated[int, Meta(ge=0, le=2**62)]


class _ListQuery(Struct):
    state: str | None = None
    user: str | None = None
    created_after: Annotated[int, Meta(ge=-(2**62), le=2**62)] | None = None
    order: str = "asc"
    offset: _Count = 0
    limit: _Count | None = None
    id: str | None = None
    caller: str = "unknown"
    project: str | None = None
    name: str | None = None
    group: UUID | None = None


class _ShorthandQuery(Struct):
    username: str
    shorthand: str


def _words(text: str | None) -> list[str]:
    return [word.strip() for word in (text or "").split(",") if word.strip()]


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


def _forms(engine: Engine, ids: Iterator[int], states: list[State]) -> tuple[list[JobForm], bool]:
    """The next page, and whether more may follow."""
    page = list(islice(ids, _PAGE))
    explainer = engine.scheduler.explainer(time.time())
    jobs = (job for job in map(engine.job, page) if job is not None and (not states or job.state in states))
    return [job_form(job, explainer) for job in jobs], len(page) == _PAGE


@routes.get("/jobs")
async def list_jobs(request: web.Request) -> web.StreamResponse:
    service, wanted = request.app[SERVICE], query(request, _ListQuery)
    states = _states(wanted.state)
    filters = search.Query(
        states=states,
        users=_words(wanted.user),
        project=wanted.project,
        group=str(wanted.group) if wanted.group else None,
        names=_words(wanted.name),
        ids=None if wanted.id is None else selection.select(service.store, wanted.id, wanted.caller, replaced_too=True),
        created_after=wanted.created_after,
        descending=wanted.order.lower() == "desc",
    )
    end = None if wanted.limit is None else wanted.offset + wanted.limit
    pages = search.pages(service.store, filters, min(_PAGE, end or _PAGE))
    ids = islice(chain.from_iterable(pages), wanted.offset, end)
    forms, more = _forms(service.engine, ids, states)
    if not more:
        return reply(forms)
    response = await stream(request, "application/json")
    opening = b"["
    while True:
        if forms:
            await response.write(opening + encode(forms)[1:-1])
            opening = b","
        if not more:
            await response.write(b"[]" if opening == b"[" else b"]")
            return response
        await asyncio.sleep(0)  # a long list must not stall the scheduler
        forms, more = _forms(service.engine, ids, states)


@routes.get("/jobs/resolve-dependency")
async def resolve_shorthand(request: web.Request) -> web.Response:
    wanted = query(request, _ShorthandQuery)
    try:
        if wanted.shorthand.strip().startswith("@") and "," not in wanted.shorthand:
            return reply(
                {"job_id": int(selection.pinned(request.app[SERVICE].store, wanted.shorthand, wanted.username))}
            )
    except Invalid:
        pass
    raise Invalid(f"Cannot resolve dependency '{wanted.shorthand}' for user '{wanted.username}'")


@routes.get("/jobs/{id}")
async def get_job(request: web.Request) -> web.Response:
    engine = request.app[SERVICE].engine
    job = engine.job(path_id(request))
    return reply(job_form(job, engine.scheduler.explainer(time.time()))) if job else web.Response(status=404)


@routes.get("/jobs/{id}/why")
async def why(request: web.Request) -> web.Response:
    engine, job = request.app[SERVICE].engine, path_job(request)
    explainer = engine.scheduler.explainer(time.time())
    wait = explainer.wait(job) if job.state in WAITING else None
    start = explainer.estimated_start(job)
    return reply(
        {
            "job_id": job.id,
            "state": job.state,
            "text": narrative.why(job, explainer, len(engine.books.ready)),
            "waiting_for": wait and wait.rule,
            "remedy": wait and wait.remedy,
            "position": explainer.position(job),
            "estimated_start": None if start is None else wire.time_of(start),
        }
    )
