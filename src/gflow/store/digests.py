"""Sums over blocks of ended jobs. They are a cache: any may be deleted, and must be when one of its jobs changes."""

import json
import sqlite3
from collections.abc import Iterable, Iterator
from contextlib import contextmanager

from gflow.model.states import LIVE
from gflow.store.database import Store
from gflow.store.rows import AMONG

BLOCK = 1024
"""Block N has the ids from N times this."""


PEAKS = "peaks"
"""The setting that has the most GPUs in use at once. It is a cache too."""


def stored(store: Store, block: int) -> bytes | None:
    row = store.connection.execute("SELECT body FROM digests WHERE block = ?", (block,)).fetchone()
    return None if row is None else bytes(row[0])


def missing(store: Store) -> list[int]:
    """Of the blocks that can get no new job."""
    return sorted(
        set(range(store.next_id // BLOCK)) - {row[0] for row in store.connection.execute("SELECT block FROM digests")}
    )


def settled_ids(store: Store, block: int) -> list[int] | None:
    """None while a job of the block is live."""
    span = (block * BLOCK, (block + 1) * BLOCK - 1)
    live = f"SELECT 1 FROM jobs INDEXED BY jobs_by_state WHERE state {AMONG} AND id BETWEEN ? AND ?"
    if store.connection.execute(live, (json.dumps(LIVE), *span)).fetchone():
        return None
    return [row[0] for row in store.connection.execute("SELECT id FROM jobs WHERE id BETWEEN ? AND ?", span)]


def save(store: Store, block: int, body: bytes) -> None:
    with _if_there_is_room(store):
        store.write().execute("INSERT OR REPLACE INTO digests VALUES (?, ?)", (block, body))


def save_peaks(store: Store, peaks: object) -> None:
    with _if_there_is_room(store):
        store.save_setting(PEAKS, peaks)


@contextmanager
def _if_there_is_room(store: Store) -> Iterator[None]:
    try:
        yield
        store.commit()
    except sqlite3.OperationalError:
        store.rollback()


def forget(store: Store, ids: Iterable[int]) -> None:
    """Within the transaction that changes these jobs."""
    if blocks := sorted({job_id // BLOCK for job_id in ids}):
        store.write().execute(f"DELETE FROM digests WHERE block {AMONG}", (json.dumps(blocks),))
