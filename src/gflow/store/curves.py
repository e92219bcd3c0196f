"""Jobs' curves, each with how far its job's output has been read."""

from collections.abc import Mapping

from gflow.store.database import Store


def save(store: Store, curves: Mapping[int, tuple[bool, bytes]]) -> None:
    for job_id, (is_whole, body) in curves.items():
        store.write().execute("INSERT OR REPLACE INTO curves VALUES (?, ?, ?)", (job_id, is_whole, body))


def of_job(store: Store, job_id: int) -> bytes | None:
    row = store.connection.execute("SELECT body FROM curves WHERE job = ?", (job_id,)).fetchone()
    return None if row is None else bytes(row[0])


def in_progress(store: Store) -> list[int]:
    """The jobs whose output has not been read to its end."""
    return [job_id for (job_id,) in store.connection.execute("SELECT job FROM curves WHERE NOT is_whole")]
