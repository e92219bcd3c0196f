"""The time while a `grun`'s job runs: passing on signals and, with a terminal of its own, keys and output."""

from __future__ import annotations

import json
import os
import select
import signal
import socket
import termios
import tty
from contextlib import suppress

TYPE_CHECKING = False
if TYPE_CHECKING:
    from gflow.client import wire

_ALSO_PASSED_ON = (signal.SIGUSR1, signal.SIGUSR2, signal.SIGWINCH, signal.SIGTSTP, signal.SIGCONT)
_END_OF_INPUT = b"\x04"


class _Terminal:
    """The job's terminal, of which the user's becomes a raw window."""

    def __init__(self) -> None:
        self.ours, self.theirs = os.openpty()
        self._settings = termios.tcgetattr(0) if os.isatty(0) else None
        self._keys = b""
        self._input_is_open = True
        if self._settings is not None:
            termios.tcsetattr(self.theirs, termios.TCSANOW, self._settings)
            tty.setraw(0, termios.TCSADRAIN)
        os.set_blocking(self.ours, False)
        self.resize()

    def resize(self) -> None:
        termios.tcsetwinsize(self.ours, termios.tcgetwinsize(0) if os.isatty(0) else (24, 80))

    def watched(self) -> tuple[list[int], list[int]]:
        """No more is read while keys wait, and waiting for the job to take them never stops its output."""
        return [self.ours, *([0] if self._input_is_open and not self._keys else [])], [self.ours] if self._keys else []

    def pump(self, readable: list[int], writable: list[int]) -> None:
        if 0 in readable:
            self._keys = os.read(0, 4096)
            if not self._keys:
                self._keys, self._input_is_open = _END_OF_INPUT, False
        if writable:
            with suppress(BlockingIOError):
                self._keys = self._keys[os.write(self.ours, self._keys) :]
        if self.ours in readable:
            self._show()

    def close(self) -> None:
        with suppress(OSError, termios.error):
            while self._show():
                pass
            if self._settings is not None:
                termios.tcsetattr(0, termios.TCSADRAIN, self._settings)

    def _show(self) -> bool:
        try:
            output = os.read(self.ours, 1 << 16)
        except BlockingIOError:
            return False
        rest = output
        while rest:
            rest = rest[os.write(1, rest) :]
        return bool(output)


def _pass_on(number: int, shepherd: socket.socket, terminal: _Terminal | None) -> None:
    def send(message: dict[str, object]) -> None:
        with suppress(OSError):
            shepherd.sendall(json.dumps(message).encode() + b"\n")

    if number == signal.SIGHUP:
        send({"op": "hang_up"})
    elif number == signal.SIGWINCH and terminal:
        terminal.resize()
    elif number == signal.SIGTSTP:  # Ctrl-Z; a group with no shell above it ignores TSTP itself
        send({"op": "signal", "signal": signal.SIGSTOP})
        signal.raise_signal(signal.SIGSTOP)
    else:
        send({"op": "signal", "signal": number})


def run_attached(shepherd: socket.socket, signals: int, own_terminal: bool) -> wire.Ending | None:
    """Returns how the job ended, or None if its shepherd vanished."""
    for number in _ALSO_PASSED_ON:
        signal.signal(number, lambda number, frame: None)
    terminal = _Terminal() if own_terminal else None
    try:
        socket.send_fds(shepherd, [b"s"], [terminal.theirs] if terminal else [0, 1, 2])
        pending = b""
        while True:
            reading, writing = terminal.watched() if terminal else ([], [])
            readable, writable, _ = select.select([shepherd.fileno(), signals, *reading], writing, ())
            if terminal:
                terminal.pump(readable, writable)
            if signals in readable:
                _pass_on(os.read(signals, 1)[0], shepherd, terminal)
            if shepherd.fileno() in readable:
                data = shepherd.recv(1 << 16)
                *lines, pending = (pending + data).split(b"\n")
                ending: wire.Ending | None = next((m["ending"] for m in map(json.loads, lines) if "ending" in m), None)
                if ending is not None or not data:
                    return ending
    finally:
        if terminal:
            terminal.close()
