"""The lock file by which gflow's own `gflowd status`, `up` and `down` find a daemon.

Holding it keeps a stray `gflowd up` of gflow from starting a second scheduler on the old state.
"""

import fcntl
import json
import os
from contextlib import suppress

from gflow.machine.host import start_time


def path() -> str:
    base = os.environ.get("XDG_RUNTIME_DIR") or os.environ.get("XDG_CACHE_HOME") or os.path.expanduser("~/.cache")
    return os.path.join(base, "gflow", "gflowd.lock")


def hold_if_free() -> None:
    """There is one for each account and not for each state directory, so not getting it is no error."""
    with suppress(OSError):
        os.makedirs(os.path.dirname(path()), mode=0o700, exist_ok=True)
        descriptor = os.open(path(), os.O_RDWR | os.O_CREAT, 0o600)
        fcntl.flock(descriptor, fcntl.LOCK_EX | fcntl.LOCK_NB)
        os.ftruncate(descriptor, 0)
        identity = {"pid": os.getpid(), "pgid": os.getpgrp(), "start_time": start_time(os.getpid())}
        os.write(descriptor, json.dumps(identity).encode())
