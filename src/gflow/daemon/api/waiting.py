"""The route that lasts until jobs have ended."""

import time

from aiohttp import web
from msgspec import Struct

from gflow.daemon import selection
from gflow.daemon.api import identity
from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, encode, query, stream
from gflow.daemon.api.job_forms import JobForm, job_form
from gflow.daemon.waiting import Vigil
from gflow.model.states import State

routes = web.RouteTableDef()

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
    vigil = Vigil(engine, selection.select(service.store, ids, wanted.user))
    with vigil.watching():
        response = await stream(request, "application/x-ndjson")
        while True:
            running = sum(job_id in vigil.live for job_id in engine.books.tenants)
            done, failure = not vigil.live, vigil.first_failure
            failed = None if failure is None else job_form(failure, engine.scheduler.explainer(time.time()))
            progress = Progress(ids, done, len(vigil.live) - running, running, vigil.ended, failed)
            await response.write(encode(progress) + b"\n")
            if done:
                return response
            await vigil.wait(_PROGRESS_EVERY_SECS)
