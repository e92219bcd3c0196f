"""What one owner's sender and follower share: the runs on one cluster, the line to it, and the reports about them."""

import asyncio
import os
import time
from collections.abc import Callable
from typing import NamedTuple

from gflow.backends.interface import OnEnding
from gflow.backends.slurm import shell
from gflow.backends.slurm.line import Reply, Trouble
from gflow.backends.slurm.logs import LogCopies
from gflow.backends.slurm.places import Login, Places
from gflow.backends.slurm.run import Phase, Run
from gflow.backends.slurm.station import Station
from gflow.machine.accounts import Account, name_of
from gflow.machine.errands import is_another
from gflow.model.job import Ending


class Listeners(NamedTuple):
    on_seen: Callable[[int, int, str | None, str | None, float | None], None]
    """The job, its run, Slurm's id, Slurm's reason for the wait, and the start."""
    on_fault: Callable[[str, str | None], None]
    on_ending: OnEnding


class Desk:
    def __init__(self, station: Station, uid: int, instance: str, logs: str, listeners: Listeners) -> None:
        self.station, self.uid, self._instance, self._listeners = station, uid, instance, listeners
        self.line = station.line(uid)
        self.logs = LogCopies(station.cluster, self.line, logs)
        self.runs: dict[int, Run] = {}
        self._places: Places | None = None

    def in_phase(self, *phases: Phase) -> list[Run]:
        return [run for run in self.runs.values() if run.phase in phases]

    async def places(self) -> Places:
        if self._places is None:
            account = (await self.line.run("introduce")).facts["account"]
            if not account.get("home", "").startswith("/"):
                raise Trouble(f"{name_of(self.uid)} has no home directory there", is_personal=True)
            here, there = await asyncio.to_thread(_login_here, self.uid), Login(account["name"], account["home"])
            self._places = Places(self.station.cluster, here, there, self._instance)
        return self._places

    async def in_runs(self, calls: str, needs_slurm: bool = True) -> Reply:
        """Runs calls that work on the runs' directories."""
        runs = shell.assign(runs=(await self.places()).runs)
        reply = await self.line.run(f'{runs}if make_private "$runs"; then\n{calls}fi\n', needs_slurm=needs_slurm)
        if failure := reply.facts["state"].get("failed"):
            raise Trouble(f"its state_dir cannot be used: {failure}", is_personal=True)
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
        raise Trouble(f"uid {uid} has no account", is_personal=True) from None
