"""The commands that the job's owner runs inside it with `gjob exec`."""

import fcntl
import os
import signal
import termios
from collections.abc import Callable, Iterable

from gflow.backends.local.protocol import Lines, Message
from gflow.backends.local.shepherd import descendants
from gflow.backends.local.shepherd.program import SHELLS, find_bash
from gflow.machine import procfs


class Execs:
    def __init__(self, directory: str, environment: dict[str, str], enter: Callable[[], None]) -> None:
        self._directory, self._environment, self._enter = directory, environment, enter
        self.peers: dict[int, Lines] = {}
        """By the pid of the command that each asked for."""

    def start(self, request: Message, peer: Lines) -> None:
        """It never waits for the child, which its owner could stop or hang. So the child reports its own failures."""
        try:
            if len(peer.descriptors) in (1, 3):
                if (pid := os.fork()) == 0:
                    self._become(request, peer.descriptors)
                self.peers[pid] = peer
        finally:
            peer.close_descriptors()

    def _become(self, request: Message, descriptors: list[int]) -> None:
        """One descriptor is a terminal of its own, and three are its streams."""
        code, doing = 126, "run a command in the job"
        try:
            os.setsid()
            copies = [fcntl.fcntl(each, fcntl.F_DUPFD_CLOEXEC, 3) for each in descriptors]
            for target in range(3):
                os.dup2(copies[target % len(copies)], target)
            self._enter()
            if len(copies) == 1:
                fcntl.ioctl(0, termios.TIOCSCTTY, 0)
            environment = self._environment | ({"TERM": request["term"]} if request.get("term") else {})
            doing = f"enter {self._directory}"
            os.chdir(self._directory)
            words = request["words"] or [environment.get("SHELL") or find_bash(environment)]
            doing = f"run {words[0]!r}"
            os.execvpe(words[0], words, environment)
        except BaseException as error:
            code = 127 if isinstance(error, FileNotFoundError) else code
            os.write(2, os.fsencode(f"Error: cannot {doing}: {getattr(error, 'strerror', error)}\n"))
        finally:
            os._exit(code)

    def signal(self, peer: Lines, number: int) -> None:
        descendants.send([-pid for pid, asker in self.peers.items() if asker is peer], number)

    def hang_up(self, peer: Lines) -> None:
        """As when a terminal is closed. What the command has detached stays in the job."""
        for number in (signal.SIGHUP, signal.SIGCONT):
            self.signal(peer, number)


def hang_up_idle_shells(pids: Iterable[int]) -> None:
    """A shell at its prompt ignores TERM. One that still has a child is left, since it would pass the HUP on."""
    trees = procfs.Trees()
    shells = [pid for pid in pids if procfs.name(pid) in SHELLS and procfs.ignores(pid, signal.SIGTERM)]
    descendants.send([pid for pid in shells if not trees.children(pid)], signal.SIGHUP)
