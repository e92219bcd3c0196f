"""Lets a job's own program hear that it is being stopped."""

import os
import signal
import threading
from types import FrameType

_listening = _requested = False


def stop_requested() -> bool:
    """Whether this process has had a TERM since the first call, in a job or outside one.

    The first call, which must be in the main thread, installs the handler. Until then TERM ends the process as usual.
    An earlier handler is still called, and a later one replaces this one. A forked child makes its own first call.
    """
    if not _listening:
        _listen()
    return _requested


def _listen() -> None:
    global _listening  # noqa: PLW0603
    if threading.current_thread() is not threading.main_thread():  # an answer of False would lose the job's work
        raise RuntimeError("the first call of gflow.stop_requested() must be in the main thread")
    earlier = signal.getsignal(signal.SIGTERM)

    def note(number: int, frame: FrameType | None) -> None:
        global _requested  # noqa: PLW0603
        _requested = True
        if callable(earlier):
            earlier(number, frame)

    def forget() -> None:
        """multiprocessing ends its children with TERM and waits for them, so they must not inherit the handler."""
        global _listening, _requested  # noqa: PLW0603
        if signal.getsignal(signal.SIGTERM) is note:
            signal.signal(signal.SIGTERM, signal.SIG_DFL if earlier is None else earlier)
            _listening = _requested = False

    signal.signal(signal.SIGTERM, note)
    os.register_at_fork(after_in_child=forget)
    _listening = True
