"""Watches the jobs that were running at the import. They are nobody's children here, so it polls."""

import asyncio
import signal
import time
from collections.abc import Mapping, Sequence
from contextlib import suppress
from os.path import join

import psutil

from gflow.backends.interface import Backend, OnEnding
from gflow.compat.inherited import processes
from gflow.compat.inherited.traces import Trace, result_of
from gflow.machine.host import is_alive
from gflow.model.job import Audience, Ending, Job, Stop
from gflow.model.text.encoding import to_bytes

NAME = "gflow"
TRACES_SETTING = "gflow_runs"

_LOOK_EVERY_SECS = 1.0
_LOOK_WHILE_STOPPING_SECS = 0.1
_IDLE_SECS = 1.5  # a shell also has no child between two of the lines that gflow typed
_REBOOTED = "the machine was restarted while it ran"
_VANISHED = "it was started by gflow and is gone, and its result is unknown"
_UNHEARD = "its command under gflow's tmux session ended while no daemon listened, so its result is unknown"


class _Run:
    def __init__(self, job: Job, trace: Trace, grace_secs: int) -> None:
        self.job, self.trace, self._grace_secs = job, trace, grace_secs
        self._members: list[psutil.Process] = []
        self._idle_since: float | None = None
        self._kill_at: float | None = None
        self._last_signal: int | None = None
        self._timed_out = self._stopped = False

    @property
    def is_stopping(self) -> bool:
        return self._kill_at is not None

    def look(self) -> Ending | None:
        job, in_tmux = self.job, self.trace.session is not None
        if in_tmux and job.stop in (Stop.FINISH, Stop.FAIL) and not self.is_stopping:
            return Ending(at=time.time())  # its own report, and the last thing that it does
        leader = self.trace.leader and processes.process_of(self.trace.leader)
        if self.is_stopping:
            return self._go_on_stopping()
        self._members = list(filter(is_alive, self._members)) or self._find()
        if not self._members:
            return None if in_tmux and leader and job.stop is None and not self._stays_idle() else self._ending()
        self._idle_since = None
        limit = job.spec.time_limit
        if leader is None and not in_tmux and result_of(job, self.trace):
            self._stop()  # what it left behind
        elif job.stop is not None:
            self._stopped = True
            self._stop()
        elif limit is not None and time.time() >= (job.started_at or 0) + limit:
            self._timed_out = True
            self._stop()
        return None

    def signal_beneath_leader(self, number: int) -> None:
        for process in self._find():
            with suppress(psutil.Error):
                if self.trace.leader is not None and process.pid != self.trace.leader.pid:
                    process.send_signal(number)

    def _find(self) -> list[psutil.Process]:
        leader = self.trace.leader
        return [] if leader is None else processes.members(leader, is_shell=self.trace.session is not None)

    def _stays_idle(self) -> bool:
        self._idle_since = self._idle_since or time.monotonic()
        return time.monotonic() - self._idle_since >= _IDLE_SECS

    def _stop(self) -> None:
        self._members = list(dict.fromkeys(self._find() + self._members))
        self._kill_at = time.monotonic() + self._grace_secs
        # The oldest first, so that gflow's wrapper does not live to report the job as failed.
        self._signal(signal.SIGTERM)
        for process in self._members:
            with suppress(psutil.Error):
                process.resume()

    def _go_on_stopping(self) -> Ending | None:
        self._members = list(filter(is_alive, self._members)) or self._find()
        if not self._members:
            return self._ending()
        if time.monotonic() >= (self._kill_at or 0):
            self._members = list(dict.fromkeys(self._find() + self._members))
            self._signal(signal.SIGKILL)
        return None

    def _signal(self, number: int) -> None:
        self._last_signal = number
        for process in self._members:
            with suppress(psutil.Error):
                process.send_signal(number)  # psutil refuses a pid that has gone to another process

    def _ending(self) -> Ending:
        now, stopped, timed_out = time.time(), self._stopped, self._timed_out
        if result := result_of(self.job, self.trace):
            at = now if self.is_stopping else min(result.finished_at_unix_secs or now, now)
            return Ending(at=at, exit_code=result.exit_code, signal=result.signal, stopped=stopped, timed_out=timed_out)
        if stopped or timed_out or self.job.stop is not None:
            return Ending(at=now, signal=self._last_signal, stopped=stopped, timed_out=timed_out)
        has_shell = self.trace.leader is not None and processes.process_of(self.trace.leader) is not None
        return Ending(at=now, error=_UNHEARD if has_shell else _VANISHED)


class InheritedBackend(Backend):
    def __init__(self, traces: Mapping[int, Trace], logs: str, grace_secs: int, on_ending: OnEnding) -> None:
        self._traces, self._logs, self._grace_secs, self._on_ending = traces, logs, grace_secs, on_ending
        self._runs: dict[int, _Run] = {}
        self._timer: asyncio.TimerHandle | None = None

    def launch(self, job: Job, environment: bytes | None, script_text: bytes | None) -> None:
        raise AssertionError("only gflow began runs here")

    def terminate(self, job: Job) -> None:
        self.retime(job)

    def retime(self, job: Job) -> None:
        if run := self._runs.get(job.id):
            run.job = job
            self._look_in(0)

    def signal(self, job: Job, number: int, audience: Audience) -> None:
        """gflow's wrapper would die of it and lose the result, so only the processes beneath it get it."""
        if run := self._runs.get(job.id):
            run.signal_beneath_leader(number)

    def adopt(self, running: Sequence[Job], rebooted: bool) -> None:
        for job in running:
            trace = self._traces.get(job.id, Trace())
            if rebooted and result_of(job, trace) is None:
                self._on_ending(job.id, job.run, Ending(at=time.time(), error=_REBOOTED))
            else:  # after a reboot, a pid and a start time name some other process
                self._runs[job.id] = _Run(job, Trace(results=trace.results) if rebooted else trace, self._grace_secs)
        self._look()

    def log_path(self, job: Job) -> bytes | None:
        return to_bytes(join(self._logs, f"{job.id}.log"))

    def supervisors(self) -> dict[int, int]:
        return {run.trace.leader.pid: run.job.id for run in self._runs.values() if run.trace.leader}

    def close(self) -> None:
        self._runs.clear()

    def _look_in(self, seconds: float) -> None:
        if self._timer is not None:
            self._timer.cancel()
        self._timer = asyncio.get_running_loop().call_later(seconds, self._look)

    def _look(self) -> None:
        for run in list(self._runs.values()):
            if ending := run.look():
                del self._runs[run.job.id]
                self._on_ending(run.job.id, run.job.run, ending)
        if self._runs:
            is_urgent = any(run.is_stopping for run in self._runs.values())
            self._look_in(_LOOK_WHILE_STOPPING_SECS if is_urgent else _LOOK_EVERY_SECS)
