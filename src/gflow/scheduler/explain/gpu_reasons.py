"""Why one GPU cannot take a job."""

from gflow.model.gpus import Gpu
from gflow.model.text.references import format_ids
from gflow.model.text.units import format_memory, plural
from gflow.scheduler.policy.demand import Shape
from gflow.scheduler.policy.fit import inventory
from gflow.scheduler.policy.fit.capacity import Capacity
from gflow.scheduler.policy.fit.devices import OutageKind
from gflow.scheduler.state import QueueState

IN_USE = ""

Why = tuple[str, str | None]
"""Words that follow "GPU 0 is", and what would help."""


def why_not_free(queue: QueueState, capacity: Capacity, gpu: Gpu, shape: Shape, has_job: bool) -> Why:
    return _out_of_reach(queue, gpu, shape) or _taken(queue, capacity, gpu, shape, has_job)


def _out_of_reach(queue: QueueState, gpu: Gpu, shape: Shape) -> Why | None:
    devices, index = queue.devices, gpu.index
    if outage := devices.outages.get(index):
        if outage.kind is OutageKind.SPLIT:
            return "in MIG mode", None
        remedy = f"an administrator's gctl gpu resume {index}" if outage.kind is OutageKind.DRAINED else None
        return f"{outage.kind.replace('_', ' ')} ({outage.detail})", remedy
    if not devices.is_allowed(index):
        return "not in the allowed set", "gctl set-gpus allows more GPUs"
    if index not in devices.matching(shape.gpu_model, shape.gpus):
        if shape.gpu_model is None:
            return "part of a card in MIG mode", f"--gpus {gpu.profile or 'mig'}:1 asks for such a part"
        return f"not of model {shape.gpu_model}", None
    if index in devices.avoided_by(shape.user, shape.gpu_model, shape.gpus):
        own = [each for each in devices.suspicions[index] if each.user == shape.user]
        cause = own[0].prolog or f"jobs {format_ids([job_id for each in own for job_id in each.jobs])} failed there"
        return f"avoided since {cause}", f"if the GPU is well, gctl gpu resume {index}"
    return None


def _taken(queue: QueueState, capacity: Capacity, gpu: Gpu, shape: Shape, has_job: bool) -> Why:
    index = gpu.index
    if index not in capacity.inventory.order:
        return "being tested", None
    if strays := inventory.stray_jobs(queue, gpu):
        return f"used without leave by job{'s' * (len(strays) > 1)} {', '.join(map(str, strays))}", "cancel that job"
    if shape.shared and index in capacity.open and capacity.is_full(index):
        rule = "exclusive-process mode" if gpu.health.max_processes else "limits.max_jobs_per_gpu"
        return f"full with {plural(capacity.inventory.max_jobs_on(index), 'job')} ({rule})", None
    if has_job:
        return IN_USE, None
    if pids := [str(process.pid) for process in inventory.outside_processes(queue, gpu, False)]:
        remedy = "end the outside process, or exempt it with gctl gpu-process ignore"
        return f"used by an outside process (pid {', '.join(pids)})", remedy
    if gpu.is_filled_by_others:
        return f"used from outside the queue ({format_memory(gpu.other_mb)} of its memory)", None
    if index not in capacity.open:
        return "promised to another job", None
    if outside_mb := capacity.inventory.outside_mb.get(index):
        return f"short of memory for it ({format_memory(outside_mb)} is in use outside the queue)", None
    return "short of memory for it", None
