"""A GPU in replies: gflow's fields, then ours."""

from msgspec import UNSET, Struct, UnsetType

from gflow.daemon.api.schemas import wire
from gflow.model.gpus import Gpu
from gflow.model.text.units import format_memory
from gflow.scheduler.explain import availability, gpu_sentences, sentences
from gflow.scheduler.policy.demand import Allocation
from gflow.scheduler.policy.fit import inventory
from gflow.scheduler.policy.fit.devices import OutageKind
from gflow.scheduler.policy.plan import Plan
from gflow.scheduler.state import QueueState

_REASONS = {OutageKind.UNREADABLE: "nvml_query_failed", OutageKind.SPLIT: "mig_mode"}


class JobOnGpu(Struct):
    id: int
    run_name: str
    user: str
    shared: bool
    gpu_memory_limit_mb: int | None
    memory_used_mb: int | None


class ReservationOnGpu(Struct):
    id: int
    user: str
    end_time: wire.Time


class DrainForm(Struct):
    reason: str
    since: wire.Time
    by: str | None


class GpuForm(Struct, kw_only=True):
    uuid: str
    index: int
    available: bool
    reason: str | UnsetType = UNSET

    model: str | None
    memory_total_mb: int | None
    memory_used_mb: int | None
    load_percent: int | None
    jobs: list[JobOnGpu]
    outside_pids: list[int]
    restricted: bool
    fault: str | None
    reservation: ReservationOnGpu | None
    held_for: int | None
    warnings: list[str]
    drained: DrainForm | None
    not_ready: str | None
    avoided_by: list[str]
    mig_mode: bool
    mig_profile: str | None
    mig_instance_of: int | None


class MissingGpu(Struct):
    uuid: str
    model: str | None
    last_index: int
    index: int
    """By which jobs, reservations and the allowed set name it meanwhile."""
    detail: str


def gpu_forms(queue: QueueState, plan: Plan) -> list[GpuForm]:
    on_gpu, devices = inventory.allocations_by_gpu(queue), queue.devices
    held = dict.fromkeys(plan.reserved.gpus, plan.reserved.job.id) if plan.reserved else {}
    held |= {index: job_id for job_id, gpus in plan.claims.items() for index in gpus}
    reserved = {
        index: ReservationOnGpu(r.id, r.user, wire.time_of(r.end))
        for r in plan.capacity.inventory.reservations
        if r.start <= plan.now
        for index in r.indices
    }
    forms, available = [], availability.availability(queue)
    for gpu in queue.machine.gpus:
        allocations, drain, outage = on_gpu.get(gpu.index, []), devices.drain_of(gpu), devices.outages.get(gpu.index)
        outside = sorted(process.pid for process in inventory.outside_processes(queue, gpu, bool(allocations)))
        suspicions = [each for each in devices.suspicions.get(gpu.index, ()) if each.announce_at is None]
        forms.append(
            GpuForm(
                uuid=gpu.uuid,
                index=gpu.index,
                available=available[gpu.index],
                reason=_reason(queue, gpu, outside, bool(allocations)),
                model=gpu.model,
                memory_total_mb=gpu.memory_mb,
                memory_used_mb=None if drain and gpu.fault else gpu.used_mb,
                load_percent=gpu.load,
                jobs=_jobs_on(gpu, allocations, plan),
                outside_pids=[] if drain and gpu.fault else outside,
                restricted=not devices.is_allowed(gpu.index),
                fault=None if drain else gpu.fault,
                reservation=reserved.get(gpu.index),
                held_for=held.get(gpu.index),
                warnings=[f"Job {job_id} uses it, and was not given it." for job_id in inventory.stray_jobs(queue, gpu)]
                + [f"Job {t.job.id}: {warning}" for t in allocations for warning in sentences.alerts(t.job)]
                + [gpu_sentences.suspect_gpu(gpu.index, each, plan.now) for each in suspicions],
                drained=DrainForm(drain.reason, wire.time_of(drain.since), drain.by) if drain else None,
                not_ready=outage.detail if outage and outage.kind is OutageKind.NOT_READY else None,
                avoided_by=[each.user for each in suspicions],
                mig_mode=gpu.is_split,
                mig_profile=gpu.profile,
                mig_instance_of=gpu.instance_of,
            )
        )
    return forms


def missing_gpus(queue: QueueState) -> list[MissingGpu]:
    return [
        MissingGpu(each.uuid, each.model, each.missing_from or 0, index, gpu_sentences.missing_gpu(each))
        for index, each in enumerate(queue.controls.gpus)
        if each.is_missing_card
    ]


def _reason(queue: QueueState, gpu: Gpu, outside_pids: list[int], has_job: bool) -> str | UnsetType:
    if outage := queue.devices.outages.get(gpu.index):
        return _REASONS.get(outage.kind) or f"{outage.kind}({outage.detail})"
    if outside_pids and not has_job:
        return f"unmanaged(pid={','.join(map(str, outside_pids))})"
    if gpu.is_filled_by_others and not has_job:
        return f"unmanaged(memory={format_memory(gpu.other_mb)})"
    ignored = sorted(pid for index, pid in queue.ignored if index == gpu.index)
    return f"manual_ignore(gpu={gpu.index},pid={','.join(map(str, ignored))})" if ignored else UNSET


def _jobs_on(gpu: Gpu, allocations: list[Allocation], plan: Plan) -> list[JobOnGpu]:
    used_mb, claim_mb = inventory.memory_by_job(gpu, allocations), plan.capacity.inventory.claim_mb
    return [
        JobOnGpu(
            job.id, job.name, shape.user, shape.shared, claim_mb(shape, size, gpu.index) or None, used_mb.get(job.id)
        )
        for job, shape, size, *_ in allocations
    ]
