"""Ending the processes of a run whose shepherd was killed."""

import time
from contextlib import suppress
from os import getpid, getsid

import psutil

from gflow.backends.local.protocol import RUN_VARIABLE, Message
from gflow.backends.local.shepherd.stopping import Stopping
from gflow.machine.host import is_alive
from gflow.machine.isolation import cgroups

_LOOK_EVERY_SECS = 0.05


def _session(record: Message) -> int | None:
    """The job's session, unless its number has gone to a newer process."""
    main: int | None = record.get("main")
    with suppress(psutil.Error):
        if main is not None:
            uptime = record.get("main_uptime")  # Linux dates a process by its boot time, which steps with the clock
            began = record["main_at"] if uptime is None else psutil.boot_time() + uptime
            return None if psutil.Process(main).create_time() > began + 2 else main
    return main


def find(mark: str, record: Message) -> list[psutil.Process]:
    """Those that carry the run's mark or are in its session or cgroups, and their descendants."""
    session, confined = _session(record), cgroups.members(record.get("cgroups", ()))
    found: dict[int, psutil.Process] = {}
    for process in psutil.process_iter():
        with suppress(psutil.Error, OSError):
            if process.pid in found or process.pid == getpid() or process.status() == psutil.STATUS_ZOMBIE:
                continue
            if process.pid in confined or getsid(process.pid) == session or process.environ().get(RUN_VARIABLE) == mark:
                found.update({member.pid: member for member in (process, *process.children(recursive=True))})
    return list(found.values())


def _parents_of(processes: list[psutil.Process]) -> dict[int, int]:
    parents = {}
    for process in processes:
        with suppress(psutil.Error):
            parents[process.pid] = process.ppid()
    return parents


def end(mark: str, record: Message, grace_secs: float) -> bool:
    """Blocks until none is left. Returns whether there was any."""
    left = find(mark, record)
    any_found = bool(left)
    stopping = Stopping(lambda: _parents_of(find(mark, record)))
    kill_at = time.monotonic() + grace_secs
    while left := list(filter(is_alive, left)) or find(mark, record):
        stopping.go_on(now := time.monotonic())
        for process in left if now >= kill_at else ():
            with suppress(psutil.Error):
                process.kill()
        time.sleep(_LOOK_EVERY_SECS)
    stopping.close()
    cgroups.remove(record.get("cgroups", ()))
    return any_found
