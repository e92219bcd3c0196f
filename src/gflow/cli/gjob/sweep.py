"""gjob sweep: one row for each task of a submission."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from collections import Counter

from gflow.cli import table
from gflow.client.client import ApiClient, exit_status, run_time
from gflow.model.errors import Invalid
from gflow.model.text.references import parse_reference
from gflow.model.text.units import format_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gflow.client import wire

    _Task = dict[str, Any]
    """As `--output json` prints it."""


def _tasks(jobs: list[wire.JobForm], now: float) -> list[_Task]:
    """Each task's latest job, in the order of submission."""
    by_id = {job["id"]: job for job in jobs}
    successors = {job["replaced_by"] for job in jobs}
    tasks = []
    for first in (job for job in jobs if job["id"] not in successors):
        job, tries = first, 1
        while job["replaced_by"] in by_id:
            job, tries = by_id[job["replaced_by"]], tries + 1
        seconds = run_time(job, now)
        tasks.append(
            {
                **{
                    key: job.get(key)
                    for key in ("id", "task_id", "parameters", "command", "state", "exit_code", "signal")
                },
                "name": job["run_name"],
                "attempts": tries,
                "time": "-" if seconds is None else format_duration(seconds),
                "runtime_secs": None if seconds is None else round(seconds, 3),
            }
        )
    return tasks


def _rows(tasks: list[_Task], for_people: bool) -> list[list[str]]:
    names = list(dict.fromkeys(name for task in tasks for name in task["parameters"]))
    leading = ["id", *(["task_id"] if any(task["task_id"] is not None for task in tasks) else [])]
    trailing = ["state", "exit_code", "time", "attempts"]
    if len({task["command"] for task in tasks}) > 1:
        trailing.append("command")

    def cell(task: _Task, key: str) -> str:
        value = (
            exit_status({"exit_code": task["exit_code"], "signal": task["signal"]}) if key == "exit_code" else task[key]
        )
        return ("-" if for_people else "") if value is None else str(value)

    own = str.upper if for_people else str
    # A parameter may be called `id` or `time`, and a spreadsheet needs its columns apart.
    titles = [f"param_{name}" if own(name) == name and name.lower() in leading + trailing else name for name in names]
    return [[*map(own, leading), *titles, *map(own, trailing)]] + [
        [
            *(cell(task, key) for key in leading),
            *(task["parameters"].get(name, "") for name in names),
            *(cell(task, key) for key in trailing),
        ]
        for task in tasks
    ]


def sweep(client: ApiClient, options: Namespace) -> int:
    reference = f"sweep:{options.ids.removeprefix('sweep:')}"
    if (parsed := parse_reference(options.ids)).first != parsed.last:
        raise Invalid(f"{options.ids!r} is a range; give the id of any one job of the submission")
    jobs = client.jobs(id=reference)
    tasks = _tasks(jobs, time.time())
    if options.output == "json":
        print(json.dumps({"sweep": jobs[0]["sweep"], "tasks": tasks, "total": len(tasks)}, indent=2))
    elif options.output == "csv":
        table.write_csv(_rows(tasks, for_people=False))
    else:
        sys.stdout.write(table.render(_rows(tasks, for_people=True)))
        counts = Counter(task["state"].lower() for task in tasks)
        print(f"\nsweep:{jobs[0]['sweep']}: " + ", ".join(f"{count:,} {state}" for state, count in counts.items()))
    return 0
