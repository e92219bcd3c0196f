"""Recognising the processes of a job that this daemon did not start."""

import os
from contextlib import suppress

import psutil
from msgspec import Struct

from gflow.machine.host import is_alive, start_time

_JOB_VARIABLES = ("GFLOW_ARRAY_TASK_ID", "CUDA_VISIBLE_DEVICES")


class Leader(Struct, frozen=True):
    """gflow's runner, or the shell of a tmux pane. Either leads a session."""

    pid: int
    start_time: int


def process_of(leader: Leader) -> psutil.Process | None:
    with suppress(psutil.Error):
        process = psutil.Process(leader.pid)
        if start_time(leader.pid) == leader.start_time and is_alive(process):
            return process
    return None


def members(leader: Leader, is_shell: bool) -> list[psutil.Process]:
    """The job's live processes, the oldest first. A pane's shell is not one, nor are the helpers of its prompt."""
    if start_time(leader.pid) not in (None, leader.start_time):  # the pid was free, so the session is no more
        return []
    runner = None if is_shell else process_of(leader)
    found: dict[int, psutil.Process] = {}
    for pid in psutil.pids():
        with suppress(psutil.Error, OSError):
            if pid in found or os.getsid(pid) != leader.pid or (is_shell and pid == leader.pid):
                continue
            process = psutil.Process(pid)
            if runner is not None or _has_job_variables(process):
                found |= {member.pid: member for member in (process, *process.children(recursive=True))}
    found.pop(os.getpid(), None)
    return sorted(filter(is_alive, found.values()), key=lambda process: (start_time(process.pid) or 0, process.pid))


def _has_job_variables(process: psutil.Process) -> bool:
    environment = process.environ()
    return any(name in environment for name in _JOB_VARIABLES)
