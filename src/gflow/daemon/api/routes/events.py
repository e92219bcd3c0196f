"""The route that tells of changes as they are committed, as server-sent events."""

import asyncio
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from itertools import islice

from aiohttp import web

from gflow.daemon.api.description import described
from gflow.daemon.api.exchange import SERVICE, encode, stream
from gflow.daemon.api.feed import Reader
from gflow.daemon.api.schemas.event_forms import EventForm, event_forms
from gflow.daemon.engine import Engine, Step
from gflow.scheduler.explain import availability

routes = web.RouteTableDef()

_KEEP_ALIVE_SECS = 15
_FRAMES_IN_A_CHUNK = 1000


class _Audience:
    """Listens to the engine only while someone listens to it."""

    def __init__(self, engine: Engine) -> None:
        self._engine = engine
        self._readers: set[Reader] = set()
        self._available: dict[int, bool] = {}

    @contextmanager
    def joined(self, disconnect: Callable[[], None]) -> Iterator[Reader]:
        if not self._readers:
            self._available = availability.availability(self._engine.queue)
            self._engine.observers.add(self._observe)
        self._readers.add(reader := Reader(disconnect))
        try:
            yield reader
        finally:
            self._readers.remove(reader)
            if not self._readers:
                self._engine.observers.remove(self._observe)

    async def dismiss(self, app: web.Application) -> None:
        for reader in self._readers:
            reader.close()

    def _observe(self, step: Step) -> None:
        before, self._available = self._available, availability.availability(self._engine.queue)
        frames = map(_frame, event_forms(step, before, self._available))
        if chunks := list(iter(lambda: b"".join(islice(frames, _FRAMES_IN_A_CHUNK)), b"")):
            for reader in self._readers:
                reader.offer(chunks)


_AUDIENCE = web.AppKey("audience", _Audience)


def _frame(form: EventForm) -> bytes:
    return b"event: %b\ndata: %b\n\n" % (str(form.__struct_config__.tag).encode(), encode(form))


def set_up(app: web.Application) -> None:
    app[_AUDIENCE] = audience = _Audience(app[SERVICE].engine)
    app.on_shutdown.append(audience.dismiss)


@routes.get("/events")
@described("Changes as they happen, without end", reply=EventForm, media="text/event-stream")
async def follow(request: web.Request) -> web.StreamResponse:
    """The stream opens with `connected`, and sends `: keep-alive` after 15 idle seconds. Each frame's data is one line
    of JSON, whose `type` repeats the event's name. Each transition of a job gives exactly one event:

    - `job_submitted` for a new job, a retry or a redo. A retry's comes just before the failed attempt's end.
    - `job_state_changed` between Queued, Hold and Running. Its `cause` is `started`, `held`, `released`, `preempted`,
      `requeued`, or `not_begun` if the launch never happened.
    - `job_completed` for Finished, Failed and Cancelled, once the job's processes are gone; `job_timed_out` for
      Timeout.

    `job_updated` tells of an update, a new group limit or news from a cluster. The others are `job_warning`,
    `gpu_availability_changed`, `manual_gpu_override_changed`, `reservation_created` and `reservation_cancelled`.
    """

    def disconnect() -> None:
        if request.transport is not None:
            request.transport.abort()

    with request.app[_AUDIENCE].joined(disconnect) as reader:
        response = await stream(request, "text/event-stream", {"Cache-Control": "no-cache"})
        chunk: bytes | None = b"event: connected\ndata: {}\n\n"
        while not reader.is_closed:
            await response.write(chunk or b": keep-alive\n\n")
            await asyncio.sleep(0)  # a write to a fast reader never waits
            chunk = await reader.take(_KEEP_ALIVE_SECS)
    return response
