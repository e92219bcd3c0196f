"""Reading parts of a log that may be gigabytes long."""

import asyncio
import os
import stat
from typing import TYPE_CHECKING, Self

from gflow.model.job import Job

if TYPE_CHECKING:
    from gflow.daemon.service import Service

_CHUNK = 1 << 18


class LogFile:
    def __init__(self, path: bytes, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    @classmethod
    def open(cls, path: bytes) -> Self | None:
        try:
            descriptor = os.open(path, os.O_RDONLY | os.O_NONBLOCK | os.O_NOCTTY)
        except OSError:
            return None
        if stat.S_ISREG(os.fstat(descriptor).st_mode):
            return cls(path, descriptor)
        os.close(descriptor)
        return None

    def __enter__(self) -> Self:
        return self

    def __exit__(self, *exception: object) -> None:
        os.close(self._descriptor)

    def size(self) -> int:
        return os.fstat(self._descriptor).st_size

    def read(self, offset: int, max_lines: int | None = None) -> bytes:
        data = os.pread(self._descriptor, _CHUNK, offset)
        if max_lines is not None and data.count(b"\n") >= max_lines:
            return data[: len(data) - len(data.split(b"\n", max_lines)[-1])]
        return data

    def start_of_last(self, lines: int) -> int:
        size = self.size()
        end = size - 1  # a final line end closes the last line and begins none
        while end > 0 and lines:
            start = max(0, end - _CHUNK)
            data = os.pread(self._descriptor, end - start, start)
            if data.count(b"\n") >= lines:
                return start + len(data.rsplit(b"\n", lines)[0]) + 1
            lines -= data.count(b"\n")
            end = start
        return 0 if lines else size

    def excerpt(self, lines: int, max_bytes: int) -> tuple[int, bool, bytes]:
        """The file's size, whether anything was cut, and its end, cut as gflow does."""
        size = self.size()
        start = max(0, size - max_bytes)
        data = os.pread(self._descriptor, size - start, start)
        if start and b"\n" in data:
            data = data.partition(b"\n")[2]
        all_lines = data.removesuffix(b"\n").split(b"\n")
        if len(all_lines) > lines:
            return size, True, b"\n".join(all_lines[-lines:])
        return size, start > 0, data


async def open_log(service: "Service", job: Job | None) -> LogFile | None:
    """A file of that name is not the job's log until the job has started."""
    path = service.engine.backend.log_path(job) if job is not None and job.run else None
    return None if path is None else await asyncio.to_thread(LogFile.open, path)
