"""One run: the workload and the faults together, then calm until the queue is empty, then the evidence."""

import asyncio
import time
from collections.abc import Callable
from contextlib import suppress
from random import Random

from chaos.clients import Client, Refused
from chaos.evidence import Evidence
from chaos.faults import Faults
from chaos.stage import Stage, database_faults, read_journal
from chaos.workload import USERS, Order
from tests.support.lab import until

_BACKLOG = 100
_LOOK_EVERY_SECS = 0.1
_STANDSTILL_SECS = 120
_KILLED_WHILE_STARTING = 0.1


class Standstill(Exception):
    pass


class Run:
    def __init__(self, stage: Stage, seed: int, jobs: int, kills: int) -> None:
        self._stage, self._seed, self._jobs, self._kills = stage, seed, jobs, kills
        self.seen = Evidence(stage.uids)
        self._observer = Client(stage, self.seen, "root", seed)
        self._faults = Faults(stage, self.seen, seed)
        self._offered = self._allowed = self._live = 0
        self._changed = asyncio.Condition()

    def wind_down(self) -> None:
        """Ends it early, with everything still checked."""
        self._jobs, self._kills = min(self._jobs, self._allowed), 0

    async def go(self, progress: Callable[[str], None] = lambda text: None) -> Evidence:
        stage, seen = self._stage, self.seen
        stage.start_daemon()
        watches = self._watch_backlog, self._watch_journal, self._faults.watch_daemon
        try:
            async with asyncio.TaskGroup() as group:
                watching = [group.create_task(watch()) for watch in watches]
                await self._storm(progress)
                while await self._count_live():  # noqa: ASYNC110
                    await asyncio.sleep(_LOOK_EVERY_SECS)
                for task in watching:
                    task.cancel()
        except* (Refused, Standstill) as errors:
            seen.mishaps.append(repr(errors))
        async with asyncio.timeout(_STANDSTILL_SECS):
            seen.jobs = {job["id"]: job for job in await self._observer.call("GET", "/jobs")}
        await asyncio.to_thread(self._gather)
        return seen

    async def _storm(self, progress: Callable[[str], None]) -> None:
        random, kills, start_secs = Random(self._seed), 0, 0.0
        async with asyncio.TaskGroup() as group:
            for user in USERS:
                group.create_task(Client(self._stage, self.seen, user, self._seed).work(self._may_submit))
            harassment = group.create_task(self._faults.harass())
            while kills < self._kills:
                kills += 1
                if start_secs and random.random() < _KILLED_WHILE_STARTING:
                    await self._faults.kill_daemon(1.5 * start_secs)
                    continue
                began = time.monotonic()
                await self._count_live()
                start_secs = time.monotonic() - began
                await self._let_in(max(self._allowed, self._jobs * kills // max(self._kills, kills)))
                await self._faults.kill_daemon(0.3)
                progress(f"{kills} daemon kills, {self._offered} jobs")
            await self._let_in(self._jobs)
            harassment.cancel()

    async def _let_in(self, jobs: int) -> None:
        """Returns as the submission sets out that makes it this many, so that a kill can meet it on the way."""
        async with self._changed:
            self._allowed = jobs
            self._changed.notify_all()
            await self._changed.wait_for(lambda: self._offered >= jobs)

    async def _may_submit(self, order: Order) -> bool:
        async with self._changed:
            await self._changed.wait_for(
                lambda: self._offered >= self._jobs or (self._offered < self._allowed and self._live < _BACKLOG)
            )
            if self._offered >= self._jobs:
                return False
            self._offered += order.tasks
            self._live += order.tasks
            self._changed.notify_all()
            return True

    async def _count_live(self) -> int:
        states = (await self._observer.call("GET", "/debug/metrics"))["jobs_by_state"]
        return sum(states.get(state, 0) for state in ("Queued", "Hold", "Running"))

    async def _watch_backlog(self) -> None:
        while True:
            self._live = await self._count_live()
            async with self._changed:
                self._changed.notify_all()
            await asyncio.sleep(_LOOK_EVERY_SECS)

    async def _watch_journal(self) -> None:
        journal = self._stage.directory / "journal"
        while True:
            size = journal.stat().st_size
            await asyncio.sleep(_STANDSTILL_SECS)
            if journal.stat().st_size == size:
                raise Standstill(f"no job began or ended for {_STANDSTILL_SECS} s")

    def _gather(self) -> None:
        stage, seen = self._stage, self.seen
        with suppress(AssertionError):  # they go just after the commit
            until(lambda: not any(stage.lab.state.glob("runs/*")), timeout=10)
        stage.daemon.terminate()
        stage.daemon.wait()
        with suppress(AssertionError):
            until(lambda: not stage.lab.processes(), timeout=10)
        seen.journal = read_journal(stage.directory)
        seen.left_over = stage.left_over()
        seen.database_faults = list(database_faults(stage.lab.state / "gflow.db", len(seen.jobs)))
        seen.mishaps += stage.tracebacks()
        seen.tally.update(
            jobs=len(seen.jobs),
            runs=sum(line.kind == "in" for line in seen.journal),
            retries=sum(job["attempt"] > 1 for job in seen.jobs.values()),
            preemptions=sum(job["preemptions"] for job in seen.jobs.values()),
        )
        seen.tally.update({"commands run inside jobs": len(seen.entered), "cards drained": len(seen.drained)})
        seen.tally.update(job["state"] for job in seen.jobs.values())
