"""The route that lasts until jobs have ended."""

import time

from aiohttp import web
from msgspec import Struct

from gflow.daemon import selection
from gflow.daemon.api.exchange import SERVICE, encode, query, stream
from gflow.daemon.api.job_forms import job_form
from gflow.daemon.waiting import Vigil

routes = web.RouteTableDef()

_PROGRESS_EVERY_SECS = 0.5


class _WaitQuery(Struct):
    ids: str
    user: str = "unknown"


@routes.get("/jobs/wait")
async def wait(request: web.Request) -> web.StreamResponse:
    service, wanted = request.app[SERVICE], query(request, _WaitQuery)
    engine = service.engine
    ids = selection.pinned(service.store, wanted.ids, wanted.user)
    vigil = Vigil(engine, selection.select(service.store, ids, wanted.user))
    with vigil.watching():
        response = await stream(request, "application/x-ndjson")
        while True:
            running = sum(job_id in vigil.live for job_id in engine.books.tenants)
            done, failure = not vigil.live, vigil.first_failure
            progress = {
                "ids": ids,
                "done": done,
                "waiting": len(vigil.live) - running,
                "running": running,
                "ended": vigil.ended,
                "first_failure": failure and job_form(failure, engine.scheduler.explainer(time.time())),
            }
            await response.write(encode(progress) + b"\n")
            if done:
                return response
            await vigil.wait(_PROGRESS_EVERY_SECS)
