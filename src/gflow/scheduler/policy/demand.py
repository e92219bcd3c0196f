"""What a job asks for, split into what must match exactly and what is a matter of degree."""

from math import inf
from typing import NamedTuple

from gflow.model.gpus import Gpu, Machine, is_model
from gflow.model.job import Job, Spec
from gflow.model.rules import Policy


class Shape(NamedTuple):
    """Jobs of one shape meet the same quotas and limits, and wait in one lane."""

    user: str
    project: str | None
    group: str | None
    group_limit: int | None
    gpus: int
    shared: bool
    preemptible: bool
    endless: bool
    grace: int
    cpus: int
    gpu_model: str | None

    @property
    def request(self) -> tuple[object, ...]:
        """What it asks of the machine, whoever's it is."""
        return self[self._fields.index("gpus") :]


class Size(NamedTuple):
    """Within a shape, less of any of these never makes a job harder to start."""

    memory_mb: int
    gpu_memory_mb: int
    limit: float


class Bounds(NamedTuple):
    """A quick test of sizes. It passes all that fit, and few that do not."""

    memory_mb: float
    """For a job of any length; negative if none can fit."""
    brief_memory_mb: float
    """For a job whose time limit is at most `brief_limit`."""
    brief_limit: float

    def admit(self, size: Size) -> bool:
        fits_at_any_length = size.memory_mb <= self.memory_mb
        fits_if_brief = size.limit <= self.brief_limit and size.memory_mb <= self.brief_memory_mb
        return fits_at_any_length or fits_if_brief


class Allocation(NamedTuple):
    """A job on the machine, or one that a plan puts there."""

    job: Job
    shape: Shape
    size: Size
    gpus: tuple[int, ...]
    end: float
    """When its processes are gone at the latest."""


def demand_of(spec: Spec, policy: Policy) -> tuple[Shape, Size]:
    group = None if spec.max_concurrent is None else spec.group
    shape = Shape(
        spec.user,
        spec.project,
        group,
        None if group is None else spec.max_concurrent,
        spec.gpus,
        spec.shared and spec.gpus > 0,
        spec.preemptible,
        spec.time_limit is None,
        spec.grace_or(policy.grace_secs),
        spec.cpus,
        spec.gpu_model,
    )
    limit = inf if spec.time_limit is None else spec.time_limit
    return shape, Size(spec.memory_mb or 0, spec.gpu_memory_mb or 0, limit)


def allocation_of(job: Job, policy: Policy, gpus: tuple[int, ...], start: float) -> Allocation:
    shape, size = demand_of(job.spec, policy)
    return Allocation(job, shape, size, gpus, start + size.limit + shape.grace)


def suitable_gpus(spec: Spec, machine: Machine) -> list[Gpu]:
    wanted = spec.gpu_memory_mb or 0
    return [gpu for gpu in machine.gpus if wanted <= (gpu.memory_mb or wanted) and is_model(spec.gpu_model, gpu.model)]


def host_memory_mb(spec: Spec, machine: Machine) -> int:
    return (spec.memory_mb or 0) + ((spec.gpu_memory_mb or 0) * spec.gpus if machine.unified_memory else 0)


def could_fit(spec: Spec, machine: Machine) -> bool:
    """On this machine, were it empty."""
    has_gpus = machine.fault is not None or spec.gpus <= len(suitable_gpus(spec, machine))
    return (
        has_gpus
        and spec.nodes == 1
        and spec.cpus <= machine.cpus
        and host_memory_mb(spec, machine) <= machine.memory_mb
    )
