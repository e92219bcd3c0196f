"""Starting a program as the leader of a new session, with nothing of this process's signal handling."""

import errno
import os
import signal
from collections.abc import Callable, Sequence
from typing import Any

FileActions = Sequence[tuple[Any, ...]]

_EVERY_SIGNAL = signal.valid_signals() - {signal.SIGKILL, signal.SIGSTOP}


def spawn(
    path: str, words: list[str], environment: dict[str, str], actions: FileActions, enter: Callable[[], None] | None
) -> int:
    """`enter` runs in the child, which then takes a fork and half a millisecond more."""
    if enter is None:
        return os.posix_spawn(
            path, words, environment, file_actions=actions, setsid=True, setsigdef=_EVERY_SIGNAL, setsigmask=()
        )
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            _prepare(actions, enter)
            os.execve(path, words, environment)
        except BaseException as error:
            os.write(writing, bytes([getattr(error, "errno", None) or errno.EINVAL]))
        finally:
            os._exit(127)
    os.close(writing)
    failure = os.read(reading, 1)
    os.close(reading)
    if failure:
        os.waitpid(pid, 0)
        raise OSError(failure[0], os.strerror(failure[0]))
    return pid


def _prepare(actions: FileActions, enter: Callable[[], None]) -> None:
    signal.set_wakeup_fd(-1)
    for number in _EVERY_SIGNAL:
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())
    os.setsid()
    enter()
    for kind, *details in actions:
        if kind == os.POSIX_SPAWN_OPEN:
            os.dup2(os.open(*details[1:]), details[0])
        else:
            os.dup2(*details)
