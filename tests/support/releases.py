"""Wheels of this checkout and of the last release, for tests of an upgrade."""

import os
import shutil
import subprocess
from pathlib import Path
from unittest import SkipTest

ROOT = Path(__file__).parents[2]
LAST_RELEASE = "cc65635"


def uv():
    if path := shutil.which("uv", path=ROOT / ".tools" / "uv" / "bin") or shutil.which("uv"):
        return path
    raise SkipTest("uv is not installed; make install brings it")


def source(directory):
    """Unpacks the last release into a new directory."""
    archive = subprocess.run(["git", "-C", ROOT, "archive", LAST_RELEASE], capture_output=True)
    if archive.returncode:
        raise SkipTest(f"this checkout does not have commit {LAST_RELEASE}, the last release")
    directory.mkdir()
    subprocess.run(["tar", "-x", "-C", directory], input=archive.stdout, check=True)
    return directory


def build_wheel(project, directory):
    """By way of the source distribution, so that is tested too."""
    subprocess.run([uv(), "--quiet", "build", "--out-dir", directory, project], check=True, umask=0o022)
    return next(Path(directory).glob("*.whl"))


def index_variables():
    """What a job needs in order to find packages where the tests find them."""
    names = [name for name in os.environ if name.startswith(("UV_", "SSL_")) or name.upper().endswith("_PROXY")]
    return {name: os.environ[name] for name in names}
