"""A run's record: the file of JSON lines in which its shepherd says how far it has come. Standard library only."""

import json
import os
import time
from contextlib import suppress

from gflow.backends.local.protocol import PORT_VARIABLE, Message, RunPlan, encode

_CREATE = os.O_WRONLY | os.O_CREAT | os.O_EXCL


def read_record(path: str) -> Message:
    """All that its lines say: `shepherd` once claimed, `main` once started, `ending` once over, or else `failure`."""
    record: Message = {}
    try:
        with open(path, "rb") as file:
            for line in file:
                record.update(json.loads(line))
    except (FileNotFoundError, ValueError):  # a line cut short by a power failure says nothing
        pass
    return record


def last_sign_of_life(path: str) -> float:
    try:
        return min(os.path.getmtime(path), time.time())
    except OSError:
        return 0


def announce_stop(run_path: str) -> None:
    """Makes the file for which the job may be polling."""
    with suppress(OSError):
        os.close(os.open(f"{run_path}.stop", _CREATE, 0o644))


class RunRecord:
    """The shepherd's end. Making one claims the run, and fails if another has."""

    def __init__(self, plan: RunPlan) -> None:
        self._path = plan["record"]
        self._descriptor = os.open(self._path, _CREATE, 0o600)
        variables = plan["environment"]
        ports = {"port": variables.get("GFLOW_MASTER_PORT"), "service_port": variables.get(PORT_VARIABLE)}
        self.claim = {"shepherd": os.getpid(), **ports, "takes_exec": True}
        self._write(self.claim)
        with suppress(FileNotFoundError):
            os.unlink(f"{self._path.removesuffix('.record')}.pending")

    @property
    def exists(self) -> bool:
        return os.fstat(self._descriptor).st_nlink > 0

    def note(self, message: Message) -> None:
        """What only helps to clean up after a killed shepherd must not stop the job."""
        with suppress(OSError):
            self._write(message)

    def show_life(self) -> None:
        """After a power cut, the record's time says for how long the job had run."""
        with suppress(OSError):
            os.utime(self._descriptor)

    def announce_stop(self) -> None:
        announce_stop(self._path.removesuffix(".record"))

    def end(self, message: Message) -> bool:
        """Returns whether it was written. A record that somebody has removed is made again."""
        with suppress(OSError):
            if not self.exists:
                with suppress(FileExistsError):
                    os.mkdir(os.path.dirname(self._path), 0o711)
                self._descriptor = os.open(self._path, _CREATE, 0o600)
            self._write(message)
            return True
        return False

    def sync(self) -> None:
        os.fsync(self._descriptor)
        directory = os.open(os.path.dirname(self._path), os.O_RDONLY)
        os.fsync(directory)
        os.close(directory)

    def _write(self, message: Message) -> None:
        line = encode(message)
        if os.write(self._descriptor, line) < len(line):
            raise OSError("the record was cut short")
