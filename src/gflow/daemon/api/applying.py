"""Handing a caller's event to the engine."""

from collections.abc import Callable, Mapping

from aiohttp import web

from gflow.daemon.api import identity
from gflow.daemon.api.exchange import SERVICE
from gflow.model.references import format_ids
from gflow.scheduler.events import Event, Outcome


async def apply(request: web.Request, event: Event | Callable[[], Event], blobs: Mapping[bytes, bytes] = {}) -> Outcome:
    """What took an administrator's rights is logged, even if the caller has left by then."""

    def record(outcome: Outcome) -> None:
        if outcome.privileged:
            identity.audit(request, f"jobs {format_ids(job.id for job in outcome.done)[:500]}")

    return await request.app[SERVICE].engine.apply(event, blobs, record)
