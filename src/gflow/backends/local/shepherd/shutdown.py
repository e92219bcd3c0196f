"""How a shepherd learns that systemd is ending its job, as at a shutdown. Standard library only.

In the jobs' scope, systemd is told to send `STOP_SIGNAL` in the place of TERM. Programs ignore that signal, so the
shepherd hears of the shutdown before its job can exit, and ends the job with the job's own grace time. Without a scope,
systemd sends TERM to the shepherd and the job together. From any other sender both signals mean nothing: a shepherd
must survive a `pkill python`.
"""

import ctypes
import os
import signal
import struct
import sys

from gflow.machine import procfs

STOP_SIGNAL = signal.SIGURG

_SIGNALS = (STOP_SIGNAL, signal.SIGTERM)
_SIGINFO_BYTES = 128


class Listener:
    """Python's handlers are not told the sender, so the signals are blocked and read from a signalfd.

    After a fork, the same descriptor gives the child its own signals.
    """

    def __init__(self) -> None:
        self.descriptors: list[int] = []
        """To wait on. Empty where there is no systemd to hear from."""
        if sys.platform == "linux":
            mask = (ctypes.c_ulong * 16)(sum(1 << (number - 1) for number in _SIGNALS))
            signal.pthread_sigmask(signal.SIG_BLOCK, _SIGNALS)
            if (descriptor := ctypes.CDLL(None).signalfd(-1, mask, os.O_CLOEXEC | os.O_NONBLOCK)) >= 0:
                self.descriptors.append(descriptor)

    def read(self) -> int | None:
        """Once a descriptor is readable: the signal, if the system's or the user's service manager sent it."""
        number, sender = struct.unpack_from("=I8xI", os.read(self.descriptors[0], _SIGINFO_BYTES))
        return int(number) if sender == 1 or procfs.name(sender) == "systemd" else None
