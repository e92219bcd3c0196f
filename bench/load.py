"""A long history, and what other callers feel of a long request."""

import sqlite3
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing
from typing import TypeVar

from bench.queues import HttpQueue, Ours

_T = TypeVar("_T")
_HISTORY = """
WITH RECURSIVE counter(n) AS (SELECT 1 UNION ALL SELECT n + 1 FROM counter WHERE n < :count),
    starts AS (SELECT n, :now - 60 * (:count + 1 - n) AS at FROM counter)
INSERT INTO jobs (
    id, sweep, submitted_at, attempt, spec, state, dependencies_met, backend, run, gpu_ids, started_at, finished_at,
    exit_code, gpus, user, name, name_suffix, measured
)
SELECT n + 1, n + 1, at, 1, 1, iif(n % 7, 'Finished', 'Failed'), 0, 'local', 1, CAST(n % 8 AS TEXT),
    at, at + n * 7919 % 5999 / 100.0,
    n % 7 = 0, 1, 'u' || (n % 10), CAST('train' AS BLOB), 'train',
    '{"cpu_secs":31.5,"peak_memory_mb":2048,"watched_gpu_secs":20.0,"busy_gpu_secs":15.0}' FROM starts
"""


def add_history(queue: Ours, count: int) -> None:
    """After its first job: a job on one of 8 GPUs for each minute up to now, written straight into the database."""
    queue.time("gflowd", "stop")
    with closing(sqlite3.connect(queue.lab.state / "gflow.db")) as database, database:
        database.execute(_HISTORY, {"count": count, "now": time.time() - 60})
    queue.start()


def others_wait(queue: HttpQueue, work: Callable[[], _T]) -> tuple[_T, float]:
    """The work's result, and the slowest of the calls to /health that were made every 20 ms meanwhile."""
    with ThreadPoolExecutor(1) as pool:
        result, waits = pool.submit(work), []
        while not (waits and result.done()):
            waits.append(queue.time_get("/health"))
            time.sleep(0.02)
    return result.result(), max(waits)
