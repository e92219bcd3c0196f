"""Reading parts of a log that may be gigabytes long."""

import asyncio
import os
import stat
from typing import TYPE_CHECKING, Self

from gflow.machine.errands import open_as
from gflow.model.job import Job

if TYPE_CHECKING:
    from gflow.daemon.service import Service

_CHUNK = 1 << 18


class LogFile:
    def __init__(self, path: bytes, descriptor: int) -> None:
        self.path, self._descriptor = path, descriptor

    @classmethod
    def open(cls, path: bytes, owner: int | None = None, is_ours: bool = False) -> Self | None:
        """Blocks. Only a file that the daemon made, and no link in its place, is opened with the daemon's rights."""
        try:
            is_trusted = owner is None or (is_ours and not os.path.islink(path))
            descriptor = open_as(os.geteuid() if is_trusted or owner is None else owner, path)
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

    def hand_to(self, owner: int) -> None:
        """For a log from before its owner could open it. One with a second name is still gflow's too."""
        status = os.fstat(self._descriptor)
        if status.st_uid != owner and status.st_nlink == 1 and not os.path.islink(self.path):
            os.fchown(self._descriptor, owner, -1)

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
    """In a thread, since it may be on a server that does not answer. A file of that name is no log before the start."""
    if job is not None:
        await service.clusters.refresh_log(job)
    path = service.engine.backend.log_path(job) if job is not None and job.run else None
    if job is None or path is None:
        return None
    is_ours = job.spec.output is None and os.path.dirname(path) == os.fsencode(service.state.logs)
    return await asyncio.to_thread(LogFile.open, path, job.spec.uid, is_ours)
