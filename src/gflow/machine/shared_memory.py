"""Files in /dev/shm that no process uses any more. They hold memory until somebody removes them."""

import os
import stat
import time
from contextlib import suppress

import psutil

DIRECTORY = "/dev/shm"
_LEFT_FOR_SECS = 3600


def left_behind(directory: str = DIRECTORY) -> dict[str, int]:
    """Their sizes. Only root can tell for other accounts' files."""
    found = {}
    with suppress(OSError):
        for entry in os.scandir(directory):
            status = entry.stat(follow_symlinks=False)
            is_old = time.time() - status.st_mtime > _LEFT_FOR_SECS
            if stat.S_ISREG(status.st_mode) and is_old and os.geteuid() in (0, status.st_uid):
                found[entry.path] = status.st_blocks * 512
    for process in psutil.process_iter() if found else ():
        with suppress(psutil.Error, OSError):
            for path in (*(each.path for each in process.memory_maps()), *(f.path for f in process.open_files())):
                found.pop(path, None)
    return found
