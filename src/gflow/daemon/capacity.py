"""How much of the machine is free, cheaply enough to ask after every step."""

from gflow.scheduler import site
from gflow.scheduler.books import Books


def availability(books: Books) -> dict[int, bool]:
    """In gflow's sense: a GPU stays available under shared jobs, and outside the allowed set."""
    on_gpu = site.occupants(books)
    available = {}
    for gpu in books.machine.gpus:
        tenants = on_gpu.get(gpu.index)
        is_open = all(t.shape.shared for t in tenants) if tenants else not site.outsiders(books, gpu, False)
        available[gpu.index] = is_open and not gpu.fault and not (gpu.processes and site.trespassers(books, gpu))
    return available


def free_memory_mb(books: Books, now: float) -> int:
    here = site.Site(books, now)
    return max(0, books.machine.memory_mb - sum(here.host_memory(t.shape, t.size) for t in books.tenants.values()))
