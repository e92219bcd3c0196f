"""Whose the processes on a GPU are."""

from collections.abc import Mapping

from msgspec import structs

from gflow.machine import host
from gflow.model.gpus import Gpu, ProcessOnGpu

# These draw a desktop, and some open a compute context for it.
_DESKTOP = ("Xorg", "Xwayland", "gnome-shell", "gnome-remote-de", "gnome-control-c", "kwin_", "plasmashell", "nautilus")
_MPS_SERVER = "nvidia-cuda-mps"
"""It only works for its clients, which are listed too."""


def attributed(gpu: Gpu, supervisors: Mapping[int, int]) -> Gpu:
    """Takes job ids by the pids whose descendants they are. It drops the processes that keep nobody off a GPU."""
    processes: list[ProcessOnGpu] = []
    for process in gpu.processes:
        name, ancestors = host.lineage(process.pid) or ("", None)
        if not name.startswith((*_DESKTOP, _MPS_SERVER)):
            job = next((supervisors[pid] for pid in ancestors or () if pid in supervisors), None)
            processes.append(structs.replace(process, outside=ancestors is not None and job is None, job=job))
    return structs.replace(gpu, processes=tuple(processes))
