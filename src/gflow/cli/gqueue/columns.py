"""What each field says about a job."""

from __future__ import annotations

import time
from collections.abc import Callable

from gflow.client.client import exit_status, run_time, seconds_of
from gflow.client.reasons import shown_reason
from gflow.model.states import SHORT, WAITING, State
from gflow.model.text.units import format_duration, format_memory

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json


def elapsed(job: Json) -> str:
    seconds = run_time(job, time.time())
    return "-" if seconds is None else format_duration(seconds)


def time_limit(job: Json) -> str | None:
    return None if job["time_limit"] is None else format_duration(seconds_of(job["time_limit"]))


def _remote(job: Json, key: str) -> str | None:
    value = (job.get("remote") or {}).get(key)
    return None if value is None else str(value)


def _place(job: Json) -> str:
    if job.get("remote") and (cluster := _remote(job, "cluster")):
        where = ":".join(filter(None, [cluster, _remote(job, "id")]))
        words = (_remote(job, "reason") if job["state"] != State.HOLD else None) or shown_reason(job)
        return f"{where} ({words})" if words else where
    if job["state"] == State.RUNNING:
        return ",".join(map(str, job["gpu_ids"] or ()))
    return f"({words})" if (words := shown_reason(job)) else "-"


def _start(job: Json) -> str:
    moment = job.get("estimated_start") if job["state"] in WAITING else job["started_at"]
    return time.strftime("%Y-%m-%dT%H:%M:%S", time.localtime(seconds_of(moment))) if moment else "-"


def _exit(job: Json) -> str:
    return "-" if (status := exit_status(job)) is None else str(status)


def _usage(key: str, form: Callable[[int], str]) -> Callable[[Json], str]:
    return lambda job: "-" if (value := (job.get("usage") or {}).get(key)) is None else form(round(value))


CELLS: dict[str, Callable[[Json], str]] = {
    "JOBID": lambda job: str(job["id"]),
    "NAME": lambda job: job["run_name"],
    "ST": lambda job: SHORT[job["state"]],
    "TIME": elapsed,
    "NODES": lambda job: str(job["gpus"]),
    "NODELIST(REASON)": _place,
    "USER": lambda job: job["submitted_by"],
    "TIMELIMIT": lambda job: time_limit(job) or "UNLIMITED",
    "MEMORY": lambda job: "-" if job["memory_limit_mb"] is None else format_memory(job["memory_limit_mb"]),
    "PROJECT": lambda job: job["project"] or "-",
    "PRIORITY": lambda job: str(job["priority"]),
    "START": _start,
    "EXIT": _exit,
    "WHY": lambda job: job.get("detail") or "-",
    "CPUS": lambda job: str(job.get("cpus") or "-"),
    "CPUTIME": _usage("cpu_secs", format_duration),
    "PEAKMEM": _usage("peak_memory_mb", format_memory),
    "GPULOAD": _usage("gpu_load_percent", "{}%".format),
    "PEAKGPUMEM": _usage("peak_gpu_memory_mb", format_memory),
    "CLUSTER": lambda job: _remote(job, "cluster") or job.get("cluster") or "-",
    "SLURMID": lambda job: _remote(job, "id") or "-",
    "WARNINGS": lambda job: "; ".join(job.get("warnings") or ()) or "-",
}
DEFAULT = ("JOBID", "NAME", "ST", "TIME", "NODES", "NODELIST(REASON)")
BRIEF = frozenset({*DEFAULT, "USER", "PRIORITY"})
"""Those that the daemon's brief form of a job has enough for."""
