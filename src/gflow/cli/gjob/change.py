"""gjob hold, release, update and redo."""

from __future__ import annotations

import os
from argparse import Namespace
from math import ceil

from gflow.cli import program
from gflow.client.client import ApiClient, seconds_of, wire_duration
from gflow.model.errors import Invalid
from gflow.model.text.encoding import printable, to_wire
from gflow.model.text.units import format_duration, format_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json

# The options of update and redo that are a field as they stand.
_FIELDS = {
    "cpus": "cpus",
    "cluster": "cluster",
    "conda_env": "conda_env",
    "priority": "priority",
    "time_limit": "time_limit",
    "memory_limit": "memory_limit_mb",
    "gpu_memory": "gpu_memory_limit_mb",
    "auto_cancel": "auto_cancel_on_dependency_failure",
    "max_concurrent": "max_concurrent",
    "max_retries": "max_retries",
    "preemptible": "preemptible",
}


def hold(client: ApiClient, options: Namespace) -> int:
    return program.report_action(client.act("hold", options.ids), "Job {} put on hold.".format)


def release(client: ApiClient, options: Namespace) -> int:
    from gflow.model.text.times import format_utc

    at = None if options.at is None else ceil(options.at)
    when = "" if at is None else format_utc(at, " (scheduled to start at %Y-%m-%d %H:%M:%S UTC)")
    reply = client.act("release", options.ids, at=at)
    return program.report_action(reply, lambda job_id: f"Job {job_id} released back to queue{when}.")


def _changes(options: Namespace) -> Json:
    given = {name: value for name, value in vars(options).items() if value is not None}
    changes = {field: given[name] for name, field in _FIELDS.items() if name in given}
    if "gpus" in given:
        changes["gpus"], model = given["gpus"]
        changes |= {"gpu_model": None if model == "any" else model} if model else {}
    if "time_limit" in changes:
        changes["time_limit"] = wire_duration(changes["time_limit"])
    changes |= {_FIELDS[name]: None for name in given.get("clear", ())}
    if options.clear_deps or "depends_on" in given or "depends_on_any" in given:
        changes["dependencies"] = [] if options.clear_deps else given.get("depends_on") or given["depends_on_any"]
        changes["dependency_mode"] = "Any" if "depends_on_any" in given else "All"
    return changes


def _parameter(text: str) -> tuple[str, object]:
    name, equals, value = text.partition("=")
    if not equals or not (name.strip().isidentifier() and name.isascii()):
        raise Invalid(f"Invalid --param {text!r}; use NAME=VALUE")
    return name.strip(), to_wire(value)


def update(client: ApiClient, options: Namespace) -> int:
    changes = _changes(options)
    if options.command is not None:
        changes["command"] = to_wire(options.command)
    if options.script is not None:
        if not os.path.isfile(options.script):
            raise Invalid(f"There is no script {options.script!r}; give the path of a file")
        changes["script"] = to_wire(os.path.abspath(options.script))
    if options.param:
        changes |= {"parameters": dict(map(_parameter, options.param)), "merge_parameters": True}
    if not changes:
        raise Invalid("No change was given; see gjob update --help for what can be changed")
    reply = client.act("update", options.ids, changes=changes)
    names = reply["updated_fields"]
    if "dependencies" in names:  # under gflow's name, and in its place
        names.remove("dependencies")
        names.insert(names.index("dependency_mode"), "depends_on_ids")
    fields = ", ".join(names)
    return program.report_action(reply, lambda job_id: f"Job {job_id} updated successfully.\n  UpdatedFields={fields}")


def _show_request(job: Json) -> None:
    lines = {
        "Script": job["script"],
        "Command": None if job["script"] else job["command"],
        "GPUs": job["gpus"],
        "Priority": job["priority"],
        "CondaEnv": job["conda_env"],
        "TimeLimit": job["time_limit"] and format_duration(seconds_of(job["time_limit"])),
        "MemoryLimit": job["memory_limit_mb"] and format_memory(job["memory_limit_mb"]),
        "GPUMemoryLimit": job["gpu_memory_limit_mb"] and format_memory(job["gpu_memory_limit_mb"]),
        "DependsOn": ",".join(job["dependencies"]) or None,
    }
    print(f"Resubmitting job {job['redone_from']} with parameters:")
    print(*(printable(f"  {key}={value}") for key, value in lines.items() if value is not None), "", sep="\n")


def redo(client: ApiClient, options: Namespace) -> int:
    reply = client.act(
        "redo", options.ids, changes=_changes(options), cascade=options.cascade, failed_only=options.failed
    )
    program.warn(reply["warnings"])
    named = [job for job in reply["jobs"] if not job["cascaded"]]
    cascaded = reply["jobs"][len(named) :]
    first = client.job(str(named[0]["id"]))
    if first["snapshot"]:
        program.warn([f"this runs in the old snapshot {first['snapshot']['path']}; for later edits, use gbatch again"])
    if len(named) == 1:
        _show_request(first)
    else:
        print(f"Resubmitting {len(named):,} jobs:\n")
    for job in named:
        print(f"Submitted batch job {job['id']} ({job['run_name']})")
    if cascaded:
        print(f"\nCascading to {len(cascaded)} dependent job(s)...")
        for job in cascaded:
            print(f"  Job {job['redone_from']} → Job {job['id']} ({job['run_name']})")
        print("\nCascade complete.")
    elif options.cascade:
        print("\nNo dependent jobs to cascade.")
    return 0
