"""Tools that change a job that exists."""

from gflow.client.client import ApiClient
from gflow.mcp.job_arguments import WorkArguments
from gflow.mcp.tool import Effect, Json, OneJob, Reply, Tools
from gflow.model.errors import Conflict, Invalid
from gflow.model.states import WAITING, State
from gflow.model.text.encoding import to_wire

tools = Tools()

_CLEARS = {
    "clear_conda_env": "conda_env",
    "clear_time_limit": "time_limit",
    "clear_memory_limit": "memory_limit_mb",
    "clear_gpu_memory_limit": "gpu_memory_limit_mb",
    "clear_dependency_mode": "dependency_mode",
    "clear_max_concurrent": "max_concurrent",
    "clear_max_retries": "max_retries",
}
_LEFT_TO_THE_DAEMON = "the daemon checks rights, dependencies, limits and the machine's size only at the update"


class UpdateArguments(WorkArguments, OneJob):
    clear_conda_env: bool | None = None
    clear_time_limit: bool | None = None
    clear_memory_limit: bool | None = None
    clear_gpu_memory_limit: bool | None = None
    clear_dependency_mode: bool | None = None
    clear_max_concurrent: bool | None = None
    clear_max_retries: bool | None = None


class UpdatePreview(Reply):
    dry_run: bool = True
    ok: bool
    job_id: int
    before: Json | None
    after: Json | None = None
    updated_fields: list[str] = []
    error: str | None = None
    warnings: list[str] = [_LEFT_TO_THE_DAEMON]


class UpdateReply(Reply):
    job: Json
    updated_fields: list[str]
    warnings: list[str]


class Cancelled(Reply):
    job_id: int
    cancelled: bool = True
    stopping: bool
    """Its processes were told to stop, and are not yet gone."""


class Held(Reply):
    job_id: int
    held: bool = True


class Released(Reply):
    job_id: int
    released: bool = True


def _patch(client: ApiClient, wanted: UpdateArguments, job: Json) -> Json:
    patch = wanted.work_fields(job["run_dir"], client.transport.is_local)
    for switch, field in _CLEARS.items():
        if getattr(wanted, switch):
            if field in patch:
                raise Invalid(f"{field} is both set and cleared; drop {switch} or the value")
            patch[field] = None
    if not patch:
        raise Invalid("No change was given; name at least one field")
    return patch


def _patched(job: Json, patch: Json) -> Json:
    after = job | patch
    after["max_retries"] = after["max_retries"] or 0
    if "command" in patch:
        after |= {"script": None, "arguments": []}
    if (ids := patch.get("depends_on_ids")) is not None:
        after |= {"depends_on": ids[0] if len(ids) == 1 else None, "dependencies": list(map(str, ids))}
    if after["dependency_mode"] != "Any":
        after["dependency_mode"] = "All" if after["dependencies"] else None
    if not after.get("notifications", {}).get("emails"):
        after.pop("notifications", None)
    return after


@tools.add("Preview a change to a job")
def preview_update_job(client: ApiClient, wanted: UpdateArguments) -> UpdatePreview:
    """Shows a job before and after update_job with this input. Changes nothing."""
    job = client.job(str(wanted.job_id))
    try:
        patch = _patch(client, wanted, job)
        if job["state"] not in WAITING and (job["state"], list(patch)) != (State.RUNNING, ["time_limit"]):
            raise Conflict(f"Job {job['id']} is {job['state']}; only a waiting job, or a time limit, can change")
    except (Invalid, Conflict) as error:
        return UpdatePreview(ok=False, job_id=job["id"], before=job, error=str(error))
    return UpdatePreview(ok=True, job_id=job["id"], before=job, after=_patched(job, patch), updated_fields=list(patch))


@tools.add("Change a job", Effect.DESTROYS)
def update_job(client: ApiClient, wanted: UpdateArguments) -> UpdateReply:
    """Replaces fields of a queued or held job, or the time limit of a running one. Preview first."""
    patch = _patch(client, wanted, client.job(str(wanted.job_id)))
    if "script" in patch:
        patch["script"] = to_wire(patch["script"])
    return UpdateReply(**client.call("PATCH", f"/jobs/{wanted.job_id}", patch))


def _act(client: ApiClient, verb: str, wanted: OneJob) -> Json:
    reply = client.act(verb, str(wanted.job_id))
    if reply["refused"]:
        raise Conflict(reply["refused"][0]["error"])
    return reply


@tools.add("Cancel a job", Effect.DESTROYS)
def cancel_job(client: ApiClient, wanted: OneJob) -> Cancelled:
    """Stops a running job or withdraws a waiting one. Unsaved work is lost, and jobs that depend on it may be
    cancelled too.
    """
    return Cancelled(job_id=wanted.job_id, stopping=bool(_act(client, "cancel", wanted)["stopping"]))


@tools.add("Hold a job", Effect.SWITCHES)
def hold_job(client: ApiClient, wanted: OneJob) -> Held:
    """Keeps a queued job from starting until release_job."""
    _act(client, "hold", wanted)
    return Held(job_id=wanted.job_id)


@tools.add("Release a job", Effect.SWITCHES)
def release_job(client: ApiClient, wanted: OneJob) -> Released:
    """Lets a held job start."""
    _act(client, "release", wanted)
    return Released(job_id=wanted.job_id)
