"""How much of the machine is free, cheaply enough to ask after every step."""

from gflow.scheduler.policy.fit import inventory
from gflow.scheduler.state import QueueState


def availability(queue: QueueState) -> dict[int, bool]:
    """In gflow's sense: a GPU stays available under shared jobs, and outside the allowed set."""
    on_gpu = inventory.allocations_by_gpu(queue)
    available = {}
    for gpu in queue.machine.gpus:
        allocations = on_gpu.get(gpu.index)
        is_open = (
            all(t.shape.shared for t in allocations)
            if allocations
            else not inventory.is_used_outside(queue, gpu, False)
        )
        has_strays = bool(gpu.processes and inventory.stray_jobs(queue, gpu))
        available[gpu.index] = is_open and gpu.index not in queue.devices.outages and not has_strays
    return available


def free_memory_mb(queue: QueueState, now: float) -> int:
    here = inventory.Inventory(queue, now)
    return max(0, queue.machine.memory_mb - sum(here.host_memory(t.shape, t.size) for t in queue.allocations.values()))
