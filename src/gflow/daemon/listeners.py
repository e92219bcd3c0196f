"""The sockets that the daemon answers on."""

import errno
import glob
import os
import socket

from gflow import sockets
from gflow.config.paths import StateDir
from gflow.model.errors import Unavailable

BACKLOG = 1024


def open_listeners(state: StateDir, host: str, port: int) -> list[socket.socket]:
    """Callers can connect from now on, and wait in the backlog until the daemon is ready. Needs the lock."""
    listeners = []
    for address in ("127.0.0.1", "::1") if host.lower() == "localhost" else (host.strip("[]"),):
        try:
            family = socket.AF_INET6 if ":" in address else socket.AF_INET
            listeners.append(socket.create_server((address, port), family=family, backlog=BACKLOG))
        except OSError as error:
            if error.errno == errno.EADDRINUSE:
                raise Unavailable(
                    f"Port {port} is in use; if by gflow's own daemon, end that with kill -USR2, which spares its jobs"
                    " as `gflowd down` may not; otherwise set another daemon.port in gflow.toml"
                ) from None
            if not listeners:  # a machine without IPv6 is fine
                raise Unavailable(f"Cannot listen on {address} port {port}: {os.strerror(error.errno or 0)}") from None
    remove_sockets(state)
    listeners.append(sockets.listen_unix(state.socket(port), BACKLOG))
    return listeners


def remove_sockets(state: StateDir) -> None:
    for path in glob.glob(os.path.join(glob.escape(state.root), "gflowd-*.sock")):
        os.unlink(path)
