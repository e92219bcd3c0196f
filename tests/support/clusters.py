"""A lab that is joined to a throwaway Slurm as the cluster `hpc`."""

import json

from tests.support.lab import until
from tests.support.slurm import SYSTEM_PATH, system_program
from tests.support.sshd import HOST

POLL_SECS = 0.3


def _toml(value):
    if isinstance(value, dict):
        return "{" + ", ".join(f"{json.dumps(key)} = {_toml(item)}" for key, item in value.items()) + "}"
    return json.dumps(value, default=str)


def cluster_table(lab, slurm, sshd=None, **keys):
    """Slurm's commands are looked for in the lab's `shims` first."""
    (lab.root / "shims").mkdir(0o755, exist_ok=True)
    keys = {
        "partition": "gpu",
        "poll_interval_secs": POLL_SECS,
        "command_env": slurm.env | {"PATH": f"{lab.root}/shims:{SYSTEM_PATH}"},
        **({"ssh": HOST, "ssh_options": ["-F", sshd.client_config]} if sshd else {}),
        **keys,
    }
    return "[clusters.hpc]\n" + "".join(f"{key} = {_toml(value)}\n" for key, value in keys.items())


def shim(lab, command, text):
    """Puts a script in front of one of Slurm's commands. In it, `real` runs the command."""
    path = lab.root / "shims" / command
    draft = path.with_suffix(".new")
    draft.write_text(
        f'#!/bin/bash\narguments=("$@")\nreal() {{ {system_program(command)} "${{arguments[@]}}"; }}\n{text}\n'
    )
    draft.chmod(0o755)
    draft.rename(path)


def send(lab, *arguments, **settings):
    return lab.submit("--cluster", "hpc", *arguments, **settings)


def slurm_id(lab, job_id):
    return until(lambda: (lab.job(job_id)["remote"] or {}).get("id"), f"job {job_id} to have a Slurm id")


def fault(lab):
    (cluster,) = lab.get("/info")["clusters"]
    return cluster["detail"]
