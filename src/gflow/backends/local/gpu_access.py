"""How a job is told which GPUs it has, and which device nodes it must not open."""

import os
from collections.abc import Mapping
from glob import glob

from gflow.backends.local.protocol import VISIBLE_GPUS_VARIABLES
from gflow.model.gpus import Machine, is_drivers_uuid
from gflow.model.job import Job

_MPS_CONTROL = "/tmp/nvidia-mps/control"


def variables(job: Job, machine: Machine, environment: Mapping[str, str]) -> dict[str, str]:
    gpus = machine.among(job.gpu_ids)
    uuids = ",".join(gpu.uuid if is_drivers_uuid(gpu.uuid) else str(gpu.index) for gpu in gpus)
    # Numbers wherever they are right, since some programs can read nothing else there.
    by_uuid = gpus and _cuda_counts_otherwise(machine, environment)
    visible = uuids if by_uuid else ",".join(str(gpu.index) for gpu in gpus)
    return {
        **dict.fromkeys(VISIBLE_GPUS_VARIABLES, visible),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GFLOW_GPU_IDS": ",".join(map(str, job.gpu_ids or ())),
        "GFLOW_GPU_UUIDS": ",".join(gpu.uuid for gpu in gpus),
        "NVIDIA_VISIBLE_DEVICES": uuids or "none",
    }


def _cuda_counts_otherwise(machine: Machine, environment: Mapping[str, str]) -> bool:
    """Than NVML: with a split card, or under MPS, whose server starts only when its first client comes."""
    if any(gpu.is_split or gpu.has_mps_server for gpu in machine.gpus):
        return True
    return bool(environment.get("CUDA_MPS_PIPE_DIRECTORY")) or os.path.lexists(_MPS_CONTROL)


def device_nodes(job: Job, machine: Machine) -> tuple[list[str], list[str]]:
    """Those of its own cards, and those to hide. None at all if its own are not known."""
    gpus = machine.among(job.gpu_ids)
    if all(gpu.minor is None for gpu in machine.gpus) or any(gpu.minor is None for gpu in gpus):
        return [], []
    own = [f"/dev/nvidia{gpu.minor}" for gpu in gpus]
    others = {f"/dev/nvidia{gpu.minor}" for gpu in machine.gpus if gpu.minor is not None}
    if any(gpu.minor is None for gpu in machine.gpus):  # a card that is lost does not say which node is its own
        others.update(glob("/dev/nvidia[0-9]*"))
    others.update(filter(os.path.exists, (node for gpu in machine.gpus for node in gpu.access_nodes)))
    return own, sorted(others.difference(own, *(gpu.access_nodes for gpu in gpus)))
