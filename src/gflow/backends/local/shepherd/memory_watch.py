"""A memory limit where there is no cgroup: looking at the job's processes, more often the faster they grow."""

import os
import time

from gflow.machine import procfs

_SOONEST_SECS, _LATEST_SECS = 0.1, 2.0
_SHARE_OF_TIME = 0.02


class MemoryWatch:
    def __init__(self, limit_mb: int) -> None:
        self._limit_mb = limit_mb
        self._last_mb, self._pause = 0, _SOONEST_SECS
        self.due = time.monotonic() + self._pause

    def excess_mb(self, now: float) -> int | None:
        """What the job holds, if it is time to look and that is too much."""
        if now < self.due:
            return None
        used = self._used_mb()
        if used > self._limit_mb:  # workers that exit during a count pass their shares on, which are then counted again
            used = min(used, self._used_mb())
        is_closing_in = 4 * (used - self._last_mb) > self._limit_mb - used
        self._last_mb, self._pause = used, _SOONEST_SECS if is_closing_in else min(2 * self._pause, _LATEST_SECS)
        self.due = now + max(self._pause, (time.monotonic() - now) / _SHARE_OF_TIME)
        return used if used > self._limit_mb else None

    def _used_mb(self) -> int:
        pids = procfs.Trees().beneath(os.getpid())
        at_most = procfs.resident_mb(pids)
        return procfs.proportional_mb(pids) if at_most > self._limit_mb and len(pids) > 1 else at_most
