"""Python in a snapshot: its jobs import the frozen code, and leave the project's virtual environment alone.

Tools such as uv install the project into the `.venv` beside its `pyproject.toml`. Through a link they would point the
live environment at the snapshot. So the snapshot gets a thin environment of its own, which reads the live one's
packages and takes whatever is installed.
"""

import os
import shutil
from collections.abc import Mapping
from pathlib import Path

from gflow.config.paths import SNAPSHOT_ENVIRONMENTS, SNAPSHOT_PYTHON

_LARGEST_SCRIPT_BYTES = 1 << 16


def add_import_hook(root: str, source: str) -> None:
    directory = Path(root, SNAPSHOT_PYTHON)
    directory.mkdir()
    shutil.copyfile(Path(__file__).with_name("snapshot_imports.py"), directory / "sitecustomize.py")
    (directory / "source").symlink_to(source)


def is_project_environment(path: str) -> bool:
    live = Path(path)
    return live.name == ".venv" and (live / "pyvenv.cfg").is_file() and live.with_name("pyproject.toml").is_file()


def thin_environment(path: str, root: str, source: str) -> str:
    """Makes one over the live environment at `path`, and returns where it is."""
    live, thin = Path(path), Path(root, SNAPSHOT_ENVIRONMENTS, os.path.relpath(path, source))
    (thin / "bin").mkdir(parents=True)
    for entry in (*live.iterdir(), *(live / "bin").iterdir()):
        copy = thin / entry.relative_to(live)
        if entry.is_symlink():
            copy.symlink_to(entry.readlink())
        elif entry.is_file() and entry.stat().st_size <= _LARGEST_SCRIPT_BYTES:
            content = entry.read_bytes()
            copy.write_bytes(content if b"\0" in content else content.replace(bytes(live), bytes(thin)))
            shutil.copymode(entry, copy)
        elif entry not in (live / "bin", live / "lib"):
            copy.symlink_to(entry)
    hook = os.path.join(root, SNAPSHOT_PYTHON, "sitecustomize.py")
    for packages in live.glob("lib/*/site-packages"):
        own = thin / packages.relative_to(live)
        own.mkdir(parents=True)
        line = f"import runpy, site; site.addsitedir({str(packages)!a}); runpy.run_path({hook!a})\n"
        (own / "~live_packages.pth").write_text(line)  # the name sorts it after those of later installs
    return str(thin)


def variables(environment: Mapping[bytes, bytes], root: str, source: str) -> dict[bytes, bytes]:
    """What to set for a job, once PYTHONPATH has moved to the snapshot."""
    hook = os.fsencode(os.path.join(root, SNAPSHOT_PYTHON))
    changed = {b"PYTHONPATH": b":".join(filter(None, (hook, environment.get(b"PYTHONPATH"))))}
    thin_ones = Path(root, SNAPSHOT_ENVIRONMENTS)
    if thin_ones.exists() or b"UV_PROJECT_ENVIRONMENT" in environment:
        changed[b"UV_NO_SYNC"] = b"1"  # or `uv run` would install every package again
    active = Path(os.fsdecode(environment.get(b"VIRTUAL_ENV", b"/"))).resolve()
    if active.is_relative_to(source) and (thin_ones / active.relative_to(source)).exists():
        changed[b"VIRTUAL_ENV"] = bytes(root / active.relative_to(source))
    return changed
