"""Finding job ids. Each search walks indexes in id order, so a page costs what it holds."""

import json
import re
from bisect import bisect_left, bisect_right
from collections.abc import Collection, Iterator, Sequence
from heapq import merge
from itertools import groupby, islice

from msgspec import Struct

from gflow.model.job import name_suffix
from gflow.model.limits import MAX_ID
from gflow.model.states import State
from gflow.store.database import Store

_IDS_AT_ONCE = 500
_Scan = tuple[str, str, tuple[object, ...]]
"""An index, a condition that it serves, and that condition's values."""


class Query(Struct, frozen=True, kw_only=True):
    states: Sequence[State] = ()
    users: Sequence[str] = ()
    project: str | None = None
    group: str | None = None
    names: Sequence[str] = ()
    """Full names, or names as given at submission."""
    ids: Sequence[int] | None = None
    """In rising order."""
    created_after: float | None = None
    descending: bool = False


def pages(store: Store, query: Query, size: int) -> Iterator[list[int]]:
    """No statement stays open between two pages, so the store may be written to meanwhile."""
    low, high = 1, MAX_ID
    if query.created_after is not None:
        first = "SELECT min(id) FROM jobs INDEXED BY jobs_by_time WHERE submitted_at >= ?"
        low = store.connection.execute(first, (query.created_after,)).fetchone()[0] or high + 1
    while page := _page(store, query, low, high, size):
        yield page
        if len(page) < size:
            return
        low, high = (low, page[-1] - 1) if query.descending else (page[-1] + 1, high)


def newest_of(store: Store, user: str, back: int) -> int | None:
    found = _page(store, Query(users=[user], descending=True), 1, MAX_ID, back)
    return found[-1] if len(found) == back else None


def sweep_members(store: Store, sweep: int, states: Collection[State], replaced_too: bool) -> list[int]:
    current = "" if replaced_too else " AND replaced_by IS NULL"
    select = f"SELECT id FROM jobs WHERE sweep = ? AND state = ?{current}"
    return sorted(row[0] for state in states for row in store.connection.execute(select, (sweep, str(state))))


def _page(store: Store, query: Query, low: int, high: int, size: int) -> list[int]:
    filters, values = _filters(query)
    order = "DESC" if query.descending else "ASC"

    def walk(scan: _Scan) -> Iterator[int]:
        index, condition, own = scan
        select = f"SELECT id FROM jobs {index} WHERE {condition} AND id BETWEEN ? AND ?{filters} ORDER BY id {order}"
        found = store.connection.execute(f"{select} LIMIT ?", (*own, low, high, *values, size)).fetchall()
        return (row[0] for row in found)

    if query.ids is not None:
        span = range(bisect_left(query.ids, low), bisect_right(query.ids, high), _IDS_AT_ONCE)
        chunks = (query.ids[at : at + _IDS_AT_ONCE] for at in (reversed(span) if query.descending else span))
        return list(islice((job_id for chunk in chunks for job_id in walk(_by_ids(chunk))), size))
    in_order = merge(*map(walk, _scans(query)), reverse=query.descending)
    return list(islice((job_id for job_id, _ in groupby(in_order)), size))


def _by_ids(ids: Sequence[int]) -> _Scan:
    return "NOT INDEXED", "id IN (SELECT value FROM json_each(?))", (json.dumps(list(ids)),)


def _suffixes(query: Query) -> set[str]:
    return {name_suffix(name.encode(errors="replace")) for name in query.names}


def _scans(query: Query) -> list[_Scan]:
    states = [str(state) for state in query.states or State]
    if query.names:
        named = [int(match[1]) for name in query.names if (match := re.match(r"gjob-([0-9]{1,10})", name))]
        return [_by_ids(named), *(("INDEXED BY jobs_by_name", "name_suffix = ?", (n,)) for n in _suffixes(query))]
    if query.group is not None:
        return [("INDEXED BY jobs_by_group", "group_id = ?", (query.group,))]
    if query.project is not None:
        return [("INDEXED BY jobs_by_project", "project = ? AND state = ?", (query.project, s)) for s in states]
    if query.users:
        return [("INDEXED BY jobs_by_user", "user = ? AND state = ?", (u, s)) for u in query.users for s in states]
    if query.states:
        return [("INDEXED BY jobs_by_state", "state = ?", (state,)) for state in states]
    return [("NOT INDEXED", "1", ())]


def _filters(query: Query) -> tuple[str, list[object]]:
    among = "IN (SELECT value FROM json_each(?))"
    full_name = "'gjob-' || id || coalesce('-' || name_suffix, '')"
    conditions: list[tuple[str, list[object]]] = []
    # The plus signs keep SQLite from using these to choose how to walk the index.
    if query.states:
        conditions.append((f"+state {among}", [json.dumps(list(query.states))]))
    if query.users:
        conditions.append((f"+user {among}", [json.dumps(list(query.users))]))
    if query.names:
        names = [json.dumps(list(_suffixes(query))), json.dumps(list(query.names))]
        conditions.append((f"(+name_suffix {among} OR {full_name} {among})", [*names]))
    for condition, value in (
        ("+project = ?", query.project),
        ("+group_id = ?", query.group),
        ("+submitted_at >= ?", query.created_after),
    ):
        if value is not None:
            conditions.append((condition, [value]))
    return "".join(f" AND {text}" for text, _ in conditions), [value for _, own in conditions for value in own]
