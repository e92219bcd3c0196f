"""The package works away from the checkout."""

import shutil
import subprocess
import sys
from pathlib import Path

import pytest

ROOT = Path(__file__).parents[2]


def test_wheel_installs_and_runs_a_job(lab):
    uv = shutil.which("uv", path=ROOT / ".tools" / "uv" / "bin") or shutil.which("uv")
    if not uv:
        pytest.skip("uv is not installed; make install brings it")
    python = lab.root / "venv" / "bin" / "python"

    def run(*arguments):
        subprocess.run([uv, "--quiet", *arguments], cwd=lab.root, check=True)

    run("build", "--out-dir", "dist", ROOT)  # by way of the source distribution, so that is tested too
    run("venv", "--python", sys.executable, "venv")
    run("pip", "install", "--python", python, "--constraints", ROOT / "constraints.txt", *lab.root.glob("dist/*.whl"))
    assert lab.out(python, "-c", "import gflow; print(gflow.__file__)").startswith(str(lab.root))
    lab.env["PATH"] = f"{python.parent}:/usr/bin:/bin"
    lab.start()
    lab.run("gbatch", "--wait", "--gpus", "2", "echo $CUDA_VISIBLE_DEVICES")
    assert lab.out("gjob", "log", "1") == "0,1\n"
    assert "gjob-1" in lab.out("gqueue", "--all", "--output", "yaml")
    assert "export function" in lab.get("/ui/static/views/overview.js")
