"""Which GPUs may be given out at all, worked out once for each pass."""

from gflow.model.gpus import Gpu, ProcessOnGpu, is_model
from gflow.scheduler.policy.demand import Allocation, Shape, Size
from gflow.scheduler.state import QueueState


def outside_processes(queue: QueueState, gpu: Gpu, has_job: bool) -> list[ProcessOnGpu]:
    """Processes that keep a GPU from jobs. Beside a job, only those known not to be its own."""
    return [
        process
        for process in gpu.processes
        if (process.outside or not has_job) and (gpu.index, process.pid) not in queue.ignored
    ]


def stray_jobs(queue: QueueState, gpu: Gpu) -> list[int]:
    """The jobs that use a GPU which they were not given."""
    users = {process.job for process in gpu.processes if (gpu.index, process.pid) not in queue.ignored}
    return sorted(job for job in users if job in queue.allocations and gpu.index not in queue.allocations[job].gpus)


def allocations_by_gpu(queue: QueueState) -> dict[int, list[Allocation]]:
    on_gpu: dict[int, list[Allocation]] = {}
    for allocation in queue.allocations.values():
        for index in allocation.gpus:
            on_gpu.setdefault(index, []).append(allocation)
    return on_gpu


class Inventory:
    def __init__(self, queue: QueueState, now: float) -> None:
        self.policy, self.machine = queue.policy, queue.machine
        allowed = queue.controls.allowed_gpus
        usable = [gpu for gpu in self.machine.gpus if gpu.fault is None and (allowed is None or gpu.index in allowed)]
        if self.policy.strategy == "random":
            queue.random.shuffle(usable)
        elif order := self.policy.gpu_order:
            usable.sort(key=lambda gpu: order.index(gpu.index) if gpu.index in order else len(order))
        self.order = [gpu.index for gpu in usable]
        """The usable GPUs, in the order in which they are given out."""
        self.capacity_mb = {gpu.index: gpu.memory_mb for gpu in usable}
        is_mapped = self.policy.strategy == "topology" and all(
            len(g.distances) == len(self.machine.gpus) for g in usable
        )
        self.distances = tuple(gpu.distances for gpu in self.machine.gpus) if is_mapped else ()
        self.foreign: set[int] = set()
        self.with_stray_jobs: set[int] = set()
        self.outside_mb: dict[int, int] = {}
        self.undeclared_mb: dict[int, int] = {}
        """Memory in use on a GPU beyond what its jobs declared."""
        on_gpu = allocations_by_gpu(queue)
        for gpu in usable:
            if gpu.processes:
                self._account_for_processes(queue, gpu, on_gpu.get(gpu.index, []))
        self.reservations = [r for r in queue.controls.reservations if r.cancelled_at is None and r.end > now]

    def _account_for_processes(self, queue: QueueState, gpu: Gpu, allocations: list[Allocation]) -> None:
        if outside_processes(queue, gpu, bool(allocations)):
            self.foreign.add(gpu.index)
        if stray_jobs(queue, gpu):
            self.with_stray_jobs.add(gpu.index)
        outside = sum(p.memory_mb or 0 for p in gpu.processes if p.outside or not allocations)
        declared = sum(allocation.size.gpu_memory_mb for allocation in allocations)
        self.outside_mb[gpu.index] = outside
        self.undeclared_mb[gpu.index] = max(outside, sum(p.memory_mb or 0 for p in gpu.processes) - declared)

    def is_model(self, index: int, wanted: str | None) -> bool:
        return is_model(wanted, self.machine.gpus[index].model)

    def host_memory(self, shape: Shape, size: Size) -> int:
        return size.memory_mb + (size.gpu_memory_mb * shape.gpus if self.machine.unified_memory else 0)
