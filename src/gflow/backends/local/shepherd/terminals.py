"""What people at a job's terminals need: warnings of its time limit, and a shell that ends when the job does."""

import signal
from collections.abc import Iterable
from math import inf

from gflow.backends.local.shepherd import descendants
from gflow.backends.local.shepherd.program import SHELLS
from gflow.machine import procfs

_LEADS_SECS = (600.0, 60.0)


class LimitNotices:
    """A short job gets one, half way through."""

    def __init__(self, limit: float | None) -> None:
        self._leads = [] if limit is None else [lead for lead in _LEADS_SECS if 2 * lead <= limit] or [limit / 2]

    def take_due(self, left_secs: float) -> bool:
        earlier, self._leads = self._leads, [lead for lead in self._leads if lead < left_secs]
        return self._leads != earlier

    @property
    def next_lead(self) -> float:
        return max(self._leads, default=-inf)


def hang_up_idle_shells(pids: Iterable[int]) -> None:
    """A shell at its prompt ignores TERM. One that still has a child is left, since it would pass the HUP on."""
    trees = procfs.Trees()
    shells = [pid for pid in pids if procfs.name(pid) in SHELLS and procfs.ignores(pid, signal.SIGTERM)]
    descendants.send([pid for pid in shells if not trees.children(pid)], signal.SIGHUP)
