"""The records in gflow's files. Each may also be saved as an array, so the order of fields matters."""

from typing import Annotated, Any, Literal, TypeVar
from uuid import UUID

import msgspec
from msgspec import Meta, Struct

from gflow.model.limits import MAX_ID
from gflow.model.options import DEFAULT_PRIORITY
from gflow.model.reservations import ReservationStatus
from gflow.model.states import State

U32 = Annotated[int, Meta(ge=0, le=MAX_ID)]
Count = Annotated[int, Meta(ge=0)]
_Id = Annotated[int, Meta(ge=1, le=MAX_ID)]
_Priority = Annotated[int, Meta(ge=0, le=255)]
_Record = TypeVar("_Record", bound=Struct)


class _Time(Struct, forbid_unknown_fields=True, gc=False):
    secs_since_epoch: Count
    nanos_since_epoch: U32


class _Duration(Struct, forbid_unknown_fields=True, gc=False):
    secs: Count
    nanos: U32


Time = _Time | tuple[Count, U32]
Duration = _Duration | tuple[Count, U32]


def seconds_of(value: Time | Duration) -> float:
    whole, nanos = value if isinstance(value, tuple) else msgspec.structs.astuple(value)
    return float(whole + nanos / 1e9)


def named(values: list[Any], fields: tuple[str, ...]) -> dict[str, Any]:
    """An array as the map that it stands for. Missing last elements take their defaults."""
    if len(values) > len(fields):
        raise msgspec.ValidationError(f"Expected an array of at most {len(fields)} values, got {len(values)}")
    return dict(zip(fields, values, strict=False))


def record(value: _Record | list[Any], kind: type[_Record]) -> _Record:
    return msgspec.convert(named(value, kind.__struct_fields__), kind) if isinstance(value, list) else value


class OldNotifications(Struct, frozen=True):
    emails: tuple[str, ...] = ()
    events: tuple[str, ...] = ()


class OldReason(Struct, forbid_unknown_fields=True):
    """A reason that carries a value."""

    dependency: U32 | None = msgspec.field(default=None, name="DependencyFailed")
    error: str | None = msgspec.field(default=None, name="SystemError")


class JobSpec(Struct, gc=False):
    script: str | None = None
    command: str | None = None
    conda_env: str | None = None
    run_dir: str = "."
    parameters: dict[str, str] = {}
    submitted_by: str = "unknown"
    submitted_at: Time | None = None
    task_id: U32 | None = None
    redone_from: U32 | None = None
    retried_from: U32 | None = None
    max_retries: U32 = 0
    auto_close_tmux: bool = False
    run_name: str | None = None
    project: str | None = None
    notifications: OldNotifications | list[Any] = OldNotifications()
    depends_on: U32 | None = None
    depends_on_ids: tuple[U32, ...] = ()
    dependency_mode: Literal["All", "Any"] | None = None
    auto_cancel_on_dependency_failure: bool = False
    scheduled_at: Time | None = None

    def __post_init__(self) -> None:
        self.notifications = record(self.notifications, OldNotifications)


class JobRuntime(Struct, gc=False):
    id: _Id
    state: State
    priority: _Priority
    gpus: U32
    gpu_sharing_mode: Literal["Exclusive", "Shared"] = "Exclusive"
    gpu_memory_limit_mb: Count | None = None
    time_limit: Duration | None = None
    memory_limit_mb: Count | None = None
    gpu_ids: tuple[U32, ...] | None = None
    group_id: UUID | None = None
    max_concurrent: Count | None = None
    started_at: Time | None = None
    finished_at: Time | None = None
    reason: str | OldReason | None = None


class WholeJobRuntime(JobRuntime, gc=False):
    """In a job that is not split, only the id is needed."""

    state: State = State.QUEUED
    priority: _Priority = DEFAULT_PRIORITY
    gpus: U32 = 0


OldJob = tuple[JobSpec, JobRuntime]

JOB_FIELDS = (
    "id", "script", "command", "gpus", "conda_env", "run_dir", "priority", "depends_on", "depends_on_ids",
    "dependency_mode", "auto_cancel_on_dependency_failure", "task_id", "gpu_sharing_mode", "gpu_memory_limit_mb",
    "time_limit", "memory_limit_mb", "submitted_by", "redone_from", "retried_from", "max_retries", "auto_close_tmux",
    "parameters", "group_id", "max_concurrent", "run_name", "project", "state", "gpu_ids", "submitted_at",
    "started_at", "finished_at", "reason", "alive", "notifications", "scheduled_at",
)  # fmt: skip
_SINCE_0_4_12 = {
    "gpu_sharing_mode", "gpu_memory_limit_mb", "retried_from", "max_retries", "project", "alive", "notifications",
    "scheduled_at",
}  # fmt: skip
JOB_FIELDS_0_4_11 = tuple(name for name in JOB_FIELDS if name not in _SINCE_0_4_12)


class GpuSpec(Struct, forbid_unknown_fields=True):
    count: U32 = 0
    indices: tuple[U32, ...] = ()


class OldReservation(Struct):
    id: U32
    user: str
    gpu_spec: GpuSpec
    start_time: Time
    duration: Duration
    status: ReservationStatus
    created_at: Time
    cancelled_at: Time | None = None


class OldUsage(Struct):
    usage: float = 0
    last_update: float = 0


class OldLimits(Struct, frozen=True):
    max_running_jobs: Count | None = None
    max_running_gpus: Count | None = None
    max_queued_jobs: Count | None = None


class OldOverrides(Struct):
    default_user: OldLimits | list[Any] | None = None
    default_project: OldLimits | list[Any] | None = None
    users: dict[str, OldLimits | list[Any]] = {}
    projects: dict[str, OldLimits | list[Any]] = {}
