"""Finding the daemon, calling it, and turning its refusals into errors."""

from __future__ import annotations

import json
import os
import socket
from collections.abc import Mapping

from gflow import sockets
from gflow.client.http import Connection, target
from gflow.config.paths import StateDir
from gflow.config.sources import Config
from gflow.model import errors

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

_PATIENCE_SECS = 120
_ERRORS: dict[int, type[errors.GflowError]] = {
    kind.status: kind for kind in (errors.Forbidden, errors.NotFound, errors.Conflict, errors.Unavailable)
}


class NoDaemon(errors.Unavailable):
    """Nothing listens, so the request was certainly not sent."""


class ConnectionLost(errors.Unavailable):
    """The request may or may not have been carried out."""


class Transport:
    def __init__(self, config: Config) -> None:
        self.config, self.host, self.port = config, config.host, config.port
        self.address = f"[{self.host}]:{self.port}" if ":" in self.host else f"{self.host}:{self.port}"

    def connect(self) -> Connection:
        try:
            connected = self._connect_unix() or socket.create_connection((self.host, self.port), _PATIENCE_SECS)
        except (OSError, UnicodeError):
            raise NoDaemon(
                f"Could not connect to gflowd server. Is the server running? Nothing answers at {self.address};"
                " start it with gflowd start"
            ) from None
        connected.settimeout(_PATIENCE_SECS)
        return Connection(connected, self.address)

    def _connect_unix(self) -> socket.socket | None:
        try:
            return sockets.connect_unix(StateDir().socket(self.port)) if sockets.is_loopback(self.host) else None
        except OSError:
            return None

    def call(self, method: str, path: str, body: object = None, query: Mapping[str, object] = {}) -> Any:
        with self.connect() as connection:
            return self.call_on(connection, method, target(path, query), body)

    def call_on(self, connection: Connection, method: str, path: str, body: object = None) -> Any:
        try:
            self.begin(connection, method, path, body)
            return json.loads(connection.body() or b"null")
        except OSError as error:
            raise self.lost(error, changes=method != "GET") from None
        except ValueError:
            raise errors.Unavailable(f"What answers at {self.address} is not gflowd; check daemon.port") from None

    def begin(self, connection: Connection, method: str, path: str, body: object = None) -> None:
        """Leaves the connection at the start of a successful reply's body."""
        connection.request(method, path, None if body is None else json.dumps(body).encode())
        if connection.status < 300:
            return
        text = connection.body().decode(errors="replace").strip()
        try:
            text = json.loads(text)["error"]
        except (ValueError, TypeError, KeyError):
            if connection.status in (404, 405) and not text:
                raise errors.NotFound(
                    f"The daemon at {self.address} does not know {method} {path.partition('?')[0]};"
                    " if it is gflow's own or an older one, stop it and run gflowd start"
                ) from None
        fallback = errors.Invalid if connection.status < 500 else errors.GflowError
        raise _ERRORS.get(connection.status, fallback)(text[:2000] or f"The daemon answered {connection.status}")

    def lost(self, error: OSError, changes: bool = False) -> ConnectionLost:
        advice = "look with gqueue whether the request took effect" if changes else "see gflowd status"
        return ConnectionLost(f"No answer from gflowd at {self.address} ({error.strerror or error}); {advice}")

    def is_trusted(self, connection: Connection) -> bool:
        """Whether the daemon is run by this account, by root, or by one that the configuration names."""
        if connection.socket.family != socket.AF_UNIX:
            try:  # until the daemon has accepted the connection, the kernel names nobody
                connection.request("GET", "/")
                connection.body()
            except OSError as error:
                raise self.lost(error) from None
        uid = sockets.peer_uid(connection.socket)
        if uid is None or uid in (0, os.geteuid()):
            return uid is not None
        import pwd

        trusted = self.config.names("client", "trusted_users")
        try:
            return str(uid) in trusted or pwd.getpwuid(uid).pw_name in trusted
        except KeyError:
            return False
