"""Each run's private scratch directory. Its name holds the run's mark, by which a later daemon finds it."""

import logging
import os
import stat
import subprocess
from contextlib import suppress

from gflow.machine.accounts import Account
from gflow.machine.run_as import is_another
from gflow.model.errors import Unavailable
from gflow.model.text.encoding import printable

log = logging.getLogger(__name__)

_REMOVE = 'chmod -R u+rwX -- "$1"; rm -rf -- "$1"'  # neither follows a link inside it


def make(parent: str, mark: str, uid: int) -> str:
    path = os.path.join(parent, f"gflow-{mark}-{os.urandom(4).hex()}")  # so that nobody can take the name first
    try:
        os.mkdir(path, 0o700)
        if is_another(uid):
            os.chown(path, uid, -1, follow_symlinks=False)
    except OSError as error:
        raise Unavailable(f"its scratch directory cannot be made in {parent} (scratch.dir): {error.strerror}") from None
    return path


def existing(parent: str, instance: str) -> dict[str, str]:
    """The mark of each, by its path."""
    with suppress(OSError):
        names = (name for name in os.listdir(parent) if name.startswith(f"gflow-{instance}."))
        return {os.path.join(parent, name): name.split("-")[1] for name in names}
    return {}


def remove_if_empty(path: str) -> bool:
    try:
        os.rmdir(path)
    except OSError as error:
        return isinstance(error, FileNotFoundError)
    return True


def remove(path: str) -> None:
    """Blocks. What is inside goes with the rights of the directory's owner, and so can harm nothing else."""
    with suppress(OSError, KeyError):
        status = os.lstat(path)
        if stat.S_ISDIR(status.st_mode):
            rights = Account(status.st_uid).for_child({}) if is_another(status.st_uid) else {}
            command = ["/bin/sh", "-c", _REMOVE, "sh", path]
            subprocess.run(command, stdin=subprocess.DEVNULL, stderr=subprocess.DEVNULL, cwd="/", **rights)
    if not remove_if_empty(path):
        log.warning("The scratch directory %s cannot be removed", printable(path))
