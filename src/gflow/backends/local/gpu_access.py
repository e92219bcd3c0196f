"""How a job is told which GPUs it has, and which device nodes it must not open."""

import os
from glob import glob

from gflow.backends.local.protocol import VISIBLE_GPUS_VARIABLES
from gflow.model.gpus import Machine, is_drivers_uuid
from gflow.model.job import Job


def variables(job: Job, machine: Machine) -> dict[str, str]:
    gpus = machine.among(job.gpu_ids)
    # Whole cards go by number, since some programs can read nothing else there.
    visible = ",".join(str(gpu.index) if gpu.instance_of is None else gpu.uuid for gpu in gpus)
    for_containers = ",".join(gpu.uuid if is_drivers_uuid(gpu.uuid) else str(gpu.index) for gpu in gpus)
    return {
        **dict.fromkeys(VISIBLE_GPUS_VARIABLES, visible),
        "CUDA_DEVICE_ORDER": "PCI_BUS_ID",
        "GFLOW_GPU_IDS": ",".join(map(str, job.gpu_ids or ())),
        "GFLOW_GPU_UUIDS": ",".join(gpu.uuid for gpu in gpus),
        "NVIDIA_VISIBLE_DEVICES": for_containers or "none",
    }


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
