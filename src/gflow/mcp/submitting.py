"""Tools that make jobs."""

import copy
import os
from itertools import chain
from typing import NamedTuple

from gflow.client.client import ApiClient
from gflow.client.transport import ConnectionLost, NoDaemon
from gflow.mcp.bounds import first_that_fit
from gflow.mcp.job_arguments import ResourceArguments, WorkArguments, path_from
from gflow.mcp.tool import Arguments, Effect, JobId, Json, OneJob, Reply, Tools
from gflow.model.errors import GflowError, Invalid, TooLarge
from gflow.model.limits import MAX_JOBS_PER_BATCH
from gflow.model.text.encoding import to_wire
from gflow.model.text.parameters import grid, parse_axes
from gflow.model.text.templates import fill_command

tools = Tools()

_LEFT_TO_THE_DAEMON = "the daemon checks dependencies, projects, quotas and the machine's size only at submission"
_DEFAULTS = {"gpus": 0, "priority": 10, "max_retries": 0, "auto_cancel_on_dependency_failure": True}
_UNSET_FIELDS = (
    "script", "command", "conda_env", "depends_on", "dependency_mode", "task_id", "gpu_memory_limit_mb", "time_limit",
    "memory_limit_mb", "redone_from", "retried_from", "group_id", "max_concurrent", "run_name", "project", "gpu_ids",
    "submitted_at", "started_at", "finished_at", "reason", "scheduled_at",
)  # fmt: skip


class Submission(WorkArguments):
    run_name: str | None = None
    project: str | None = None
    run_dir: str | None = None
    """Default: this server's directory."""
    submitted_by: str | None = None
    depends_on: JobId | None = None
    shared: bool | None = None
    """Share GPUs with other such jobs. Needs gpu_memory_limit_mb."""
    auto_close_tmux: bool | None = None
    param: list[str] | None = None
    """A sweep, such as ["lr=0.1,0.01", "seed=1:5"]: one job for each combination."""


class Submissions(Arguments):
    jobs: list[Submission]


class PreviewedJob(Reply):
    input_index: int
    expanded_index: int
    ok: bool
    job: Json | None
    error: str | None
    warnings: list[str]


class Preview(Reply):
    dry_run: bool = True
    valid: bool
    input_count: int
    expanded_count: int
    warnings: list[str]
    jobs: list[PreviewedJob]


class SubmitResult(Reply):
    index: int
    """Of the input that it came from."""
    ok: bool
    job_id: int | None = None
    run_name: str | None = None
    error: str | None = None


class SubmitReply(Reply):
    submitted: int
    failed: int
    results: list[SubmitResult]
    warnings: list[str]


class RedoArguments(ResourceArguments, OneJob):
    depends_on: JobId | None = None
    clear_deps: bool | None = None
    cascade: bool | None = None
    """Also redo the jobs that were cancelled because this one failed."""


class JobCopy(Reply):
    original_job_id: int
    new_job_id: int
    run_name: str


class RedoReply(JobCopy):
    cascaded_count: int
    cascaded_jobs: list[JobCopy]
    warnings: list[str]


class _Plan(NamedTuple):
    job: Json
    tasks: list[dict[str, str]]
    """The parameters of each job."""
    error: str | None = None


def _plan(client: ApiClient, wanted: Submission) -> _Plan:
    directory, is_local = path_from(".", wanted.run_dir or "."), client.transport.is_local
    if is_local and not os.path.isdir(directory):
        raise Invalid(f"There is no directory {directory!r}; correct run_dir")
    directory = os.path.abspath(directory)
    job = _DEFAULTS | wanted.work_fields(directory, is_local)
    if wanted.command is None and wanted.script is None:
        raise Invalid("The job has neither a command nor a script; give one")
    if wanted.shared and wanted.gpu_memory_limit_mb is None:
        raise Invalid("A shared job needs gpu_memory_limit_mb, so that others know what it leaves")
    job |= wanted.model_dump(include={"run_name", "project", "depends_on"}, exclude_none=True) | {
        "run_dir": directory,
        "submitted_by": wanted.submitted_by or client.user,
        "gpu_sharing_mode": "Shared" if wanted.shared else "Exclusive",
        "auto_close_tmux": bool(wanted.auto_close_tmux),
    }
    job.pop("parameters", None)
    fixed, axes = wanted.parameters or {}, parse_axes(wanted.param or ())
    if twice := sorted(fixed.keys() & axes.keys()):
        raise Invalid(f"{twice[0]} is both in parameters and in param; keep one")
    return _Plan(job, grid([fixed], axes, MAX_JOBS_PER_BATCH))


def _plans(client: ApiClient, wanted: Submissions) -> list[_Plan]:
    if not wanted.jobs:
        raise Invalid("jobs is empty; give at least one")
    plans, count = [], 0
    for submission in wanted.jobs:
        try:
            plans.append(_plan(client, submission))
        except GflowError as error:
            plans.append(_Plan({}, [{}], str(error)))
        if (count := count + len(plans[-1].tasks)) > MAX_JOBS_PER_BATCH:
            raise TooLarge(f"One call makes at most {MAX_JOBS_PER_BATCH:,} jobs; split it, or use gbatch")
    return plans


def _previewed(plan: _Plan, parameters: dict[str, str]) -> Json:
    if plan.error:
        return {"ok": False, "job": None, "error": plan.error, "warnings": []}
    job = {"id": 0, "state": "Queued", "depends_on_ids": [], "parameters": parameters, **plan.job}
    warnings = []
    if "command" in job:
        job["filled_command"] = fill_command(job["command"], parameters)
    if "max_concurrent" in job and len(plan.tasks) == 1:
        warnings.append("max_concurrent has no effect on one job; give param")
    return {"ok": True, "job": dict.fromkeys(_UNSET_FIELDS) | job, "error": None, "warnings": warnings}


@tools.add("Preview a submission")
def preview_submit_jobs(client: ApiClient, wanted: Submissions) -> Preview:
    """Checks the input of submit_jobs and shows the jobs that it would make, sweeps expanded. Submits nothing."""
    plans = _plans(client, wanted)
    expanded = [(index, plan, parameters) for index, plan in enumerate(plans) for parameters in plan.tasks]
    # If not all fit in the reply, the faults matter most.
    by_need = sorted(enumerate(expanded), key=lambda entry: entry[1][1].error is None)
    shown = first_that_fit(
        {"input_index": index, "expanded_index": position, **_previewed(plan, parameters)}
        for position, (index, plan, parameters) in by_need
    )
    cut = [f"only {len(shown)} of the {len(expanded)} jobs are shown"] if len(shown) < len(expanded) else []
    return Preview(
        valid=not any(plan.error for plan in plans),
        input_count=len(plans),
        expanded_count=len(expanded),
        warnings=[_LEFT_TO_THE_DAEMON, *cut],
        jobs=sorted((PreviewedJob(**job) for job in shown), key=lambda job: job.expanded_index),
    )


def _send(client: ApiClient, plan: _Plan) -> Json:
    if plan.error:
        raise Invalid(plan.error)
    sender = copy.copy(client)
    sender.user = plan.job["submitted_by"]
    job = plan.job | {name: to_wire(plan.job[name]) for name in ("run_dir", "script") if name in plan.job}
    return sender.submit(job, [{"parameters": parameters} for parameters in plan.tasks], dict(os.environb))


@tools.add("Submit jobs", Effect.ADDS)
def submit_jobs(client: ApiClient, wanted: Submissions) -> SubmitReply:
    """Queues commands or scripts, which run with the user's rights and this server's environment. Each input succeeds
    or fails by itself, and a sweep as a whole. Preview first.
    """
    results: list[SubmitResult] = []
    warnings, failed = [], 0
    for index, plan in enumerate(_plans(client, wanted)):
        try:
            reply = _send(client, plan)
        except GflowError as error:
            if isinstance(error, NoDaemon | ConnectionLost) and not any(result.ok for result in results):
                raise
            results.append(SubmitResult(index=index, ok=False, error=str(error)))
            failed += len(plan.tasks)
        else:
            results += (
                SubmitResult(index=index, ok=True, job_id=j["id"], run_name=j["run_name"]) for j in reply["jobs"]
            )
            warnings.append(reply["warnings"])
    submitted = sum(result.ok for result in results)
    return SubmitReply(submitted=submitted, failed=failed, results=results, warnings=[*dict.fromkeys(chain(*warnings))])


@tools.add("Run a job again", Effect.ADDS)
def redo_job(client: ApiClient, wanted: RedoArguments) -> RedoReply:
    """Queues an ended job again under a new id, with any changes given."""
    if wanted.clear_deps and wanted.depends_on:
        raise Invalid("depends_on and clear_deps exclude each other; give one of them")
    changes = wanted.resource_fields()
    if wanted.clear_deps or wanted.depends_on:
        changes |= {"depends_on_ids": [wanted.depends_on] if wanted.depends_on else [], "dependency_mode": "All"}
    reply = client.act("redo", str(wanted.job_id), changes=changes, cascade=bool(wanted.cascade))
    named, *cascaded = (
        JobCopy(original_job_id=job["redone_from"], new_job_id=job["id"], run_name=job["run_name"])
        for job in reply["jobs"]
    )
    return RedoReply(**dict(named), cascaded_count=len(cascaded), cascaded_jobs=cascaded, warnings=reply["warnings"])
