"""One run's files, and what has been read of them."""

import os
from collections.abc import Awaitable, Callable, Sequence
from contextlib import suppress

from gflow.backends.interface import RunFacts
from gflow.daemon.logs.log_file import LogFile
from gflow.daemon.results import reader
from gflow.daemon.results.parsing import Progress
from gflow.daemon.results.reader import ERROR_LOG, JSON_LINES, LOG, Stretch
from gflow.model.errors import GflowError
from gflow.model.job import Job

_MOST_BYTES_HERE = 32 << 10
"""More than this is read by another process, so that the daemon's own work does not wait."""

_BEGINNING_BYTES = 1 << 17

OpenLog = Callable[[Job], Awaitable[LogFile | None]]


class RunOutput:
    def __init__(self, job: Job, facts: RunFacts, openers: Sequence[OpenLog], earlier: Progress | None) -> None:
        """`openers` are for its log and its error log."""
        self._job, self._facts, self._openers = job, facts, openers
        self._names = job.spec.printed_metrics
        self._files: dict[int, LogFile] = {}
        self._starts = [*facts.log_starts, 0, 0][:JSON_LINES]
        self.progress = earlier or Progress(job.run, [*self._starts, 0])
        if self.progress.run != job.run:
            self.progress.begin_run(job.run, [*(self._starts if facts.log_starts else self.progress.offsets[:-1]), 0])

    def close(self) -> None:
        for file in self._files.values():
            file.__exit__()

    async def read_on(self, is_final: bool) -> bool:
        """Returns whether there is more to read at once."""
        has_more = False
        for source in (JSON_LINES, LOG, ERROR_LOG) if self._names else (JSON_LINES,):
            with suppress(OSError, GflowError):  # as on a file system that does not answer
                if file := await self._file(source):
                    has_more |= await self._read_on(file, source, is_final)
        return has_more

    async def ends(self) -> list[bytes]:
        """What this run wrote last: to its error log, and to its log."""
        found = []
        for source in (ERROR_LOG, LOG):
            with suppress(OSError, GflowError):
                if file := await self._file(source):
                    found.append(await file.do(file.end, self._starts[source]))
        return found

    async def beginnings(self) -> list[bytes]:
        """What this run wrote first."""
        found = []
        for source in (LOG, ERROR_LOG):
            with suppress(OSError, GflowError):
                if file := await self._file(source):
                    found.append((await file.do(file.part, self._starts[source], _BEGINNING_BYTES)).data)
        return found

    async def _file(self, source: int) -> LogFile | None:
        if source not in self._files:
            if source == JSON_LINES:
                path = self._facts.metrics_path
                file = LogFile.open(os.fsencode(path), is_ours=True) if path and _has_content(path) else None
            elif source == LOG or self._job.spec.error_output not in (None, self._job.spec.output):
                file = await self._openers[source](self._job)
            else:
                file = None
            if file is not None and self._files.setdefault(source, file) is not file:
                file.__exit__()
        return self._files.get(source)

    async def _read_on(self, file: LogFile, source: int, is_final: bool) -> bool:
        offset, data, size = await file.do(file.part, self.progress.offsets[source], _MOST_BYTES_HERE)
        self.progress.offsets[source] = offset
        stretch = Stretch(self.progress, source, self._names, size, is_final)
        if size < offset:  # somebody has emptied it
            self.progress.offsets[source] = 0
            return True
        if size - offset <= _MOST_BYTES_HERE:
            stretch.take(data, is_full=False)
            return False
        self.progress = await reader.read_elsewhere(stretch, file.descriptor)
        return self.progress.offsets[source] > offset and size - self.progress.offsets[source] > _MOST_BYTES_HERE


def _has_content(path: str) -> bool:
    try:
        return os.lstat(path).st_size > 0
    except OSError:
        return False
