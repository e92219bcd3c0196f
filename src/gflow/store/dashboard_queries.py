"""What the dashboard reads: sorted lists with counts, the runs of a period, and a sweep's outcomes.

Each is a generator that reads a bounded stretch of an index at a time, with no statement open in between.
"""

from collections.abc import Iterator, Sequence
from typing import Any, Literal, NamedTuple

from msgspec import Struct

from gflow.model.job import PastRun
from gflow.model.limits import MAX_ID
from gflow.model.states import State
from gflow.store import rows
from gflow.store.database import Store

Column = Literal["id", "name", "user", "project", "state", "gpus", "started", "ended", "runtime"]

_STRETCH = 2000
_ROWS_AT_ONCE = 500
_COUNTED_AT_LEAST = 10_000
_KEYS: dict[Column, str] = {
    "id": "id",
    "name": "lower(coalesce(name_suffix, ''))",
    "user": "user",
    "project": "coalesce(project, '')",
    "state": "state",
    "gpus": "gpus",
    "started": "coalesce(started_at, 0)",
    "ended": "coalesce(finished_at, 0)",
    "runtime": "coalesce(coalesce(finished_at, :now) - started_at, -1)",
}
_NAME = "lower('gjob-' || id || coalesce('-' || name_suffix, '') || ' ' || coalesce(CAST(name AS TEXT), ''))"
# These two are spelled as in the index jobs_by_gpu_use.
_LAST_USE = "coalesce(finished_at, 1e18)"
_USED_A_GPU = "(gpu_ids <> '' OR preempted_runs IS NOT NULL)"


class PageFilter(Struct, frozen=True, kw_only=True):
    states: Sequence[State] = tuple(State)
    user: str | None = None
    project: str | None = None
    sweep: int | None = None
    """Its current jobs, without those that a retry or redo replaced."""
    text: str | None = None
    """Part of the name, which holds the id."""


class _Stretch(NamedTuple):
    source: str
    """FROM and WHERE."""
    values: dict[str, object]


def _stretches(
    store: Store, wanted: PageFilter, state: State, size: int, descending: bool = False
) -> Iterator[_Stretch]:
    given = {"sweep": wanted.sweep, "project": wanted.project, "user": wanted.user}
    columns = [column for column, value in given.items() if value is not None]
    indexed = ["state = :state", *(f"{column} = :{column}" for column in columns[:1]), "id BETWEEN :low AND :high"]
    span = f"FROM jobs INDEXED BY jobs_by_{(columns or ['state'])[0]} WHERE {' AND '.join(indexed)}"
    others = [f"{column} = :{column}" for column in columns[1:]]
    others += ["replaced_by IS NULL"] * (wanted.sweep is not None)
    others += [f"instr({_NAME}, lower(:text))"] * bool(wanted.text)
    values: dict[str, object] = {**given, "state": str(state), "text": wanted.text, "low": 1, "high": MAX_ID}
    find_edge = f"SELECT id {span} ORDER BY id {'DESC' if descending else 'ASC'} LIMIT 1 OFFSET {size - 1}"
    near, far, step = ("high", "low", -1) if descending else ("low", "high", 1)
    while True:
        edge = store.connection.execute(find_edge, values).fetchone()
        yield _Stretch(" AND ".join([span, *others]), values | ({far: edge[0]} if edge else {}))
        if not edge:
            return
        values[near] = edge[0] + step


def matching(store: Store, wanted: PageFilter) -> Iterator[list[int]]:
    """Pages of ids, state by state."""
    for state in wanted.states:
        for source, values in _stretches(store, wanted, state, _ROWS_AT_ONCE):
            yield [job_id for (job_id,) in store.connection.execute(f"SELECT id {source} ORDER BY id", values)]


def count(store: Store, state: State) -> int:
    """For the live states, which are bounded by what the daemon holds in memory."""
    found: int = store.connection.execute("SELECT count(*) FROM jobs WHERE state = ?", (str(state),)).fetchone()[0]
    return found


class Ranking:
    """The first `needed` matches in the order of one column, with ties in the order of ids."""

    def __init__(self, column: Column, descending: bool, needed: int, now: float) -> None:
        self._column, self._descending, self._needed, self._now = column, descending, needed, now
        self._best: list[tuple[Any, int]] = []
        self.total = 0
        self.total_is_exact = True

    @property
    def ids(self) -> list[int]:
        return list(dict.fromkeys(job_id for _, job_id in self._best))  # one that moved on meanwhile was seen twice

    def gather(self, store: Store, wanted: PageFilter) -> Iterator[None]:
        """When sorted by id it stops once the page is full, so that its cost does not grow with the history."""
        for state in wanted.states:
            seen = 0
            for stretch in _stretches(store, wanted, state, _STRETCH, self._descending):
                matches = store.connection.execute(f"SELECT count(*) {stretch.source}", stretch.values).fetchone()[0]
                if self._column == "id" and matches and seen >= max(self._needed, _COUNTED_AT_LEAST):
                    self.total_is_exact = False
                    break
                if matches and (self._column != "id" or seen < self._needed):
                    self._take_best(store, stretch)
                seen += matches
                yield None
            self.total += seen

    def _take_best(self, store: Store, stretch: _Stretch) -> None:
        key, (order, ahead) = _KEYS[self._column], ("DESC", ">") if self._descending else ("ASC", "<")
        values, beats_the_last = stretch.values | {"now": self._now}, ""
        if len(self._best) == self._needed:
            values["key"], values["last"] = self._best[-1]
            beats_the_last = f"AND ({key}, id) {ahead} (:key, :last)"
        select = f"SELECT {key}, id {stretch.source} {beats_the_last} ORDER BY 1 {order}, 2 {order}"
        if found := store.connection.execute(f"{select} LIMIT {self._needed}", values).fetchall():
            self._best = sorted(self._best + found, reverse=self._descending)[: self._needed]


class GpuUse(NamedTuple):
    job: int
    name_suffix: str | None
    user: str
    state: State
    gpus: tuple[int, ...]
    started_at: float | None
    finished_at: float | None
    preempted_runs: tuple[PastRun, ...]


def gpu_uses(store: Store, since: float) -> Iterator[list[GpuUse]]:
    """Pages of the jobs that have had a GPU: the live ones, then by falling end, back to `since`."""
    select = (
        f"SELECT id, name_suffix, user, state, gpu_ids, started_at, finished_at, preempted_runs, {_LAST_USE}"
        f" FROM jobs INDEXED BY jobs_by_gpu_use WHERE {_USED_A_GPU} AND {_LAST_USE} BETWEEN :since AND :until"
        f" AND ({_LAST_USE} < :until OR id < :below) ORDER BY {_LAST_USE} DESC, id DESC LIMIT {_ROWS_AT_ONCE}"
    )
    values = {"since": since, "until": float("inf"), "below": 0}
    while found := store.connection.execute(select, values).fetchall():
        yield [
            GpuUse(
                job_id,
                suffix,
                user,
                State(state),
                tuple(map(int, gpus.split(","))) if gpus else (),
                started,
                finished,
                rows.decode_runs(preempted) if preempted else (),
            )
            for job_id, suffix, user, state, gpus, started, finished, preempted, _ in found
        ]
        values["until"], values["below"] = found[-1][-1], found[-1][0]


class TaskOutcome(NamedTuple):
    job: int
    state: State
    run_secs: float | None
    """None until it has run and ended."""
    parameters: dict[str, bytes]
    results: bytes | None
    stopped_early: bool


def task_outcomes(store: Store, sweep: int) -> Iterator[list[TaskOutcome]]:
    """Pages of a sweep's current jobs. Work moves on through the states in this order, so none is passed over."""
    for state in (State.HOLD, *(state for state in State if state is not State.HOLD)):
        for source, values in _stretches(store, PageFilter(sweep=sweep), state, _ROWS_AT_ONCE):
            found = store.connection.execute(
                f"SELECT id, finished_at - started_at, parameters, results, stopped_early {source}", values
            )
            yield [
                TaskOutcome(
                    job_id,
                    state,
                    seconds,
                    rows.decode_parameters(parameters) if parameters else {},
                    results,
                    bool(early),
                )
                for job_id, seconds, parameters, results, early in found
            ]
