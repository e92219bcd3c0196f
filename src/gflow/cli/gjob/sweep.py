"""gjob sweep: one row for each task of a submission."""

from __future__ import annotations

import json
import sys
import time
from argparse import Namespace
from math import inf, isnan

from gflow.cli import program, results, table
from gflow.client.client import ApiClient, best_of, exit_status, run_time
from gflow.model.errors import Invalid
from gflow.model.text.encoding import printable
from gflow.model.text.metrics import format_value, number_in
from gflow.model.text.references import parse_reference
from gflow.model.text.units import format_duration

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import Any

    from gflow.client import wire

    _Task = dict[str, Any]
    """As `--output json` prints it."""

_MOST_CAUSES = 10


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
                    for key in (
                        "id",
                        "task_id",
                        "parameters",
                        "command",
                        "state",
                        "exit_code",
                        "signal",
                        "stopped_early",
                        "cause",
                    )
                },
                "metrics": {name: figure["last"] for name, figure in job["metrics"].items()},
                "best_metrics": {name: figure["best"] for name, figure in job["metrics"].items()},
                "name": job["run_name"],
                "attempts": tries,
                "time": "-" if seconds is None else format_duration(seconds),
                "runtime_secs": None if seconds is None else round(seconds, 3),
            }
        )
    return tasks


def _rows(tasks: list[_Task], metrics: list[str], for_people: bool) -> list[list[str]]:
    names = list(dict.fromkeys(name for task in tasks for name in task["parameters"]))
    leading = ["id", *(["task_id"] if any(task["task_id"] is not None for task in tasks) else [])]
    trailing = ["state", "exit_code", "time", "attempts"]
    if len({task["command"] for task in tasks}) > 1:
        trailing.append("command")

    def cell(task: _Task, key: str) -> str:
        value = (
            exit_status({"exit_code": task["exit_code"], "signal": task["signal"]}) if key == "exit_code" else task[key]
        )
        if for_people and key == "state" and task["stopped_early"]:
            return "Stopped early"
        return ("-" if for_people else "") if value is None else str(value)

    def figure(task: _Task, name: str) -> str:
        value = task["metrics"].get(name)
        return ("-" if for_people else "") if value is None else format_value(value) if for_people else str(value)

    own = str.upper if for_people else str
    # A parameter may be called `id` or `time`, and a spreadsheet needs its columns apart.
    titles = [f"param_{name}" if own(name) == name and name.lower() in leading + trailing else name for name in names]
    taken = {*map(own, leading + trailing), *titles}
    metric_titles = [f"metric_{name}" if name in taken else name for name in metrics]
    # In CSV the metrics come last, so that the other columns stay where scripts expect them.
    before, after = (metrics, []) if for_people else ([], metrics)
    head = [
        *map(own, leading),
        *titles,
        *metric_titles[: len(before)],
        *map(own, trailing),
        *metric_titles[len(before) :],
    ]
    return [head] + [
        [
            *(cell(task, key) for key in leading),
            *(task["parameters"].get(name, "") for name in names),
            *(figure(task, name) for name in before),
            *(cell(task, key) for key in trailing),
            *(figure(task, name) for name in after),
        ]
        for task in tasks
    ]


def _sort(tasks: list[_Task], text: str, summary: wire.SweepSummary) -> None:
    """Those without a value come last."""
    name, sign = summary["objective"] or text, -1 if summary["higher_is_better"] else 1

    def by_metric(task: _Task) -> tuple[bool, float]:
        value = float(task["metrics"].get(name, "nan"))
        return name not in task["metrics"], inf if isnan(value) else sign * value

    def by_parameter(task: _Task) -> tuple[float, str]:
        number = number_in(value := task["parameters"].get(name, ""))
        return inf if number is None or isnan(number) else sign * number, value

    parameters = dict.fromkeys(key for task in tasks for key in task["parameters"])
    if name not in (*summary["metric_names"], *parameters):
        known = ", ".join([*summary["metric_names"], *parameters]) or "neither metrics nor parameters"
        raise Invalid(f"Sweep {summary['id']} has no {name!r} to sort by; it has {known}")
    tasks.sort(key=by_metric if name in summary["metric_names"] else by_parameter)


def _print_summary(summary: wire.SweepSummary) -> None:
    lines = [f"sweep:{summary['id']}: {results.counts_text(summary['states'], summary['stopped_early'])}"]
    for failures in summary["failures"][:_MOST_CAUSES]:
        lines.append(f"{results.failures_text(failures)} (see gjob why {failures['first_id']})")
    if more := sum(failures["count"] for failures in summary["failures"][_MOST_CAUSES:]):
        lines.append(f"{more:,} more failed in other ways")
    if best := results.best_text(summary):
        lines.append(f"Best: {best}")
    print("", *map(printable, lines), sep="\n")


def sweep(client: ApiClient, options: Namespace) -> int:
    if (parsed := parse_reference(options.ids)).first != parsed.last:
        raise Invalid(f"{options.ids!r} is a range; give the id of any one job of the submission")
    ranked = client.sweep(options.ids, options.sort)
    if options.best:
        print(best_of(ranked))
        return 0
    summary = ranked if ranked["objective"] in ranked["metric_names"] or not options.sort else client.sweep(options.ids)
    tasks = _tasks(client.jobs(id=f"sweep:{summary['id']}", replaced=True), time.time())
    if options.sort:
        _sort(tasks, options.sort, ranked)
    if options.output == "json":
        best = summary["leaders"][0]["id"] if summary["leaders"] else None
        about = {"objective": summary["objective"], "best": best, "failures": summary["failures"]}
        print(json.dumps({"sweep": summary["id"], "tasks": tasks, "total": len(tasks), **about}, indent=2))
    elif options.output == "csv":
        table.write_csv(_rows(tasks, summary["metric_names"], for_people=False))
    else:
        sys.stdout.write(table.render(_rows(tasks, summary["metric_names"], for_people=True)))
        _print_summary(summary)
    sys.stdout.flush()
    program.warn(summary["warnings"])
    return 0
