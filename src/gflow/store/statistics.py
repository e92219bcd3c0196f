"""What counts and statistics read: indexes, and a few columns of the jobs, never their specs.

No counter table is kept, because any trigger on inserted jobs doubles the cost of storing a large submission.
"""

import json
from collections.abc import Iterator, Sequence
from typing import Literal

from gflow.model.states import State
from gflow.store.database import Store
from gflow.store.rows import AMONG

By = Literal["user", "project"]
Facts = tuple[int, str, str | None, str, int, float, float | None, float | None, str | None, str | None, str | None]
"""Id, user, project, state, GPUs asked for, the three times, preempted runs, GPU ids, and a GPU job's measures."""

_ENTRIES_AT_ONCE = 20_000


def facts(store: Store, ids: Sequence[int]) -> list[Facts]:
    select = (
        "SELECT id, user, project, state, gpus, submitted_at, started_at, finished_at, preempted_runs, gpu_ids,"
        f" CASE WHEN gpus THEN measured END FROM jobs WHERE id {AMONG}"
    )
    return store.connection.execute(select, (json.dumps(ids),)).fetchall()


def held_count(store: Store) -> int:
    count: int = store.connection.execute("SELECT count(*) FROM jobs WHERE state = ?", (str(State.HOLD),)).fetchone()[0]
    return count


def counts(store: Store) -> Iterator[list[tuple[str, State, int]]]:
    """Pages of (user, state, count), from the index alone. One pair's count may come in several parts."""
    execute = store.connection.execute
    span = "FROM jobs INDEXED BY jobs_by_user WHERE user = ? AND state = ? AND id > ?"
    page: list[tuple[str, State, int]] = []
    work = 0
    user = execute("SELECT min(user) FROM jobs").fetchone()[0]
    while user is not None:
        for state in State:
            after: int | None = 0
            while after is not None:
                values = (user, str(state), after)
                last = execute(f"SELECT id {span} ORDER BY id LIMIT 1 OFFSET {_ENTRIES_AT_ONCE - 1}", values).fetchone()
                count = _ENTRIES_AT_ONCE if last else execute(f"SELECT count(*) {span}", values).fetchone()[0]
                after = last and last[0]
                if count:
                    page.append((user, state, count))
                work += count + 100  # a look-up costs about as much as that many entries
                if work >= _ENTRIES_AT_ONCE:
                    yield page
                    page, work = [], 0
        user = execute("SELECT min(user) FROM jobs WHERE user > ?", (user,)).fetchone()[0]
    yield page
