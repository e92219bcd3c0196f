"""Starting a program as the leader of a new session, with nothing of this process's signal handling.

A child that must join cgroups, change its account or take other limits needs a fork and an exec. Any other is started
with `os.posix_spawn`, which takes a quarter of the time.
"""

import errno
import os
import signal
from collections.abc import Callable
from contextlib import suppress

Enter = Callable[[], None]
Streams = dict[int, int | str]
"""For each standard stream, a descriptor or the path of a terminal."""

# An exec resets the signals that have a handler. It keeps those that Python or `nohup` ignores.
_IGNORED = [number for number in signal.valid_signals() if signal.getsignal(number) is signal.SIG_IGN]


def spawn(path: str, words: list[str], environment: dict[str, str], streams: Streams, enter: Enter | None) -> int:
    """`enter` runs in the child, just before the exec, and must call `reset_signals`."""
    if enter is None:
        actions = [
            (os.POSIX_SPAWN_OPEN, target, source, os.O_RDWR, 0)
            if isinstance(source, str)
            else (os.POSIX_SPAWN_DUP2, source, target)
            for target, source in streams.items()
        ]
        with suppress(NotImplementedError):  # conda-forge's Python cannot start a session this way
            return os.posix_spawn(
                path, words, environment, file_actions=actions, setsid=True, setsigdef=_IGNORED, setsigmask=()
            )
    return _fork_and_exec(path, words, environment, streams, enter or reset_signals)


def _fork_and_exec(path: str, words: list[str], environment: dict[str, str], streams: Streams, enter: Enter) -> int:
    reading, writing = os.pipe()
    pid = os.fork()
    if pid == 0:
        try:
            os.setsid()
            _take_streams(streams)
            enter()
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


def reset_signals() -> None:
    """In a forked child."""
    signal.set_wakeup_fd(-1)
    for number in (*_IGNORED, signal.SIGHUP, signal.SIGINT, signal.SIGTERM):
        signal.signal(number, signal.SIG_DFL)
    signal.pthread_sigmask(signal.SIG_SETMASK, ())


def _take_streams(streams: Streams) -> None:
    """A session leader that opens a terminal by name gets it as its own, and with it Ctrl-C and job control."""
    for target, source in streams.items():
        os.dup2(os.open(source, os.O_RDWR) if isinstance(source, str) else source, target)
