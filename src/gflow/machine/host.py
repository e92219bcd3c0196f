"""Facts about the host that need no driver."""

import os
import platform
import sys
from contextlib import suppress

import psutil


def memory_mb() -> int:
    return int(psutil.virtual_memory().total) >> 20


def core_count() -> int:
    return len(os.sched_getaffinity(0)) if sys.platform == "linux" else os.cpu_count() or 1


def is_apple_silicon() -> bool:
    return sys.platform == "darwin" and platform.machine() == "arm64"


def boot_id() -> str:
    try:
        with open("/proc/sys/kernel/random/boot_id") as file:
            return file.read().strip()
    except OSError:
        import subprocess

        return subprocess.run(["sysctl", "-n", "kern.bootsessionuuid"], capture_output=True, text=True).stdout.strip()


def start_time(pid: int) -> int | None:
    """Tells a process from a later one of the same pid. On Linux it is what gflow records, in clock ticks."""
    with suppress(OSError, psutil.Error):
        if not psutil.LINUX:
            return int(psutil.Process(pid).create_time())
        with open(f"/proc/{pid}/stat", "rb") as file:
            return int(file.read().rpartition(b")")[2].split()[19])
    return None


def is_alive(process: psutil.Process) -> bool:
    try:
        return process.is_running() and process.status() != psutil.STATUS_ZOMBIE
    except psutil.Error:
        return False


def lineage(pid: int) -> tuple[str, set[int]] | None:
    """A process's name and its ancestors' pids, or None if this pid namespace does not have it."""
    try:
        process = psutil.Process(pid)
        return process.name(), {parent.pid for parent in process.parents()}
    except (psutil.Error, OSError, OverflowError):
        return None
