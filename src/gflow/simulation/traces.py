"""Where the work to replay comes from: a CSV file, or this queue's own past."""

from __future__ import annotations

from math import isfinite

from gflow.cli.gbatch.param_file import read_rows
from gflow.client import wire
from gflow.client.client import ApiClient
from gflow.model.errors import Invalid
from gflow.model.limits import MAX_DURATION_SECS
from gflow.model.options import seconds_of
from gflow.model.text.encoding import printable
from gflow.model.text.parameters import excerpt
from gflow.model.text.units import is_count
from gflow.simulation.replay import TraceJob

_REQUIRED = ("submit", "runtime", "user", "gpus")
_SWITCH = {"": False, "0": False, "false": False, "1": True, "true": True}
_LATEST_SECS = 2**33


def read_trace(path: str) -> list[TraceJob]:
    file = f"trace {printable(path)}"
    rows = [{name.lower(): cell.strip() for name, cell in row.items()} for row in read_rows(path, file, _REQUIRED)]
    if missing := [name for name in _REQUIRED if name not in rows[0]]:
        raise Invalid(f"{file} has no column {missing[0]}; it needs {', '.join(_REQUIRED)}")
    jobs = []
    for number, row in enumerate(rows, 1):
        try:
            jobs.append(_job_of(row))
        except Invalid as fault:
            raise Invalid(f"{file}, row {number}: {fault}") from None
    return jobs


def _job_of(row: dict[str, str]) -> TraceJob:
    if not row["user"]:
        raise Invalid("user is empty")
    if not is_count(gpus := row["gpus"].removesuffix(".0")):
        raise Invalid(f"gpus is {excerpt(row['gpus'])}; give a whole number")
    if (resumable := _SWITCH.get(row.get("resumable", "").lower().removesuffix(".0"))) is None:
        raise Invalid(f"resumable is {excerpt(row['resumable'])}; give 0 or 1")
    return TraceJob(
        submit=_seconds(row, "submit", _LATEST_SECS),
        user=row["user"],
        gpus=int(gpus),
        runtime=_seconds(row, "runtime", MAX_DURATION_SECS),
        limit=_seconds(row, "limit", MAX_DURATION_SECS) if row.get("limit") else None,
        name=row.get("name", ""),
        resumable=resumable,
    )


def _seconds(row: dict[str, str], column: str, most: int) -> float:
    try:
        seconds = float(row[column])
    except ValueError:
        seconds = -1
    if not isfinite(seconds) or not 0 <= seconds <= most:
        raise Invalid(f"{column} is {excerpt(row[column])}; give a number of seconds from 0 to {most:,}")
    return seconds


def read_history(client: ApiClient, since: float) -> list[TraceJob]:
    """The jobs that were submitted since then, ran on this machine, and have ended."""
    ended = client.jobs(state="Finished,Failed,Cancelled,Timeout", created_after=int(since))
    return [_past_job(job) for job in ended if job["started_at"] and job["remote"] is None]


def _past_job(job: wire.JobForm) -> TraceJob:
    assert job["started_at"] is not None
    assert job["finished_at"] is not None
    return TraceJob(
        submit=seconds_of(job["queued_at"] or job["submitted_at"]),
        user=job["submitted_by"],
        gpus=job["gpus"],
        runtime=job["earlier_runs_secs"] + max(0, seconds_of(job["finished_at"]) - seconds_of(job["started_at"])),
        limit=job["time_limit"] and seconds_of(job["time_limit"]),
        name=job["script"] or job["command"] or "",
        resumable=job["resumable"],
    )
