"""Finding and signalling everything beneath this process."""

import ctypes
import os
import signal
import subprocess
import sys

_PR_SET_NAME = 15
_PR_SET_CHILD_SUBREAPER = 36
_prctl = ctypes.CDLL(None).prctl if sys.platform == "linux" else None


def adopt_orphans() -> None:
    """From now on a descendant whose parent exits becomes this process's child, even after `setsid`."""
    if _prctl is not None:
        _prctl(_PR_SET_CHILD_SUBREAPER, 1, 0, 0, 0)
        _prctl(_PR_SET_NAME, b"gflow-shepherd", 0, 0, 0)


def _process_table() -> list[tuple[int, int, int]]:
    """Each process's pid, parent and group."""
    if sys.platform != "linux":
        with subprocess.Popen(["/bin/ps", "-axo", "pid=,ppid=,pgid="], stdout=subprocess.PIPE) as ps:
            rows = [tuple(map(int, line.split())) for line in ps.stdout or ()]
        return [(pid, parent, group) for pid, parent, group in rows if pid != ps.pid]
    table = []
    for name in filter(str.isdigit, os.listdir("/proc")):
        try:
            with open(f"/proc/{name}/stat", "rb", buffering=0) as file:
                fields = file.read(1024).rpartition(b")")[2].split()
            table.append((int(name), int(fields[1]), int(fields[2])))
        except (OSError, IndexError):
            continue
    return table


def find(group: int) -> list[int]:
    """This process's descendants. Where orphans are not adopted, members of the job's `group` stand in for them."""
    children: dict[int, list[int]] = {}
    for pid, parent, own_group in _process_table():
        children.setdefault(os.getpid() if _prctl is None and own_group == group else parent, []).append(pid)
    found = children.pop(os.getpid(), [])
    for pid in found:
        found += children.pop(pid, ())
    return found


def are_gone(group: int) -> bool:
    """For a process with no child left."""
    return _prctl is not None or not find(group)


def send(pids: list[int], *numbers: int) -> None:
    for number in numbers:
        for pid in pids:
            try:
                os.kill(pid, number)
            except (ProcessLookupError, PermissionError):
                continue


def _caught(pid: int) -> int:
    try:
        with open(f"/proc/{pid}/status", "rb") as file:
            return next(int(line.split()[1], 16) for line in file if line.startswith(b"SigCgt:"))
    except (OSError, StopIteration):
        return 0


def listeners_for(number: int, main: int) -> list[int]:
    """Who should get a warning signal: those that handle it, since it would kill a wrapper that does not."""
    masks = {pid: mask for pid in find(main) if (mask := _caught(pid)) >> (number - 1) & 1}
    # A shell with an EXIT trap catches every signal, even this obscure one, only to run the trap and die.
    deliberate = [pid for pid, mask in masks.items() if not mask >> (signal.SIGVTALRM - 1) & 1]
    return deliberate or list(masks) or [main]
