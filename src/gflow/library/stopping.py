"""Lets a job's own program hear that it is being stopped."""

import ctypes
import os
import signal
import threading
from types import FrameType

_listening = _requested = False


def stop_requested() -> bool:
    """Whether the queue has asked this job to stop. Outside a job, whether this process has had a TERM.

    The first call, which must be in the main thread, keeps TERM from ending the process. It leaves another library's
    handler in place, and a later one may replace its own. A forked child makes its own first call.
    """
    stop_file = os.environ.get("GFLOW_STOP_FILE")
    if not _listening:
        _listen(is_in_a_job=stop_file is not None)
    return _requested or (stop_file is not None and os.path.exists(stop_file))


def _listen(is_in_a_job: bool) -> None:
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

    if not _has_a_handler() or (callable(earlier) and not is_in_a_job):
        signal.signal(signal.SIGTERM, note)
        os.register_at_fork(after_in_child=forget)
    _listening = True


def _has_a_handler() -> bool:
    """`signal.getsignal` does not see one that was installed from C, as JAX's is."""
    present = ctypes.PYFUNCTYPE(ctypes.c_size_t, ctypes.c_int)(("PyOS_getsig", ctypes.pythonapi))(signal.SIGTERM)
    return present not in (signal.SIG_DFL, signal.SIG_IGN)
