"""Whose the processes on a GPU are, and which of them keep nobody off it."""

from collections.abc import Iterable, Mapping

from msgspec import structs

from gflow.machine import host
from gflow.model.gpus import Gpu, ProcessOnGpu

_MPS_SERVER = "nvidia-cuda-mps"
"""It only works for its clients, which are listed too."""
_DISPLAY_MB = 2048
_WINDOW_MB = 1024
"""Terminals, editors and browsers open a compute context beside their graphics context."""
_GLANCE_MB = 64
"""A job that renders with EGL opens every card as it looks for its own."""


def attributed(gpu: Gpu, supervisors: Mapping[int, int]) -> Gpu:
    """Takes job ids by the pids whose descendants they are. A dropped process leaves its memory in `other_mb`."""
    processes: list[ProcessOnGpu] = []
    has_mps_server = False
    for process in gpu.processes:
        name, ancestors = host.lineage(process.pid) or ("", None)
        job = next((supervisors[pid] for pid in ancestors or () if pid in supervisors), None)
        if name.startswith(_MPS_SERVER):
            has_mps_server |= job is None
        else:
            processes.append(structs.replace(process, outside=ancestors is not None and job is None, job=job))
    harmless = [each for each in processes if _is_harmless(each, gpu)]
    if _memory_mb(harmless) <= gpu.most_desktop_mb:
        processes = [each for each in processes if each not in harmless]
    may_be_a_jobs = any(each.memory_mb is None and not each.outside for each in processes)
    other_mb = _memory_mb(gpu.processes) - _memory_mb(processes) + (0 if may_be_a_jobs else gpu.other_mb)
    return structs.replace(gpu, processes=tuple(processes), other_mb=other_mb, has_mps_server=has_mps_server)


def _memory_mb(processes: Iterable[ProcessOnGpu]) -> int:
    return sum(each.memory_mb or 0 for each in processes)


def _is_harmless(process: ProcessOnGpu, gpu: Gpu) -> bool:
    """It draws and holds little, and does not take the only compute context that the card allows."""
    if not process.draws or (process.computes and gpu.health.max_processes == 1):
        return False
    most_mb = _GLANCE_MB if process.job else _WINDOW_MB if process.computes else _DISPLAY_MB
    return (process.memory_mb or 0) <= most_mb
