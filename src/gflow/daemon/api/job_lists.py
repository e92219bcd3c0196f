"""Sending any number of jobs in constant memory, while the scheduler goes on."""

import time
from collections.abc import Callable

from aiohttp import web

from gflow.daemon.api.exchange import SERVICE, encode, stream
from gflow.daemon.api.schemas.job_forms import job_form
from gflow.daemon.jobs.pacing import paced
from gflow.daemon.server import identity
from gflow.model.access import Actor
from gflow.model.job import Job
from gflow.scheduler.explain.reasons import Explainer
from gflow.store import search

_PAGE = 250
_CHUNK_BYTES = 128 << 10


async def send_jobs(
    request: web.Request,
    wanted: search.Query,
    offset: int = 0,
    limit: int | None = None,
    around: tuple[bytes, bytes] = (b"", b""),
    form: Callable[[Job, Explainer, Actor], object] = job_form,
) -> web.StreamResponse:
    """A JSON array between the two parts of `around`. Each job is as it was when it was sent."""
    service, by = request.app[SERVICE], identity.caller(request)
    engine, response = service.engine, None
    pending, comma = bytearray(around[0] + b"["), b""
    async for page in paced(search.pages(service.store, wanted, _PAGE)):
        ids, offset = page[offset:][:limit], max(0, offset - len(page))
        async for job in paced(engine.each_job(ids)):  # one job can take 100 kB, and milliseconds
            pending += comma + encode(form(job, engine.scheduler.explainer(time.time()), by))
            comma = b","
            if len(pending) > _CHUNK_BYTES:
                response = response if response is not None else await stream(request, "application/json")
                await response.write(bytes(pending))
                pending.clear()
        if limit is not None and not (limit := limit - len(ids)):
            break
    pending += b"]" + around[1]
    if response is None:
        return web.Response(body=pending, content_type="application/json")
    await response.write(pending)
    return response
