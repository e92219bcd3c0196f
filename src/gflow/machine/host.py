"""Facts about the host that need no driver."""

import os
import platform
import sys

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


def lineage(pid: int) -> tuple[str, set[int]] | None:
    """A process's name and its ancestors' pids, or None if this pid namespace does not have it."""
    try:
        process = psutil.Process(pid)
        return process.name(), {parent.pid for parent in process.parents()}
    except (psutil.Error, OSError, OverflowError):
        return None
