"""A job's reason as people are shown it."""

from __future__ import annotations

from gflow.model.states import State

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client.client import Json

_WAITS = {"WaitingForStartTime": "BeginTime", "WaitingForDependency": "Dependency", "WaitingForQuota": "Quota"}


def shown_reason(job: Json) -> str | None:
    """In gflow's words, which scripts look for."""
    stored = job["reason"]
    if job["state"] == State.HOLD:
        return "JobHeldUser"
    if job["state"] == State.QUEUED:
        return _WAITS.get(str(stored), "Resources")
    if isinstance(stored, dict) and "DependencyFailed" in stored:
        return f"DependencyFailed:{stored['DependencyFailed']}"
    return None
