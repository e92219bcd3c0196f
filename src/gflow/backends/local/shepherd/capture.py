"""Learning the environment that a shell ends up with, before the job starts."""

import os
import subprocess
import time
from collections.abc import Callable

from gflow.machine.accounts import Account

_LOOK_UP_EVERY_SECS = 0.1
_LOGIN_PATIENCE_SECS = 30
_MARK = "GFLOW-ENVIRONMENT"


class Capture:
    def __init__(self, enter: Callable[[], None], meanwhile: Callable[[], None]) -> None:
        """`enter` runs in the child. `meanwhile` may raise to give up."""
        self._enter, self._meanwhile = enter, meanwhile

    def run(
        self, command: list[str], environment: dict[str, str], patience: float, program: str | None = None
    ) -> subprocess.CompletedProcess[bytes]:
        """A process that is given up on is left to the shepherd, which ends all its descendants."""
        pipe, deadline = subprocess.PIPE, time.monotonic() + patience
        process = subprocess.Popen(
            command,
            executable=program,
            env=environment,
            stdin=subprocess.DEVNULL,
            stdout=pipe,
            stderr=pipe,
            start_new_session=True,
            preexec_fn=self._enter,  # noqa: PLW1509  (a shepherd has one thread)
        )
        while True:
            had_exited = process.poll() is not None
            try:
                output, complaint = process.communicate(timeout=_LOOK_UP_EVERY_SECS)
            except subprocess.TimeoutExpired as late:
                if had_exited:  # and left something in the background, such as an agent, that keeps its streams
                    return subprocess.CompletedProcess(
                        command, process.returncode, late.stdout or b"", late.stderr or b""
                    )
                if time.monotonic() > deadline:
                    raise
                self._meanwhile()
            else:
                return subprocess.CompletedProcess(command, process.returncode, output, complaint)

    def login(self, account: Account) -> dict[str, str]:
        """With no profile at all if the account's shell fails."""
        command = [f"-{os.path.basename(account.shell)}", "-c", f"echo {_MARK}; /usr/bin/env -0"]
        try:
            output = self.run(command, account.variables, _LOGIN_PATIENCE_SECS, account.shell).stdout
        except (subprocess.SubprocessError, OSError):
            output = b""
        return variables_in(output.partition(f"{_MARK}\n".encode())[2]) or account.variables


def variables_in(listing: bytes) -> dict[str, str]:
    pairs = (os.fsdecode(entry).partition("=") for entry in listing.split(b"\0")[:-1])
    return {name: value for name, _, value in pairs if name}
