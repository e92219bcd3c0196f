"""Who can get at the files of a state directory."""

import os
import stat
from contextlib import suppress

from gflow.config.paths import StateDir, runtime_dir, serves_everyone

_PASSABLE = 0o711


def prepare(state: StateDir) -> None:
    """Lets everyone pass through root's directory to their own logs, once all in it is closed to them."""
    if not serves_everyone():
        return
    for path in (state.daemon_log, state.daemon_output):
        os.close(open_private(path, os.O_WRONLY | os.O_CREAT))
    for directory in (state.logs, state.runs, state.root):
        is_open = stat.S_IMODE(os.stat(directory).st_mode) == _PASSABLE
        for entry in os.scandir(directory) if directory == state.root or not is_open else ():
            if entry.path not in (state.logs, state.runs):
                _close(entry)
        os.chmod(directory, _PASSABLE)
    for path in (state.daemon_log, state.daemon_output):
        os.chmod(path, 0o600)


def remove_sockets(state: StateDir) -> None:
    """Needs the daemon to be gone. While they lie there, commands wait for it to come back."""
    for name in os.listdir(state.root):
        if name.startswith("gflowd-") and name.endswith(".sock"):
            os.unlink(os.path.join(state.root, name))
            with suppress(OSError):
                if serves_everyone():
                    os.unlink(os.path.join(runtime_dir(), name))
                    os.rmdir(runtime_dir())


def open_private(path: str, flags: int) -> int:
    return os.open(path, flags, 0o600)


def _close(entry: os.DirEntry[str]) -> None:
    with suppress(FileNotFoundError):
        mode = entry.stat(follow_symlinks=False).st_mode
        if not stat.S_ISLNK(mode) and mode & 0o077:
            os.chmod(entry.path, stat.S_IMODE(mode) & 0o700)
