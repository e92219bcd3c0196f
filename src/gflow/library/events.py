"""The daemon's event stream, read by a thread of its own and opened again whenever it breaks."""

import json
import socket
import threading
from collections.abc import Callable, Iterator
from contextlib import suppress
from typing import Any

from gflow.client.http import Connection
from gflow.client.transport import Transport, reconnecting

_SILENCE_SECS = 60  # the daemon sends a keep-alive four times in this time
_LONGEST_PAUSE_SECS = 1.0


class EventStream:
    """Tells of each event by its name. `connected` means that events before it may have been missed.

    Two names are its own: `away` after each failed try, and `refused`, with an `error`, if waiting will not help.
    """

    def __init__(self, transport: Transport, tell: Callable[[str, dict[str, Any]], None]) -> None:
        self._transport, self._tell = transport, tell
        self._closed = threading.Event()
        self._lock = threading.Lock()
        self._connection: Connection | None = None
        self._thread = threading.Thread(target=self._run, name="gflow-events", daemon=True)
        self._thread.start()

    def close(self) -> None:
        with self._lock:
            self._closed.set()
            if self._connection is not None:
                with suppress(OSError):
                    self._connection.socket.shutdown(socket.SHUT_RDWR)
        self._thread.join(_LONGEST_PAUSE_SECS)

    def _run(self) -> None:
        while not self._closed.is_set():
            try:
                for event in reconnecting(self._events, lambda _: not self._closed.is_set()):
                    self._tell(*event or ("away", {}))
            except Exception as error:
                if not self._closed.is_set():
                    self._tell("refused", {"error": error})
                    self._closed.wait(_LONGEST_PAUSE_SECS)

    def _events(self) -> Iterator[tuple[str, dict[str, Any]]]:
        with self._transport.connect() as connection:
            with self._lock:
                if self._closed.is_set():
                    return
                self._connection = connection
            try:
                connection.socket.settimeout(_SILENCE_SECS)
                self._transport.begin(connection, "GET", "/events")
                pending = b""
                for chunk in connection.chunks():
                    *frames, pending = (pending + chunk).split(b"\n\n")
                    for frame in frames:
                        name, _, data = frame.partition(b"\ndata: ")
                        if name.startswith(b"event: "):
                            yield name.removeprefix(b"event: ").decode(), json.loads(data)
                raise ConnectionError("the daemon is stopping")
            except OSError as error:
                raise self._transport.lost(error) from None
            finally:
                with self._lock:
                    self._connection = None
