"""Which limits are in force on this machine, and by what means."""

import sys
from collections.abc import Mapping
from pathlib import Path

from msgspec import Struct

from gflow.config.paths import serves_everyone
from gflow.daemon.setup.settings import Settings
from gflow.model.gpus import Machine


class Means(Struct):
    in_force: bool
    how: str


class Enforcement(Struct):
    owners: Means
    memory: Means
    cpus: Means
    gpus: Means
    services: Means


def enforcement(
    settings: Settings, machine: Machine, cgroups: Mapping[str, int], firewall_fault: str | None
) -> Enforcement:
    owners = Means(True, "each job runs as its submitter")
    if not serves_everyone():
        owners = Means(False, "every job runs as the daemon's account; a daemon of root runs each as its submitter")
    services = Means(True, "only its owner and root can reach a service's port, by nftables")
    if firewall_fault is not None:
        services = Means(False, f"every account can reach a service's port, since {firewall_fault}")
    resources = _memory(settings, cgroups), _cpus(machine, cgroups), _gpus(settings, machine, cgroups)
    return Enforcement(owners, *resources, services)


def _memory(settings: Settings, cgroups: Mapping[str, int]) -> Means:
    if not settings.limits.enforce_memory or sys.platform != "linux":
        return Means(False, "--memory is only counted (limits.enforce_memory, on Linux)")
    if "memory" in cgroups:
        return Means(True, f"--memory is capped by cgroup v{cgroups['memory']}")
    return Means(True, "--memory is enforced by watching each job's processes, since no cgroup can be used")


def _cpus(machine: Machine, cgroups: Mapping[str, int]) -> Means:
    if not machine.cores:
        return Means(False, f"--cpus is only counted, since the {machine.cpus} that are offered cannot be pinned")
    if "cpuset" in cgroups:
        return Means(True, f"--cpus pins a job, by cgroup v{cgroups['cpuset']}")
    return Means(True, "--cpus pins a job by affinity, which the job itself can widen")


def _gpus(settings: Settings, machine: Machine, cgroups: Mapping[str, int]) -> Means:
    nodes = [Path(f"/dev/nvidia{gpu.minor}") for gpu in machine.gpus if gpu.minor is not None]
    if not settings.limits.isolate_gpus:
        cause = "limits.isolate_gpus is off"
    elif not nodes or not all(node.is_char_device() for node in nodes):
        cause = "there are no /dev/nvidiaN nodes to hide"
    elif "devices" not in cgroups:
        cause = "the system allows no device filter" if serves_everyone() else "hiding devices takes root"
    else:
        return Means(True, f"a job can open only its own GPUs, by cgroup v{cgroups['devices']}")
    return Means(False, f"only CUDA_VISIBLE_DEVICES keeps a job on its GPUs, since {cause}")
