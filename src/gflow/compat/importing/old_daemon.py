"""Whether gflow's daemon still works on a data directory. It takes no lock on its state, so this goes by signs."""

import fcntl
import http.client
import json
import os
from collections.abc import Iterator
from contextlib import closing, suppress

import psutil

from gflow.compat import gflow_lock
from gflow.model.errors import Conflict

_COMMANDS = {"up", "down", "start", "stop", "restart", "reload", "status", "init", "service", "completion", "import"}
_PATIENCE_SECS = 2


def find(directory: str, address: tuple[str, int] | None) -> int | None:
    """Its pid. With `address`, whatever answers there is asked too."""
    return next(_daemons(directory, address), None)


def refuse_if_running(directory: str, address: tuple[str, int] | None) -> None:
    if (pid := find(directory, address)) is not None:
        raise Conflict(
            f"gflow's daemon (PID {pid}) still runs on {directory}, so nothing was imported; end it with"
            f" `kill -USR2 {pid}`, which saves its state and spares its jobs, and try again"
        )


def _daemons(directory: str, address: tuple[str, int] | None) -> Iterator[int]:
    for process in psutil.process_iter():
        with suppress(psutil.Error):
            if _is_stock_daemon(process.cmdline()) and _works_on(process, directory):
                yield process.pid
    # One that the process table does not show, as from inside a container, cannot be matched to its directory.
    for pid in (_lock_holder(), address and _answering(*address)):
        if isinstance(pid, int) and not psutil.pid_exists(pid):
            yield pid


def _is_stock_daemon(words: list[str]) -> bool:
    """Ours is a Python program, and so has another first word."""
    is_gflowd = [os.path.basename(word) for word in words[:1]] == ["gflowd"] or words[1:3] == ["__multicall", "gflowd"]
    return is_gflowd and _COMMANDS.isdisjoint(words[1:])


def _works_on(process: psutil.Process, directory: str) -> bool:
    try:
        variables = process.environ()
    except psutil.AccessDenied:
        return process.uids().real == os.stat(directory).st_uid
    base = variables.get("XDG_DATA_HOME", "")
    if not os.path.isabs(base):
        home = variables.get("HOME") or os.path.expanduser(f"~{process.username()}")
        base = os.path.join(home, "Library/Application Support" if psutil.MACOS else ".local/share")
    return os.path.realpath(os.path.join(base, "gflow")) == os.path.realpath(directory)


def _lock_holder() -> object:
    with suppress(OSError, ValueError, LookupError, TypeError), open(gflow_lock.path(), "rb") as file:
        try:
            fcntl.flock(file, fcntl.LOCK_SH | fcntl.LOCK_NB)
        except BlockingIOError:
            return json.load(file)["pid"]
    return None


def _answering(host: str, port: int) -> object:
    with (
        suppress(OSError, ValueError, LookupError, TypeError, http.client.HTTPException),
        closing(http.client.HTTPConnection(host, port, timeout=_PATIENCE_SECS)) as connection,
    ):
        connection.request("GET", "/health")
        return json.loads(connection.getresponse().read(4096))["pid"]
    return None
