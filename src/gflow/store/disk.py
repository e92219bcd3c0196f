"""The database's dealings with its disk: syncing, and keeping room for itself."""

import ctypes
import os
import sys
from contextlib import suppress

MOST_RESERVED_BYTES = 16 << 20
_KEEP_SIZE = 1


def sync(path: str) -> None:
    """Makes a file's content, or a directory's entries, survive a power failure."""
    descriptor = os.open(path, os.O_RDONLY)
    try:
        os.fsync(descriptor)
    finally:
        os.close(descriptor)


class Reserve:
    """Room past the ends of the database and its log, so that jobs can be cancelled and pruned on a full disk.

    The blocks belong to the two files. A spare file would not do: once it was removed, whoever had filled the disk
    would take its room. File systems that copy on write, such as ZFS, cannot promise blocks in advance.
    """

    def __init__(self, path: str) -> None:
        self._log_path = f"{path}-wal"
        self._database, self._log = (os.open(name, os.O_RDWR) for name in (path, self._log_path))
        disk = os.fstatvfs(self._database)
        self.size = min(MOST_RESERVED_BYTES, disk.f_blocks * disk.f_frsize // 16)
        self._reaches = 0
        """How far the database can grow."""
        self.renew()

    def close(self) -> None:
        """Only after the connection, since closing any descriptor of the database drops its lock."""
        os.close(self._database)
        os.close(self._log)
        # SQLite has removed its log. An empty one keeps the room for the next daemon.
        with suppress(OSError), open(os.open(self._log_path, os.O_WRONLY | os.O_CREAT | os.O_EXCL, 0o600), "wb") as log:
            _allocate(log.fileno(), 0, self.size)

    def renew(self) -> None:
        end = os.fstat(self._database).st_size
        if _allocate(self._log, 0, self.size) and _allocate(self._database, end, self.size):
            self._reaches = end + self.size

    def renew_if_used(self) -> None:
        if os.fstat(self._database).st_size + self.size != self._reaches:
            self.renew()

    def has_room_for(self, size: int) -> bool:
        """Whether the database could grow by that much, and keep half its reserve."""
        disk, left = os.fstatvfs(self._database), max(0, self._reaches - os.fstat(self._database).st_size)
        return not disk.f_blocks or size <= disk.f_bavail * disk.f_frsize + left - self.size // 2


def _allocate(descriptor: int, offset: int, size: int) -> bool:
    span = map(ctypes.c_int64, (offset, size))
    return sys.platform == "linux" and not ctypes.CDLL(None).fallocate(descriptor, _KEEP_SIZE, *span)
