"""The daemon's end of the launcher."""

import asyncio
import os
import socket
import subprocess

from gflow.backends.local.interpreter import bare_command
from gflow.backends.local.protocol import RUN_VARIABLE

_FULL_WAIT_SECS = 0.005


class Nursery:
    def __init__(self, output_path: str) -> None:
        self._output_path = output_path
        self._launcher: subprocess.Popen[bytes] | None = None
        self._channel: socket.socket | None = None

    def open(self) -> socket.socket:
        """Starts a launcher unless one is alive."""
        if self._channel is not None and self._launcher is not None and self._launcher.poll() is None:
            return self._channel
        self.close()
        ours, theirs = socket.socketpair()
        with theirs, open(self._output_path, "ab") as output:
            self._launcher = subprocess.Popen(
                [*bare_command("launcher"), str(theirs.fileno())],
                stdin=subprocess.DEVNULL,
                stdout=output,
                stderr=output,
                pass_fds=[theirs.fileno()],
                cwd="/",
                env={name: value for name, value in os.environ.items() if name != RUN_VARIABLE},
                start_new_session=True,
            )
        ours.setblocking(False)
        self._channel = ours
        return ours

    async def hand_over(self, listener: socket.socket) -> None:
        while True:
            try:
                socket.send_fds(self.open(), [b"r"], [listener.fileno()])
                return
            except BlockingIOError:  # hundreds of jobs started at once
                await asyncio.sleep(_FULL_WAIT_SECS)

    def close(self) -> None:
        """The launcher exits once it has forked what it was handed."""
        if self._channel is not None:
            self._channel.close()
            self._channel = None
