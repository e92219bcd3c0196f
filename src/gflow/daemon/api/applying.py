"""Handing a caller's event to the engine."""

from collections.abc import Callable, Mapping
from zlib import crc32

from aiohttp import web
from msgspec import Struct

from gflow.daemon.api.exchange import BODY, SERVICE, query
from gflow.daemon.jobs.receipts import RequestKey
from gflow.daemon.server import identity
from gflow.model.errors import Invalid
from gflow.model.text.references import format_ids
from gflow.scheduler.events import Event, Outcome

_MAX_KEY_LENGTH = 200


def _request_key(request: web.Request) -> RequestKey | None:
    key = request.headers.get("Idempotency-Key")
    if key is None:
        return None
    if not (0 < len(key) <= _MAX_KEY_LENGTH and key.isascii()):
        raise Invalid(f"An Idempotency-Key has 1 to {_MAX_KEY_LENGTH} ASCII characters")
    fingerprint = crc32(request.raw_path.encode(errors="replace"), crc32(request.get(BODY, b"")))
    return RequestKey(f"{key} {identity.caller(request).uid}", fingerprint)


def earlier_outcome(request: web.Request) -> Outcome | None:
    """For a handler whose own checks would refuse a request that it has already carried out."""
    engine, request_key = request.app[SERVICE].engine, _request_key(request)
    return None if request_key is None else engine.receipts.recall(request_key, engine.queue)


class DryRunQuery(Struct):
    dry_run: bool = False


def is_dry_run(request: web.Request, *said_in_body: bool) -> bool:
    """It can be asked for in the query or in the body. To overlook either would change what should stay as it is."""
    return any(said_in_body) or ("dry_run" in request.query and query(request, DryRunQuery).dry_run)


def refuse_dry_run(request: web.Request, *said_in_body: bool) -> None:
    if is_dry_run(request, *said_in_body):
        raise Invalid("Only a submission or an update can be a dry_run")


async def apply(request: web.Request, event: Event | Callable[[], Event], blobs: Mapping[bytes, bytes] = {}) -> Outcome:
    """What took an administrator's rights is logged, even if the caller has left by then."""

    def record(outcome: Outcome) -> None:
        if outcome.privileged:
            identity.audit(request, f"jobs {format_ids(job.id for job in outcome.done)[:500]}")

    return await request.app[SERVICE].engine.apply(event, blobs, record, _request_key(request))
