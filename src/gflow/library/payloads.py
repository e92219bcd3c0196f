"""The caller's side of the files that carry calls to jobs and outcomes back. `worker.py` describes them."""

from __future__ import annotations

import io
import marshal
import os
import pickle
import sys
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache
from importlib.util import MAGIC_NUMBER
from types import CodeType
from typing import IO, Any

import cloudpickle

from gflow.library import scratch, worker

Call = tuple[tuple[object, ...], Mapping[str, object]]
_WORKER = "worker.pyc"


class RemoteTraceback(Exception):
    """The cause of an exception that a job raised, so that its traceback is shown too."""


class Unreadable(Exception):
    """The job left no outcome that can stand for its own, and the message says why."""


class _Sender(cloudpickle.Pickler):  # type: ignore[misc]
    def __init__(self, file: IO[bytes]) -> None:
        super().__init__(file, worker.PROTOCOL)
        self._classes: list[type] = []

    def reducer_override(self, value: object) -> object:
        if isinstance(value, CodeType):  # cloudpickle drops the file's name, which tracebacks and `inspect` need
            return marshal.loads, (marshal.dumps(value),)
        reduced = super().reducer_override(value)
        if reduced is not NotImplemented and isinstance(value, type):
            self._classes.append(value)
        return reduced

    def send(self, value: object) -> list[type]:
        self.dump((value, self._classes))  # the list is full by the time that its turn comes
        return self._classes


class _Receiver(pickle.Unpickler):
    def __init__(self, file: IO[bytes], classes: list[type]) -> None:
        super().__init__(file)
        self._classes = classes

    def persistent_load(self, position: int) -> type:
        return self._classes[position]


class Payloads:
    """One submission's directory. It goes when the last of its calls has been discarded."""

    def __init__(self, root: str, function: Callable[..., object], chunks: Iterable[list[Call]]) -> None:
        self.directory = scratch.make(root)
        self._classes: dict[int, list[type]] = {}
        try:
            with scratch.create(os.path.join(self.directory, _WORKER)) as file:
                file.write(_compiled_worker())
            with scratch.create(os.path.join(self.directory, "function")) as file:
                pickle.dump((_search_path(), list(map(str, sys.argv))), file, worker.PROTOCOL)
                self._shared_classes = _Sender(file).send(function)
            for index, chunk in enumerate(chunks):
                with scratch.create(self._path(index, "call")) as file:
                    self._classes[index] = _Sender(file).send(chunk)
        except BaseException:
            self.remove()
            raise

    def command(self, index: int) -> list[str]:
        return [sys.executable, *["-O"] * sys.flags.optimize, os.path.join(self.directory, _WORKER), str(index)]

    def is_named_in(self, command: str) -> bool:
        return self.directory.rpartition("-")[2] in command  # the random part, which no quoting changes

    def withdraw(self, index: int) -> bool:
        """True if the call has not begun. Then it never will."""
        try:
            os.unlink(self._path(index, "call"))
        except FileNotFoundError:
            return False
        return True

    def values(self, index: int) -> list[Any]:
        """Of a job that succeeded. Raises whatever loading them raises."""
        with self._outcome(index) as file:
            if self._description(file) is not None:
                raise Unreadable("its function raised an exception")
            try:
                values: list[Any] = _Receiver(file, self._shared_classes + self._classes[index]).load()
            except Exception as error:
                error.add_note("The function returned, but its result could not be unpickled here.")
                raise
        return values

    def exception(self, index: int, job_id: int) -> BaseException | None:
        """What the function raised, if that is why its job failed."""
        try:
            with self._outcome(index) as file:
                description = self._description(file)
        except Unreadable:
            return None
        if description is None:
            return None
        error = _rebuilt(description, self._shared_classes + self._classes[index])
        if error is None:
            error = Unreadable(f"it raised an exception whose type cannot be loaded here: {description['summary']}")
        # Not by assignment, which a frozen dataclass refuses.
        BaseException.__setattr__(error, "__cause__", RemoteTraceback(f"in job {job_id}\n{description['traceback']}"))
        return error

    def discard(self, index: int) -> None:
        del self._classes[index]
        for kind in ("call", "taken", "outcome"):
            with suppress(OSError):
                os.unlink(self._path(index, kind))
        if not self._classes:
            self.remove()

    def remove(self) -> None:
        scratch.remove(self.directory)

    def _path(self, index: int, kind: str) -> str:
        return os.path.join(self.directory, f"{index}.{kind}")

    def _outcome(self, index: int) -> IO[bytes]:
        try:
            return open(self._path(index, "outcome"), "rb")
        except OSError as error:
            raise Unreadable(f"its result cannot be read from {error.filename}: {error.strerror}") from None

    def _description(self, file: IO[bytes]) -> dict[str, Any] | None:
        try:
            description: dict[str, Any] | None = pickle.load(file)
        except (EOFError, pickle.UnpicklingError):
            raise Unreadable("its process exited before the function returned") from None
        return description


@cache
def _compiled_worker() -> bytes:
    """The twelve bytes after the magic number say which source it came from, and a program's are not read."""
    loader: Any = worker.__spec__.loader
    return MAGIC_NUMBER + bytes(12) + marshal.dumps(loader.get_code(worker.__name__))


def _search_path() -> list[str]:
    """Absolute, for a job in another directory. An entry that is no file may be a sign to an import hook, and stays."""
    entries = (str(entry) for entry in sys.path if isinstance(entry, str))
    return [os.path.abspath(entry) if os.path.exists(entry or ".") else entry for entry in entries]


def _rebuilt(description: dict[str, Any], classes: list[type]) -> BaseException | None:
    """Pickle calls an exception's class with its `args`, which is wrong for most that define `__init__`."""

    def load(data: bytes) -> Any:
        return _Receiver(io.BytesIO(data), classes).load()

    with suppress(Exception):
        whole = load(description["whole"])
        if isinstance(whole, BaseException) and str(whole) == description["message"]:
            return whole
    args = (description["message"],)
    with suppress(Exception):
        args = load(description["args"])
    with suppress(Exception):
        kind = load(description["type"])
        error: BaseException = kind.__new__(kind, *args)
        BaseException.__init__(error, *args)
        for name, data in description["attributes"].items():
            with suppress(Exception):
                vars(error)[name] = load(data)
        return error
    return None
