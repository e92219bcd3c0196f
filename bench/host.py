"""The machine on which the figures are taken."""

import os
import platform
import tempfile
import time
from statistics import median

from bench.figures import duration
from gflow.machine.host import core_count


def _fsync_secs() -> float:
    samples = []
    with tempfile.TemporaryFile() as file:
        for _ in range(100):
            began = time.perf_counter()
            os.write(file.fileno(), bytes(4096))
            os.fsync(file.fileno())
            samples.append(time.perf_counter() - began)
    return median(samples)


def describe() -> str:
    return (
        f"{core_count()} cores ({platform.machine()}) at load {os.getloadavg()[0]:.1f},"
        f" {platform.system()} {platform.release()}, Python {platform.python_version()}."
        f" The queues' state is under {tempfile.gettempdir()} ($TMPDIR),"
        f" where appending 4 KiB with fsync takes {duration(_fsync_secs())} (median)."
    )
