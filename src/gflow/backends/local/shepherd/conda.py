"""Activating a conda environment before the job starts, so that a failure has a cause and the log stays clean."""

import os
import subprocess

from gflow.backends.local.shepherd.capture import Capture, variables_in
from gflow.backends.local.shepherd.program import CannotStart, find_bash, find_program, is_executable

_PATIENCE_SECS = 120
_USUAL_HOMES = ("~/miniforge3", "~/miniconda3", "~/anaconda3", "~/mambaforge", "/opt/conda")
# Like conda itself, this ignores the status of activate.d scripts, which often end with a test that is false.
_ACTIVATE_AND_PRINT = 'code=$("$@") || exit; eval "$code" >&2; exec /usr/bin/env -0'


def _tools(environment: dict[str, str]) -> list[str]:
    home = environment.get("HOME", "")
    paths = [environment.get("CONDA_EXE"), environment.get("MAMBA_EXE")]
    paths += (find_program(name, environment) for name in ("conda", "mamba", "micromamba"))
    paths += (prefix.replace("~", home) + "/bin/conda" for prefix in _USUAL_HOMES)
    return list({os.path.realpath(path): path for path in paths if path and is_executable(path)}.values())


def activated(name: str, environment: dict[str, str], capture: Capture) -> dict[str, str]:
    """The environment after activation, by the first tool that knows the name."""
    if environment.get("CONDA_DEFAULT_ENV") == name and os.path.isdir(environment.get("CONDA_PREFIX", "")):
        return environment
    complaints = []
    for tool in _tools(environment):
        is_conda = "mamba" not in os.path.basename(tool)
        request = ["shell.bash", "activate", name] if is_conda else ["shell", "activate", "--shell", "bash", name]
        try:
            command = [find_bash(environment), "-c", _ACTIVATE_AND_PRINT, "bash", tool, *request]
            result = capture.run(command, environment, _PATIENCE_SECS)
        except (subprocess.SubprocessError, OSError) as error:
            complaints.append(f"{tool}: {error if isinstance(error, OSError) else 'no answer'}")
            continue
        if result.returncode == 0:
            return variables_in(result.stdout)
        complaints.append(f"{os.path.basename(tool)}: {' '.join(os.fsdecode(result.stderr).split())[:300]}")
    cause = complaints[0] if complaints else "no conda, mamba or micromamba was found on its PATH"
    raise CannotStart(f"cannot activate the conda environment {name!r}: {cause}")
