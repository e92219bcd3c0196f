"""Follows each run from its start to its end, and tells the engine what it comes to.

Curves are stored now and then with how far the output has been read, so a restart of the daemon loses no value.
"""

import asyncio
import time
from collections import OrderedDict
from collections.abc import Container, Sequence
from contextlib import suppress
from copy import copy
from typing import Any

import msgspec
from msgspec import structs

from gflow.backends.interface import RunFacts
from gflow.daemon.engine import Engine, Step
from gflow.daemon.results import parsing
from gflow.daemon.results.code import CodeLookups
from gflow.daemon.results.output import OpenLog, RunOutput
from gflow.daemon.results.parsing import Progress
from gflow.machine.background import BackgroundTasks
from gflow.model.job import Ending, Job
from gflow.model.results import Cause, Curve
from gflow.model.states import State
from gflow.model.text.logs import plain_lines
from gflow.scheduler.events import ResultsSeen, StopEarly
from gflow.scheduler.explain import causes
from gflow.scheduler.policy.early_stop import Sibling, reason_to_stop
from gflow.store import curves

_FIRST_LOOK_SECS, _EVERY_SECS, _WITH_RULES_EVERY_SECS = 0.1, 1.0, 0.25
_STORE_EVERY_SECS = 30
_ENDING_WAITS_SECS = 1.0
"""After that the job ends and frees its GPUs, while the rest of its output is still being read."""
_MOST_SIBLINGS, _MOST_SWEEPS, _MOST_OTHER_NAMES = 100, 32, 8


class _Run:
    def __init__(self, job: Job) -> None:
        self.job = copy(job)
        """As it was at its start: the queue's own may be running again by the time this is read to its end."""
        self.output: RunOutput | None = None
        self.ending: Ending | None = None
        self.cause: Cause | None = None
        self.wake = asyncio.Event()
        self.task: asyncio.Task[None] | None = None
        self.stored_at = float("-inf")
        self.told: object = None


class Collector:
    def __init__(self, engine: Engine, log_openers: Sequence[OpenLog]) -> None:
        self._engine, self._openers = engine, log_openers
        self.code = CodeLookups()
        self._runs: dict[int, _Run] = {}
        self._siblings: OrderedDict[int, dict[int, Sibling]] = OrderedDict()
        """By sweep, and by each task's first job."""
        self._tasks = BackgroundTasks()

    def start(self) -> None:
        engine = self._engine
        engine.observers.add(self._after_step)
        for job in (*(allocation.job for allocation in engine.queue.allocations.values()), *engine.queue.sent.values()):
            self._run_of(job)
        for job in engine.jobs(curves.in_progress(engine.store)):
            if not job.is_placed:
                self._run_of(job).ending = Ending(at=job.finished_at or 0, exit_code=0)

    def close(self) -> None:
        self._tasks.close()

    async def run_ended(self, job: Job, ending: Ending) -> Ending:
        """Reads the rest of its output, and returns the ending with its cause."""
        run = self._run_of(job)
        run.ending = ending
        run.wake.set()
        assert run.task is not None
        await asyncio.wait([run.task], timeout=_ENDING_WAITS_SECS)
        return structs.replace(ending, cause=run.cause or causes.of_ending(ending, ()))

    async def caught_up(self, ids: Container[int]) -> None:
        """Waits for those of these jobs that have ended before their output was read."""
        if late := [run.task for job_id, run in self._runs.items() if run.task and run.ending and job_id in ids]:
            await asyncio.wait(late)
            await asyncio.sleep(0)  # the engine's turn, to take in the news

    async def caught_up_with_sweep(self, sweep: int) -> None:
        await self.caught_up({job_id for job_id, run in self._runs.items() if run.job.sweep == sweep})

    def curves_of(self, job: Job) -> dict[str, Curve]:
        run = self._runs.get(job.id)
        progress = run.output.progress if run and run.output else self._stored(job)
        return progress.curves if progress else {}

    async def cause_from_log(self, job: Job) -> Cause | None:
        """For a job that failed under a release which did not look."""
        output = RunOutput(job, RunFacts(), self._openers, None)
        try:
            return causes.of_ending(Ending(at=0), [plain_lines(data) for data in await output.ends()])
        finally:
            output.close()

    async def first_output(self, job: Job) -> bytes:
        """Of its present run."""
        output = RunOutput(job, self._engine.backend.run_facts(job) or RunFacts(), self._openers, None)
        try:
            return b"\n".join(await output.beginnings())
        finally:
            output.close()

    def _after_step(self, step: Step) -> None:
        for _, outcome in step.applied:
            for move in outcome.transitions:
                if move.after is State.RUNNING and move.job.state is State.RUNNING:
                    self._run_of(move.job)

    def _run_of(self, job: Job) -> _Run:
        run = earlier = self._runs.get(job.id)
        if run is None or run.job.run != job.run:
            run = self._runs[job.id] = _Run(job)
            run.task = self._tasks.start(self._follow(run, earlier))
        return run

    def _stored(self, job: Job) -> Progress | None:
        body = curves.of_job(self._engine.store, job.id) if job.results and job.results.figures else None
        return None if body is None else msgspec.msgpack.decode(body, type=Progress)

    async def _follow(self, run: _Run, earlier: _Run | None) -> None:
        job = run.job
        try:
            if earlier is not None and earlier.task is not None:
                await asyncio.wait([earlier.task])
            if (facts := await self._until_begun(run)) is not None:
                progress = earlier.output.progress if earlier and earlier.output else self._stored(job)
                run.output = RunOutput(job, facts, self._openers, progress)
                await self._read_to_the_end(run, run.output, facts)
        finally:
            if run.output is not None:
                run.output.close()
            if self._runs.get(job.id) is run:
                del self._runs[job.id]

    async def _until_begun(self, run: _Run) -> RunFacts | None:
        facts, pause_secs = None, _FIRST_LOOK_SECS
        while facts is None:
            await self._pause(run, pause_secs)
            has_ended, pause_secs = run.ending is not None, min(2 * pause_secs, _EVERY_SECS)
            facts = self._engine.backend.run_facts(run.job) if run.job.is_placed else RunFacts()
            if has_ended:
                break
        return facts if run.ending is None or run.ending.began else None

    async def _pause(self, run: _Run, seconds: float) -> None:
        if run.ending is None:
            timer = asyncio.get_running_loop().call_later(seconds, run.wake.set)
            await run.wake.wait()
            run.wake.clear()
            timer.cancel()

    async def _read_to_the_end(self, run: _Run, output: RunOutput, facts: RunFacts) -> None:
        job, spec = run.job, run.job.spec
        every_secs = _WITH_RULES_EVERY_SECS if spec.stop_if or spec.early_stop else _EVERY_SECS
        await self._note_what_runs(job, facts, run.ending is None)
        while run.ending is None:
            has_more = await output.read_on(is_final=False)
            if self._engine.store_fault is None and self._tell(run, output.progress, is_whole=False):
                self._judge(run, output.progress)
            if not has_more:
                await self._pause(run, every_secs)
        if causes.is_for_the_log_to_explain(run.ending):
            run.cause = causes.of_ending(run.ending, [plain_lines(data) for data in await output.ends()])
        run.stored_at = float("-inf")
        while await output.read_on(is_final=True):
            self._tell(run, output.progress, is_whole=False)
        changes = {}
        if not output.progress.series.keys() >= set(spec.printed_metrics):
            changes["other_names"] = tuple(parsing.names_in(b"\n".join(await output.ends()))[:_MOST_OTHER_NAMES])
        self._tell(run, output.progress, is_whole=True, **changes)
        self._note_for_siblings(job, output.progress, has_finished=run.ending.exit_code == 0 and not run.ending.stopped)

    async def _note_what_runs(self, job: Job, facts: RunFacts, is_running: bool) -> None:
        known = job.results
        if facts.program is None or (known and known.program and not job.restarts):  # a restarted daemon comes too late
            return
        changes: dict[str, Any] = {"program": facts.program}
        if facts.in_repository and job.spec.snapshot is None:
            lookup = self.code.of(job.spec, job.submitted_at)
            changes["code"] = lookup.result() if lookup.done() else await asyncio.shield(lookup)
        self._engine.post(ResultsSeen(job.id, job.run, changes, is_worth_storing=is_running))

    def _tell(self, run: _Run, progress: Progress, is_whole: bool, **changes: object) -> bool:
        """Returns whether the job has any metric."""
        news = (progress.bad_lines, *(series.curve.count for series in progress.series.values()))
        if not (progress.series or progress.bad_lines or changes):
            return False
        is_due = is_whole or time.monotonic() >= run.stored_at + _STORE_EVERY_SECS
        if news != run.told or is_whole:
            figures = tuple(curve.figure(name) for name, curve in progress.curves.items())
            changes |= {"figures": figures, "bad_lines": progress.bad_lines}
            body = msgspec.msgpack.encode(progress) if is_due else None
            self._engine.post(ResultsSeen(run.job.id, run.job.run, changes, body, is_whole, is_worth_storing=is_due))
            run.told, run.stored_at = news, time.monotonic() if is_due else run.stored_at
        return bool(progress.series)

    def _judge(self, run: _Run, progress: Progress) -> None:
        job, live = run.job, self._engine.queue.jobs.get(run.job.id)
        if (job.spec.stop_if or job.spec.early_stop) and live is not None and live.stop is None and run.ending is None:
            siblings = self._note_for_siblings(job, progress, has_finished=False)
            if reason := reason_to_stop(job.spec, progress.curves, siblings):
                self._engine.post(StopEarly(job.id, job.run, *reason))

    def _note_for_siblings(self, job: Job, progress: Progress, has_finished: bool) -> list[Sibling]:
        """Returns the others."""
        if job.spec.early_stop is None or job.spec.objective is None:
            return []
        name = job.spec.objective[0]
        tasks = self._siblings[job.sweep] = self._siblings.pop(job.sweep, {}) or self._ended_siblings(job.sweep, name)
        tasks.pop(job.first_job_id, None)
        others = list(tasks.values())
        if name in progress.series:
            tasks[job.first_job_id] = Sibling(progress.series[name].curve, has_finished)
        for oldest in list(tasks)[:-_MOST_SIBLINGS]:
            del tasks[oldest]
        if len(self._siblings) > _MOST_SWEEPS:
            self._siblings.popitem(last=False)
        return others

    def _ended_siblings(self, sweep: int, name: str) -> dict[int, Sibling]:
        states, store = (State.FINISHED, State.TIMEOUT, State.CANCELLED), self._engine.store
        ids = sorted(job_id for state in states for job_id in store.sweep_members_in(sweep, state, _MOST_SIBLINGS))
        found = {}
        for job in self._engine.jobs(ids):
            with suppress(KeyError):
                found[job.first_job_id] = Sibling(self.curves_of(job)[name], job.state is State.FINISHED)
        return found
