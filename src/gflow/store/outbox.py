"""Notifications that wait to be delivered: one numbered line for each endpoint."""

from collections.abc import Collection, Iterable, Sequence

from gflow.store.database import Store

MAX_PENDING = 10_000
"""For each endpoint, so that one which is down costs the others nothing."""


def add(store: Store, endpoint: str, letters: Sequence[bytes], after: int) -> bool:
    """Numbers them from past `after`, in the open transaction. Returns whether older ones had to make room."""
    connection = store.write()
    stored = connection.execute("SELECT max(number) FROM outbox WHERE endpoint = ?", (endpoint,)).fetchone()[0]
    last = max(after, stored or 0)
    kept = letters[-MAX_PENDING:]
    rows = ((endpoint, number, letter) for number, letter in enumerate(kept, last + 1))
    connection.executemany("INSERT INTO outbox VALUES (?, ?, ?)", rows)
    trim = "DELETE FROM outbox WHERE endpoint = ? AND number <= ?"
    return connection.execute(trim, (endpoint, last + len(kept) - MAX_PENDING)).rowcount > 0 or len(kept) < len(letters)


def following(store: Store, endpoint: str, after: int) -> tuple[int, bytes] | None:
    query = "SELECT number, letter FROM outbox WHERE endpoint = ? AND number > ? ORDER BY number LIMIT 1"
    row: tuple[int, bytes] | None = store.connection.execute(query, (endpoint, after)).fetchone()
    return row


def pending(store: Store) -> dict[str, int]:
    return dict(store.connection.execute("SELECT endpoint, count(*) FROM outbox GROUP BY endpoint"))


def remove(store: Store, letters: Collection[tuple[str, int]]) -> None:
    _delete(store, "endpoint = ? AND number = ?", letters)


def discard(store: Store, endpoint: str) -> None:
    _delete(store, "endpoint = ?", [(endpoint,)])


def _delete(store: Store, condition: str, values: Iterable[Sequence[object]]) -> None:
    """Commits without a sync. A power cut may undo it, which at worst sends these again."""
    store.connection.execute("PRAGMA synchronous = NORMAL")
    try:
        store.write().executemany(f"DELETE FROM outbox WHERE {condition}", values)
        store.commit()
    except BaseException:
        store.rollback()
        raise
    finally:
        store.connection.execute("PRAGMA synchronous = FULL")
