"""What one owner's sender and poller share: the runs on one cluster, the shell on it, and the reports about them."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from gflow.backends.interface import OnEnding
from gflow.backends.slurm import shell
from gflow.backends.slurm.cluster_monitor import ClusterMonitor
from gflow.backends.slurm.cluster_paths import ClusterPaths, Login
from gflow.backends.slurm.cluster_shell import ClusterError, ShellReply
from gflow.backends.slurm.logs import LogCopies, LogPlace
from gflow.backends.slurm.run import Phase, Run
from gflow.machine.accounts import Account, name_of
from gflow.machine.run_as import is_another
from gflow.model.job import Ending


class Listeners(NamedTuple):
    on_seen: Callable[[int, int, str | None, str | None, float | None], None]
    """The job, its run, Slurm's id, Slurm's reason for the wait, and the start."""
    on_fault: Callable[[str, str | None], None]
    on_ending: OnEnding


class OwnerSession:
    def __init__(self, monitor: ClusterMonitor, uid: int, instance: str, logs: LogPlace, listeners: Listeners) -> None:
        self.monitor, self.uid, self._instance, self._listeners = monitor, uid, instance, listeners
        self.login_shell = monitor.login_shell(uid)
        self.logs = LogCopies(monitor.cluster, self.login_shell, logs)
        self.runs: dict[int, Run] = {}
        self._paths: ClusterPaths | None = None

    def in_phase(self, *phases: Phase) -> list[Run]:
        return [run for run in self.runs.values() if run.phase in phases]

    async def paths(self) -> ClusterPaths:
        if self._paths is None:
            account = (await self.login_shell.run("introduce")).facts["account"]
            if not account.get("home", "").startswith("/"):
                raise ClusterError(f"{name_of(self.uid)} has no home directory there", is_personal=True)
            here, there = await asyncio.to_thread(_login_here, self.uid), Login(account["name"], account["home"])
            self._paths = ClusterPaths(self.monitor.cluster, here, there, self._instance)
        return self._paths

    async def in_runs(self, calls: str, needs_slurm: bool = True) -> ShellReply:
        """Runs calls that work on the runs' directories."""
        runs = shell.assign(runs=(await self.paths()).runs)
        reply = await self.login_shell.run(f'{runs}if make_private "$runs"; then\n{calls}fi\n', needs_slurm=needs_slurm)
        if failure := reply.facts["state"].get("failed"):
            raise ClusterError(f"its state_dir cannot be used: {failure}", is_personal=True)
        return reply

    def saw(self, run: Run, slurm_id: str | None, reason: str | None = None, started_at: float | None = None) -> None:
        has_started = run.has_started or started_at is not None
        news = (slurm_id, None if has_started else reason, has_started)
        if news != (run.id, run.reason, run.has_started):
            run.id, run.reason, run.has_started = news
            self._listeners.on_seen(run.job.id, run.number, slurm_id, run.reason, started_at)

    def end(self, run: Run, ending: Ending) -> None:
        run.phase = Phase.OVER
        del self.runs[run.job.id]
        self._listeners.on_ending(run.job.id, run.number, ending)

    def fail(self, run: Run, error: str) -> None:
        self.end(run, Ending(at=time.time(), error=error))

    def give_back(self, run: Run) -> None:
        """Only for a run whose command can never start there."""
        self.end(run, Ending(at=time.time(), began=False))


def _login_here(uid: int) -> Login:
    try:
        return Login(name_of(uid), Account(uid).home if is_another(uid) else os.path.expanduser("~"))
    except KeyError:
        raise ClusterError(f"uid {uid} has no account", is_personal=True) from None
