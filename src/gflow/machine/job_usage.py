"""The CPU time and memory of running jobs."""

import time
from collections.abc import Container, Mapping

from gflow.machine import procfs
from gflow.model.measures import HostUse

_EXACT_SHARE = 0.005


class UsageSampler:
    """Counting shared pages once is slow, so it gets a fixed share of the time, and the jobs take turns."""

    def __init__(self, every_secs: float) -> None:
        self._budget_secs = _EXACT_SHARE * every_secs
        self._credit_secs = 0.0
        self._counted_at: dict[int, float] = {}

    def take(
        self, supervisors: Mapping[int, int], peaks_mb: Mapping[int, int], with_terminals: Container[int] = ()
    ) -> dict[int, HostUse]:
        """Takes jobs by their supervisors' pids, the peaks known so far, and those whose terminals matter. Blocks."""
        self._counted_at = {pid: self._counted_at.get(pid, 0) for pid in supervisors}
        self._credit_secs = min(0, self._credit_secs) + self._budget_secs
        trees, uses = procfs.Trees(), {}
        for supervisor in sorted(supervisors, key=self._counted_at.__getitem__):
            job, pids = supervisors[supervisor], trees.beneath(supervisor)
            if pids:
                memory_mb = self._memory_mb(supervisor, pids, peaks_mb.get(job, 0))
                uses[job] = HostUse(
                    procfs.cpu_secs(pids), memory_mb, procfs.terminal_used_at(pids) if job in with_terminals else None
                )
        return uses

    def _memory_mb(self, supervisor: int, pids: list[int], peak_mb: int) -> int | None:
        at_most = procfs.resident_mb(pids)
        if len(pids) == 1:
            return at_most
        if at_most <= peak_mb or self._credit_secs <= 0:
            return None
        began = time.monotonic()
        exact = procfs.proportional_mb(pids)
        self._counted_at[supervisor] = time.monotonic()
        self._credit_secs -= self._counted_at[supervisor] - began
        return exact
