"""The real gflow, in an environment of its own, since its commands have the same names as ours."""

import fcntl
import shutil
import subprocess
import sys
from functools import cache
from pathlib import Path
from unittest import SkipTest

VERSION = "0.4.18"
_TOOLS = Path(__file__).parents[2] / ".tools"
_TIMEOUT_SECS = 150


def stock_bin() -> Path:
    """The directory of its programs."""
    return peer_bin(f"gflow-{VERSION}", f"runqd=={VERSION}")


@cache
def peer_bin(name: str, requirement: str) -> Path:
    """Installs it if need be. pytest takes the `SkipTest` of a machine that cannot do that as a skip."""
    _TOOLS.mkdir(exist_ok=True)
    venv = _TOOLS / name
    with open(_TOOLS / "peers.lock", "w") as lock:
        fcntl.flock(lock, fcntl.LOCK_EX)  # parallel workers may get here together
        if not (venv / "installed").exists():
            _install(venv, requirement)
            (venv / "installed").touch()
    return venv / "bin"


def _install(venv: Path, requirement: str) -> None:
    python = venv / "bin" / "python"
    if uv := shutil.which("uv", path=_TOOLS / "uv" / "bin"):
        steps = [
            [uv, "venv", "--allow-existing", "--python", sys.executable, venv],
            [uv, "pip", "install", "--only-binary", ":all:", "--python", python, requirement],
        ]
    else:
        steps = [
            [sys.executable, "-m", "venv", venv],
            [python, "-m", "pip", "install", "--only-binary", ":all:", requirement],
        ]
    try:
        for step in steps:
            subprocess.run(step, check=True, capture_output=True, text=True, timeout=_TIMEOUT_SECS)
    except subprocess.SubprocessError as error:
        cause = error.stderr if isinstance(error, subprocess.CalledProcessError) else str(error)
        raise SkipTest(f"{requirement} cannot be installed ({' '.join(cause.split())[-200:]})") from None
