"""The listing for people: one table, a table for each state, or a tree."""

from __future__ import annotations

from argparse import Namespace
from collections.abc import Collection, Iterable, Sequence

from gflow.cli import table
from gflow.cli.gqueue.columns import CELLS
from gflow.cli.gqueue.selection import Listing
from gflow.client.client import Client
from gflow.model.states import ENDED, WAITING, State

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json

_MARK = "○"
_MARK_STYLE = "32"
_STATE_STYLES = {"R": "1;32", "PD": "3", "H": "1", "CD": "2", "F": "1;31", "CA": "9", "TO": "4"}


def _marked(client: Client, options: Namespace, jobs: list[Json]) -> set[int]:
    """The jobs that there is something to attach to."""
    started = [job for job in jobs if job["started_at"]]
    if options.tmux:
        return {job["id"] for job in jobs}
    if not started or client.call("GET", "/status")["executor"] != "tmux":
        return {job["id"] for job in started if job.get("alive")}
    from gflow.cli.tmux import session_names

    sessions = session_names()
    return {job["id"] for job in started if job["run_name"] in sessions}


class _Layout:
    def __init__(self, fields: Sequence[str], marked: Collection[int]) -> None:
        self._fields, self._marked = fields, marked

    def _cell(self, field: str, job: Json | None, label: str | None) -> str:
        if field == "JOBID" and label:
            return label
        if job is None:
            return "-"
        text = CELLS[field](job) if field in CELLS else ""
        return f"{text} {_MARK}" if field == "NAME" and job["id"] in self._marked else text

    def _paint(self, column: int, cell: str) -> str:
        text = cell.rstrip()
        if self._fields[column] == "ST" and text in _STATE_STYLES:
            return table.coloured(text, _STATE_STYLES[text]) + cell[len(text) :]
        return cell.replace(_MARK, table.coloured(_MARK, _MARK_STYLE)) if self._fields[column] == "NAME" else cell

    def labelled(self, entries: Iterable[tuple[str | None, Json | None]]) -> str:
        """A label stands in place of the id. An entry with no job is nothing but its label."""
        rows = [
            [self._cell(field, job, label) for field in self._fields]
            for label, job in entries
            if job or "JOBID" in self._fields
        ]
        return table.render([self._fields, *rows], paint=self._paint if table.use_colour() else None)

    def plain(self, jobs: Iterable[Json]) -> str:
        return self.labelled((None, job) for job in jobs)

    def by_state(self, jobs: Iterable[Json]) -> str:
        groups: dict[str, list[Json]] = {state: [] for state in (State.RUNNING, *WAITING, *ENDED)}
        for job in jobs:
            groups[job["state"]].append(job)
        return "\n".join(
            f"{state} ({len(members)})\n{'─' * 60}\n{self.plain(members)}"
            for state, members in groups.items()
            if members
        )


def _limit_notice(listing: Listing, limit: int) -> str:
    if not limit or (listing.is_whole and len(listing.jobs) == listing.matched):
        return ""
    total = listing.matched if listing.is_whole else f"more than {listing.matched}"
    return f"Showing {'first' if limit > 0 else 'last'} {len(listing.jobs)} of {total} jobs (use -n 0 to show all)\n\n"


def render(client: Client, options: Namespace, listing: Listing) -> str:
    jobs = listing.jobs
    if not jobs:
        return "No jobs found.\n"
    layout = _Layout(options.format, _marked(client, options, jobs) if "NAME" in options.format else ())
    notice = _limit_notice(listing, options.limit)
    if options.group:
        return notice + layout.by_state(jobs)
    if options.tree:
        from gflow.cli.gqueue.tree import tree

        return notice + layout.labelled(tree(jobs))
    return notice + layout.plain(jobs)
