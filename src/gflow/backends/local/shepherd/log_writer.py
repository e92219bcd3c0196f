"""The process between a job and its `--output` and `--error` files, which keeps them within `limits.max_log_size`.

It is not the shepherd, which a slow disk must not delay. Nor is it a descendant, so it outlasts the signals that end
the job and saves its last words. Under root it keeps the ids with which it was made: the owner's rights and disk
quota, and root's real uid, so that the owner cannot signal it.
"""

import fcntl
import os
import select
import signal
import socket
import stat
from contextlib import suppress

from gflow.backends.local.shepherd import descendants
from gflow.backends.local.shepherd.program import CannotStart
from gflow.backends.local.shepherd.state_files import unread
from gflow.machine import limited_log

_MOST_DESCRIPTORS = 1024  # all that `select` takes


def can_be_limited(log: int) -> bool:
    """Not a device or a FIFO, nor a file that may only be written."""
    return stat.S_ISREG(os.fstat(log).st_mode) and fcntl.fcntl(log, fcntl.F_GETFL) & os.O_ACCMODE == os.O_RDWR


class LogWriter:
    def __init__(self, logs: list[int], limit: int) -> None:
        try:
            self._control, theirs = socket.socketpair()
            pipes = {log: os.pipe() for log in logs}
            by_pipe = {reading: log for log, (reading, _) in pipes.items()}
            descendants.start_outside(b"gflow-log", lambda: _serve(theirs.fileno(), by_pipe, limit))
        except OSError as error:
            raise CannotStart(f"cannot start the process that writes its log: {error.strerror}") from None
        theirs.close()
        for reading in by_pipe:
            os.close(reading)
        self.inputs = {log: writing for log, (_, writing) in pipes.items()}
        """For each log, what the job writes to in its place."""

    def finish(self) -> None:
        """Returns once all that the job wrote is in its logs."""
        with self._control, suppress(OSError):
            self._control.send(b"f")
            self._control.recv(1)


def _serve(control: int, logs: dict[int, int], limit: int) -> None:
    """`logs` are by their pipes. If the shepherd is killed, it goes on until the job has gone too."""
    signal.set_wakeup_fd(-1)
    kept = sorted((2, control, *logs, *logs.values()))
    for low, high in zip(kept, (*kept[1:], _MOST_DESCRIPTORS), strict=True):
        os.closerange(low + 1, high)
    watched = [control, *logs]
    while watched:
        for ready in select.select(watched, (), ())[0]:
            if not (data := os.read(ready, limited_log.MOST_AT_ONCE)):
                watched.remove(ready)
            elif ready != control:
                _write(logs[ready], data, limit)
            else:
                for pipe, log in logs.items():
                    _write(log, unread(pipe), limit)
                return


def _write(log: int, data: bytes, limit: int) -> None:
    with suppress(OSError):  # a full disk loses output, and must not stop the job
        limited_log.append(log, data, limit)
