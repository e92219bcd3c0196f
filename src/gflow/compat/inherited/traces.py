"""What leads to a job that runs under gflow: its runner's files, or its tmux session."""

import os
import pwd
import subprocess
from collections.abc import Mapping
from contextlib import suppress
from typing import Any, TypeVar

import msgspec
import psutil
from msgspec import Struct

from gflow.compat.inherited.processes import Leader, process_of
from gflow.machine.host import start_time
from gflow.model.errors import Unavailable
from gflow.model.job import Job
from gflow.model.text.encoding import from_bytes, to_bytes

_TMUX_PATIENCE_SECS = 10
_LAUNCH_SECS = 60
_FILE_BYTES = 1 << 16
_Record = TypeVar("_Record", bound=Struct)


class Trace(Struct, frozen=True, omit_defaults=True):
    """Found at the import and stored by field name, so that no later daemon depends on reaching tmux."""

    leader: Leader | None = None
    session: str | None = None
    """Set if the leader is the shell of this tmux session."""
    results: tuple[bytes, ...] = ()
    """Where its runner may write the result."""


class RunnerResult(Struct):
    job_id: int
    exit_code: int | None = None
    signal: int | None = None
    finished_at_unix_secs: float = 0


class _Runner(Struct):
    job_id: int
    pid: int
    start_time: int | None = None
    result_path: str | None = None


def _read(path: bytes, kind: type[_Record]) -> _Record | None:
    with suppress(OSError, ValueError, msgspec.DecodeError), open(os.open(path, os.O_NONBLOCK), "rb", 0) as file:
        return msgspec.json.decode(file.read(_FILE_BYTES) or b"", type=kind)
    return None


def result_of(job: Job, trace: Trace) -> RunnerResult | None:
    for path in trace.results:
        result = _read(path, RunnerResult)
        if result is None or result.job_id != job.id or (result.exit_code is None and result.signal is None):
            continue
        if not 0 < result.finished_at_unix_secs < int(job.started_at or 0):  # else some earlier queue left it
            return result
    return None


def find(sessions: Mapping[int, str | None], running: list[Job], directory: str, owner: int) -> dict[int, Trace]:
    """`directory` is gflow's data directory, and `owner` the account that it ran as."""
    traces = {job.id: _runner_trace(job, os.path.join(directory, "runners"), owner) for job in running}
    others = [job for job in running if traces[job.id].leader is None and result_of(job, traces[job.id]) is None]
    panes = _panes(owner) if others else {}
    for job in others:
        session = (sessions[job.id] or "").replace(".", "_").replace(":", "_")  # as tmux does
        if (pid := panes.get(session)) and (leader := _leader(pid, start_time(pid), owner)):
            traces[job.id] = Trace(leader, session)
    return traces


def _runner_trace(job: Job, runners: str, owner: int) -> Trace:
    stem = to_bytes(os.path.join(runners, str(job.id)))
    results, runner = [stem + b".result.json"], _read(stem + b".json", _Runner)
    if runner is None or runner.job_id != job.id:
        return Trace(results=tuple(results))
    if runner.result_path is not None:  # not the same, if a copy of the directory is imported
        results.append(to_bytes(runner.result_path))
    started = runner.start_time
    if not psutil.LINUX:  # where gflow records no start time
        started = start_time(runner.pid)
        started = started if started and abs(started - (job.started_at or 0)) < _LAUNCH_SECS else None
    return Trace(_leader(runner.pid, started, owner), results=tuple(dict.fromkeys(results)))


def _leader(pid: int, started: int | None, owner: int) -> Leader | None:
    """Only a process of the account that wrote the state: its files must not aim root's signals at any other."""
    if started is not None and pid > 1 and (process := process_of(leader := Leader(pid, started))):
        with suppress(psutil.Error):
            return leader if owner in (0, process.uids().real) else None
    return None


def _panes(owner: int) -> dict[str, int]:
    """The pid of each session's first pane, on the account's default server and on the one that we are in."""
    panes: dict[str, int] = {}
    outside = {name: value for name, value in os.environ.items() if name != "TMUX"}
    for environment in (outside, dict(os.environ))[: 1 + ("TMUX" in os.environ)]:
        rows = [line.split(" ", 2) for line in _list_panes(environment, owner).split("\n")]
        found = sorted((int(row[0][1:]), int(row[1]), row[2]) for row in rows if len(row) == 3 and row[1].isdigit())
        for _, pid, session in found:
            panes.setdefault(session, pid)
    return panes


def _as_account(uid: int) -> dict[str, Any]:
    """A tmux server can make its client run programs, so root does not ask another account's as root."""
    if os.geteuid() != 0 or uid == 0:
        return {}
    try:
        gid = pwd.getpwuid(uid).pw_gid
    except KeyError:
        gid = uid
    return {"user": uid, "group": gid, "extra_groups": []}


def _list_panes(environment: dict[str, str], owner: int) -> str:
    command = ["tmux", "-u", "list-panes", "-a", "-F", "#{pane_id} #{pane_pid} #{session_name}"]
    try:
        tmux = subprocess.run(
            command,
            env=environment,
            cwd="/",
            stdin=subprocess.DEVNULL,
            capture_output=True,
            timeout=_TMUX_PATIENCE_SECS,
            **_as_account(owner),
        )
    except (FileNotFoundError, PermissionError):
        return ""
    except subprocess.TimeoutExpired:
        complaint = "it does not answer"
    else:
        complaint = from_bytes(tmux.stderr).strip()
        if not tmux.returncode or any(sign in complaint for sign in ("no server running", "No such file")):
            return from_bytes(tmux.stdout)
    # To go on would give away the GPUs of jobs that may be running.
    raise Unavailable(
        f"tmux cannot say which of gflow's jobs still run ({complaint}), so nothing was imported;"
        " make `tmux ls` work for gflow's account, and try again"
    )
