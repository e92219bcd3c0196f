"""What a job writes into the state directory, which everybody needs: its log, and its file of metrics.

The log comes through a pipe, so that it is bounded exactly, and so that a disk that somebody else has filled does not
fail the job. The file of metrics must be a real file, so it is looked at now and then, and cut when it is too large.
"""

import fcntl
import os
import struct
import sys
import termios
import time
from contextlib import suppress

from gflow.machine import limited_log

_MOST_HELD_BYTES = 16 << 20
_LOST = b"\n[gflow: %d bytes of output were lost here, because the disk was full]\n"
_FASTEST_BYTES_PER_SEC = 8 << 30
_SOONEST_SECS, _LATEST_SECS = 0.01, 2.0


def unread(pipe: int) -> bytes:
    """Without waiting for its end, which may never come, since a process outside the job can hold it."""
    return os.read(pipe, struct.unpack("i", fcntl.ioctl(pipe, termios.FIONREAD, bytes(4)))[0])


def _free_bytes(file: int | str) -> int:
    """For ordinary accounts. What is kept for root is the database's."""
    disk = os.statvfs(file)
    return disk.f_bavail * disk.f_frsize if disk.f_blocks else sys.maxsize


class OwnLog:
    def __init__(self, log: int, limit: int | None, owner: int | None) -> None:
        self._log, self._limit = log, limit
        self._held, self._lost = bytearray(), 0
        """What the disk has had no room for."""
        self.pipe, self.input = os.pipe()
        if sys.platform == "linux":
            if owner is not None:  # who may open /dev/stdout
                os.fchown(self.input, owner, -1)
            # As a reader too, the job gets no SIGPIPE if its shepherd is killed, and so can still save.
            writing, self.input = self.input, os.open(f"/proc/self/fd/{self.input}", os.O_RDWR)
            os.close(writing)
        os.set_blocking(self.pipe, False)

    def take_in(self) -> None:
        with suppress(BlockingIOError):
            self.write(unread(self.pipe))

    def write(self, data: bytes) -> None:
        self._held += data
        if (excess := len(self._held) - _MOST_HELD_BYTES) > 0:
            self._lost += excess
            del self._held[:excess]
        if not self._held:
            return
        with suppress(OSError):
            self._limit = self._limit or limited_log.limit_for_disk(self._log)
            limited_log.cut_if_full(self._log, self._limit)
            if _free_bytes(self._log) > len(self._held):
                data, self._held, self._lost = (_LOST % self._lost) * bool(self._lost) + self._held, bytearray(), 0
                limited_log.append(self._log, data, self._limit)


class MetricsFile:
    def __init__(self, path: str, limit: int | None) -> None:
        self._path, self._limit = path, limit
        self.due = time.monotonic() + _SOONEST_SECS

    def look(self, now: float) -> None:
        """It is due again before the fastest writer could have filled the disk."""
        self.due = now + _LATEST_SECS
        with suppress(OSError):
            secs_to_fill = _free_bytes(os.path.dirname(self._path)) / _FASTEST_BYTES_PER_SEC
            self.due = now + min(max(secs_to_fill, _SOONEST_SECS), _LATEST_SECS)
            if os.lstat(self._path).st_size > limited_log.SHORTEST_BEGINNING:
                with open(os.open(self._path, os.O_RDWR | os.O_APPEND | os.O_NOFOLLOW), "rb") as file:
                    self._limit = self._limit or limited_log.limit_for_disk(file.fileno())
                    limited_log.cut_if_full(file.fileno(), self._limit)
