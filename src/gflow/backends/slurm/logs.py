"""Our copies of the logs that are written on a cluster. They lie where a local job's log would."""

import asyncio
import binascii
import logging
import os
import time
from collections.abc import Sequence
from contextlib import suppress
from typing import NamedTuple

from gflow.backends.slurm import shell
from gflow.backends.slurm.cluster_paths import ClusterPaths
from gflow.backends.slurm.cluster_shell import ClusterShell
from gflow.backends.slurm.run import Run
from gflow.backends.slurm.settings import Cluster
from gflow.machine import limited_log
from gflow.machine.run_as import is_another
from gflow.model.job import Job

log = logging.getLogger(__name__)

_BYTES_AT_ONCE = 8 << 20


def is_copied(job: Job, cluster: Cluster) -> bool:
    """A file of the user's choice is read in place if it is on this machine."""
    return job.spec.output is None or cluster.ssh is not None or bool(cluster.paths)


def copy_path(logs: str, job: Job) -> str:
    return os.path.join(logs, f"{job.id}.log")


def _private(path: str, flags: int) -> int:
    return os.open(path, flags | os.O_NOFOLLOW, 0o600)


class LogPlace(NamedTuple):
    directory: str
    max_bytes: int | None


class LogCopies:
    """A copy's size says how far it has got, so nothing else needs to survive the daemon."""

    def __init__(self, cluster: Cluster, line: ClusterShell, place: LogPlace) -> None:
        self._cluster, self._shell, (self._logs, self._max_bytes) = cluster, line, place
        self._copying = asyncio.Lock()

    def set_aside_old(self, job: Job) -> None:
        """A file of that name that no earlier run wrote is another queue's."""
        if not job.restarts:
            with suppress(OSError):
                os.rename(path := copy_path(self._logs, job), f"{path}.old.{int(time.time())}")

    def size(self, job: Job) -> int:
        try:
            with open(copy_path(self._logs, job), "rb", opener=_private) as copy:
                return limited_log.layout_of(copy.fileno()).size
        except OSError:
            return 0

    async def extend(self, runs: Sequence[Run], paths: ClusterPaths) -> set[Run]:
        """Fetches the next part of each log in one call, and returns the runs that have more."""
        runs = [run for run in runs if run.has_started and not run.log_is_lost and is_copied(run.job, self._cluster)]
        if not runs:
            return set()
        async with self._copying:
            calls = "".join(shell.call("fetch_log", run.name, self.size(run.job)) for run in runs)
            settings = shell.assign(runs=paths.runs, budget=_BYTES_AT_ONCE)
            facts = (await self._shell.run(settings + calls, needs_slurm=False)).facts
            fetched = [(run, facts[run.name]["data"]) for run in runs if "data" in facts[run.name]]
            await asyncio.to_thread(self._append, fetched)
        if not any(data for _, data in fetched):  # a log that cannot be read would have more for ever
            return set()
        return {run for run in runs if "more" in facts[run.name] and not run.log_is_lost}

    def _append(self, fetched: list[tuple[Run, str]]) -> None:
        for run, data in fetched:
            try:
                with open(copy_path(self._logs, run.job), "a+b", opener=_private) as copy:
                    if is_another(run.job.spec.uid):
                        os.fchown(copy.fileno(), run.job.spec.uid, -1)
                    limited_log.append(copy.fileno(), binascii.a2b_base64(data), self._max_bytes)
            except (OSError, ValueError) as error:
                run.log_is_lost = True
                log.error("The log of job %d stays on its cluster, in runs/%s: %s", run.job.id, run.name, error)
