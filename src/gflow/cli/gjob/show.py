"""gjob show and gjob why."""

from __future__ import annotations

import shlex
import time
from argparse import Namespace

from gflow.cli.selecting import jobs_named
from gflow.client.client import ApiClient, run_time, seconds_of
from gflow.model.errors import TooLarge
from gflow.model.states import SHORT
from gflow.model.text.encoding import printable
from gflow.model.text.references import format_ids
from gflow.model.text.templates import fill_command
from gflow.model.text.units import format_duration, format_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json

    Section = dict[str, object]
    """A value of None leaves its line out."""


def _when(value: Json | None) -> str | None:
    return None if value is None else time.strftime("%m/%d-%H:%M:%S", time.localtime(seconds_of(value)))


def _memory(megabytes: int | None) -> str | None:
    return None if megabytes is None else format_memory(megabytes)


def _warning(warning: Json) -> str:
    """As `--signal` takes it."""
    from signal import Signals

    names = {known.value: known.name.removeprefix("SIG") for known in Signals}
    return f"{'B:' * warning['main_only']}{names.get(warning['signal'], warning['signal'])}@{warning['lead_secs']}"


def _filled(command: str, parameters: dict[str, str]) -> str | None:
    try:
        return fill_command(command, parameters)
    except TooLarge:  # which is why it failed, or will
        return None


def _details(job: Json) -> Section:
    command = None if job["script"] else job["command"]
    commands = {"Command": command}
    if command and job["parameters"]:
        commands = {"Command(template)": command, "Command(actual)": _filled(command, job["parameters"])}
    return {
        "ID": job["id"],
        "State": f"{job['state']} ({SHORT[job['state']]})",
        "Reason": job["detail"] if job["state"] != "Finished" else None,
        "ExitCode": job["exit_code"],
        "Signal": job["signal"],
        "Name": job["name"],
        "Priority": job["priority"],
        "SubmittedBy": job["submitted_by"],
        "Owner": job.get("owner") if job.get("owner") != job["submitted_by"] else None,
        "Project": job["project"],
        "MaxRetries": job["max_retries"] or None,
        "RetryOn": ",".join(job["retry_on"]) if job["max_retries"] else None,
        "Attempt": job["attempt"] if job["max_retries"] else None,
        "RetriedFrom": job["retried_from"],
        "RedoneFrom": job["redone_from"],
        "ReplacedBy": job["replaced_by"],
        "Sweep": job["sweep"] if job["sweep"] != job["id"] or job["parameters"] or job["task_id"] is not None else None,
        "GroupID": job["group_id"],
        "MaxConcurrent": job["max_concurrent"],
        "Script": job["script"],
        "Arguments": shlex.join(job["arguments"]) or None,
        **commands,
    }


def _resources(job: Json) -> Section:
    return {
        "GPUs": job["gpus"],
        "GPUModel": job.get("gpu_model"),
        "GPUSharing": job["gpu_sharing_mode"].lower(),
        "GPUMemoryLimit": _memory(job["gpu_memory_limit_mb"]),
        "GPUIDs": None if job["gpu_ids"] is None else ",".join(map(str, job["gpu_ids"])),
        "CPUs": job.get("cpus") or None,
        "CPUIDs": format_ids(job.get("cpu_ids") or ()) or None,
        "MemoryLimit": _memory(job["memory_limit_mb"]),
        "CondaEnv": job["conda_env"],
        "Preemptible": "yes" if job["preemptible"] else None,
        "Preemptions": job["preemptions"] or None,
    }


def _execution(job: Json) -> Section:
    snapshot, notifications = job["snapshot"] or {}, job.get("notifications", {})
    commit = snapshot.get("commit")
    return {
        "WorkingDir": job["run_dir"],
        "TmuxSession": job["run_name"],
        "Output": job["output"],
        "Error": job.get("error_output"),
        "Snapshot": snapshot.get("path"),
        "Commit": commit and commit + (" (with uncommitted changes)" if snapshot["dirty"] else ""),
        "NotifyEmail": ",".join(notifications.get("emails", ())) or None,
        "NotifyOn": ",".join(notifications.get("events", ())) or None,
    }


def _usage(job: Json) -> Section:
    usage = job.get("usage") or {}
    load, cpu_secs = usage.get("gpu_load_percent"), usage.get("cpu_secs")
    return {
        "GPULoad": None if load is None else f"{load:.0f}%",
        "PeakGPUMemory": _memory(usage.get("peak_gpu_memory_mb")),
        "CPUTime": None if cpu_secs is None else format_duration(cpu_secs),
        "PeakMemory": _memory(usage.get("peak_memory_mb")),
        "Warning": " ".join(job.get("warnings", ())) or None,
    }


def _cluster(job: Json) -> Section:
    remote = job.get("remote") or {}
    return {
        "Cluster": remote.get("cluster") or job.get("cluster"),
        "Nodes": job["nodes"] if job.get("nodes", 1) > 1 else None,
        "SlurmID": remote.get("id"),
        "SlurmReason": remote.get("reason") if job["state"] == "Queued" else None,
    }


def _dependencies(job: Json) -> Section:
    depends = job["dependencies"]
    return {
        "DependsOn": ",".join(depends) or None,
        "Mode": job["dependency_mode"] if depends else None,
        "AutoCancel": "enabled" if depends and job["auto_cancel_on_dependency_failure"] else None,
        "TaskID": job["task_id"],
    }


def _timing(job: Json, now: float) -> Section:
    submitted, started, finished = (_when(job[f"{name}_at"]) for name in ("submitted", "started", "finished"))
    ran = run_time(job, now)
    if ran is not None:
        waited = seconds_of(job["started_at"]) - seconds_of(job["submitted_at"])
        submitted = f"{submitted} (waited {format_duration(waited)})"
        if finished is None:
            started = f"{started} (running {format_duration(ran)} so far)"
        else:
            finished = f"{finished} (runtime {format_duration(ran)})"
    warning = job["warning_signal"]
    return {
        "TimeLimit": job["time_limit"] and format_duration(seconds_of(job["time_limit"])),
        "Grace": None if job["grace_secs"] is None else format_duration(job["grace_secs"]),
        "WarningSignal": warning and _warning(warning),
        "BeginTime": _when(job["scheduled_at"]),
        "EstimatedStart": _when(job["estimated_start"]),
        "Submitted": submitted,
        "Started": started,
        "Finished": finished,
    }


def _describe(job: Json, now: float) -> str:
    sections = {
        "Job Details": _details(job),
        "Parameters": dict(sorted(job["parameters"].items())),
        "Resources": _resources(job),
        "Execution": _execution(job),
        "Cluster": _cluster(job),
        "Dependencies": _dependencies(job),
        "Timing": _timing(job, now),
        "Usage": _usage(job),
    }
    blocks = []
    for heading, section in sections.items():
        if lines := [printable(f"  {key}={value}") for key, value in section.items() if value is not None]:
            blocks.append("\n".join([f"{heading}:", *lines]))
    return "\n\n".join(blocks)


def show(client: ApiClient, options: Namespace) -> int:
    jobs, code = jobs_named(client, options.ids)
    if jobs:
        print(f"\n\n{'=' * 80}\n\n".join(_describe(job, time.time()) for job in jobs))
    return code


def why(client: ApiClient, options: Namespace) -> int:
    jobs, code = jobs_named(client, options.ids)
    for job in jobs:
        print(printable(client.call("GET", f"/jobs/{job['id']}/why")["text"]))
    return code
