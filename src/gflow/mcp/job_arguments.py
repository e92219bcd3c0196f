"""The arguments that describe a job, and their form on the wire."""

import os
from typing import Annotated, Literal

from pydantic import Field

from gflow.client.client import wire_duration
from gflow.mcp.tool import Arguments, Count, JobId, Json
from gflow.model.errors import Invalid
from gflow.model.limits import MAX_DURATION_SECS
from gflow.model.notifications import check_wishes


class ResourceArguments(Arguments):
    gpus: Count | None = None
    cpus: Count | None = None
    """Cores."""
    conda_env: str | None = None
    priority: Annotated[int, Field(ge=0, le=255)] | None = None
    """Higher goes first; 10 is usual."""
    time_limit_secs: Annotated[int, Field(ge=0, le=MAX_DURATION_SECS)] | None = None
    memory_limit_mb: Count | None = None
    gpu_memory_limit_mb: Count | None = None

    def resource_fields(self) -> Json:
        fields = self.model_dump(include=set(ResourceArguments.model_fields), exclude_none=True)
        if "time_limit_secs" in fields:
            fields["time_limit"] = wire_duration(fields.pop("time_limit_secs"))
        return fields


class WorkArguments(ResourceArguments):
    command: str | None = None
    """Shell text. It may hold {parameter} placeholders."""
    script: str | None = None
    """The path of a script, in place of a command."""
    parameters: dict[str, str] | None = None
    depends_on_ids: list[JobId] | None = None
    dependency_mode: Literal["All", "Any"] | None = None
    auto_cancel_on_dependency_failure: bool | None = None
    max_concurrent: Count | None = None
    """How many jobs of the sweep run at once."""
    max_retries: Count | None = None
    notify_email: list[str] | None = None
    notify_on: list[str] | None = None
    """Default: job_completed, job_failed, job_timeout and job_cancelled."""

    def work_fields(self, directory: str, is_local: bool) -> Json:
        """Those that were given. A script's path begins at the directory, on the daemon's machine."""
        if self.command is not None and self.script is not None:
            raise Invalid("command and script exclude each other; give one of them")
        if self.command is not None and not self.command.strip():
            raise Invalid("The command cannot be empty")
        if self.notify_on and not self.notify_email:
            raise Invalid("notify_on needs notify_email; give an address")
        same = WorkArguments.model_fields.keys() - ResourceArguments.model_fields.keys() - {"notify_email", "notify_on"}
        fields = self.resource_fields() | self.model_dump(include=same, exclude_none=True)
        if self.script is not None:
            fields["script"] = path_from(directory, self.script)
            if is_local and not os.path.isfile(fields["script"]):
                raise Invalid(f"There is no script {fields['script']!r}; give the path of a file")
        if self.notify_email is not None:
            check_wishes(self.notify_email, self.notify_on or ())
            fields["notifications"] = {"emails": self.notify_email, "events": self.notify_on or []}
        return fields


def path_from(directory: str, path: str) -> str:
    if "\0" in path:
        raise Invalid("A path cannot hold a NUL character; remove it")
    return os.path.normpath(os.path.join(directory, os.path.expanduser(path)))
