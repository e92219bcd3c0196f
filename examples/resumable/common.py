"""What the three recipes share. Copy it along with the one that you use."""

import multiprocessing
import os
import signal
import threading
from pathlib import Path

CHECKPOINTS = Path("checkpoints", os.environ.get("GFLOW_JOB_ID", "local"))
STOPPED = 128 + signal.SIGTERM
"""The exit code of a run that saved and left early. With 0, whatever follows would take the training for complete."""


def shield_workers() -> None:
    """Makes the processes forked from now on, such as a DataLoader's workers, take TERM from their parent alone.

    The queue sends TERM to every process of a job, and a worker's death raises in the main process wherever it is, even
    halfway through saving. Workers cannot just ignore TERM: Python ends them with it at exit, and would wait for ever.
    """
    term = {signal.SIGTERM}

    def obey_parent() -> None:
        while signal.sigwaitinfo(term).si_pid != os.getppid():
            pass
        os._exit(0)

    multiprocessing.set_start_method("fork", force=True)
    os.register_at_fork(
        before=lambda: signal.pthread_sigmask(signal.SIG_BLOCK, term),
        after_in_parent=lambda: signal.pthread_sigmask(signal.SIG_UNBLOCK, term),
        after_in_child=lambda: threading.Thread(target=obey_parent, daemon=True).start(),
    )


def sync(*paths: Path) -> None:
    for path in paths:
        descriptor = os.open(path, os.O_RDONLY)
        os.fsync(descriptor)
        os.close(descriptor)


def commit(partial: Path, path: Path) -> None:
    """Renames a file so that a KILL or a power cut leaves the whole old one or the whole new one."""
    sync(partial)
    partial.replace(path)
    sync(path.parent)
