"""Running the daemon through systemctl."""

from __future__ import annotations

import os
import subprocess
import time

from gflow.cli.gflowd import units
from gflow.cli.program import warn
from gflow.client.client import Client
from gflow.client.transport import ConnectionLost, NoDaemon
from gflow.config import lock
from gflow.config.paths import StateDir
from gflow.config.sources import Config
from gflow.model.errors import Unavailable

_PATIENCE_SECS = 120
_LOOK_EVERY_SECS = 0.05


class Manager:
    def __init__(self, system: bool = False) -> None:
        self._scope = [] if system else ["--user"]

    def is_there(self) -> bool:
        return not self._run("show-environment").returncode

    def is_active(self) -> bool:
        return not self._run("is-active", "--quiet", units.NAME).returncode

    def do(self, *words: str) -> None:
        if (result := self._run(*words)).returncode:
            cause = " ".join(result.stderr.split()) or f"exit code {result.returncode}"
            raise Unavailable(f"{' '.join(result.args)} failed ({cause}); see {self.journal}")

    @property
    def journal(self) -> str:
        return " ".join(["journalctl", *self._scope, "-u", units.NAME])

    def until_answering(self, config_file: str | None) -> None:
        """systemctl returns as soon as the process exists."""
        deadline = time.monotonic() + _PATIENCE_SECS
        while time.monotonic() < deadline and self.is_active():
            if (holder := lock.holder(StateDir())) is not None and holder.port:
                config = Config(config_file)
                config.add("the unit", ["daemon", "port"], holder.port)
                try:
                    Client(config).call("GET", "/status")
                    return
                except (NoDaemon, ConnectionLost):
                    pass
            time.sleep(_LOOK_EVERY_SECS)
        raise Unavailable(f"gflowd did not come up under systemd; see {self.journal}, or run gflow doctor")

    def _run(self, *words: str) -> subprocess.CompletedProcess[str]:
        command = ["systemctl", *self._scope, *words]
        try:
            return subprocess.run(
                command, stdin=subprocess.DEVNULL, capture_output=True, errors="replace", timeout=_PATIENCE_SECS
            )
        except (OSError, subprocess.TimeoutExpired) as error:
            return subprocess.CompletedProcess(command, 1, "", str(error))


def hosting_unit() -> units.Installed | None:
    """The user unit, if it is ours, is for this state directory, and has a systemd to run it."""
    unit = units.Installed()
    if unit.is_stock:
        warn([f"{unit.path} is gflow's old unit, and is not used; gflowd service install replaces it"])
    if unit.state is None or os.path.realpath(unit.state) != os.path.realpath(StateDir().root):
        return None
    if not Manager().is_there():
        warn([f"{unit.path} is not used, because this session cannot reach a user systemd"])
        return None
    return unit
