"""The program of an executor's job: `python DIRECTORY/worker.pyc N`.

It imports nothing of ours, and no more of anything than its call needs, since every call pays for that. The files of a
submission's directory, which `payloads.py` writes and reads from the other side:

    worker.pyc this module, so that a job neither compiles it nor meets a later version after an upgrade
    function   the caller's `sys.path` and `sys.argv`, then the function
    N.call     a list of (args, kwargs). The job renames it to N.taken; the caller cancels by removing it.
               Only one of the two can succeed, so a cancelled call never runs.
    N.outcome  None and then the list of values, or a description of the exception

What the caller sends comes with the list of the classes in it that were pickled by value. They go back as positions
in those lists, because a class that came back by value would overwrite the caller's own.
"""

from __future__ import annotations

import os
import sys
from _pickle import Pickler, load  # pickle itself imports re, which takes as long as the interpreter's start

TYPE_CHECKING = False
if TYPE_CHECKING:
    from typing import IO, Any

RAISED = 1
WITHDRAWN = 3
PROTOCOL = 5


def _take(path: str) -> bool:
    try:
        os.rename(f"{path}.call", f"{path}.taken")
    except FileNotFoundError:  # a retry, or a run after preemption, finds it taken
        if not os.path.exists(f"{path}.taken"):
            return False
        if os.path.exists(f"{path}.outcome"):
            os.unlink(f"{path}.outcome")
    return True


def _dump(value: object, file: IO[bytes], classes: list[type]) -> None:
    positions = {id(each): position for position, each in enumerate(classes)}

    def dump_with(base: Any) -> None:
        class Returning(base):  # type: ignore[misc]
            def persistent_id(self, each: object) -> int | None:
                return positions.get(id(each))

        (Returning if positions else base)(file, PROTOCOL).dump(value)

    start = file.tell()
    try:
        dump_with(Pickler)
    except Exception:
        import cloudpickle

        file.seek(start)
        file.truncate()
        dump_with(cloudpickle.Pickler)


def _describe(error: BaseException, classes: list[type]) -> dict[str, object]:
    """The exception whole, and in parts for when that does not give it back as it was."""
    import io
    import traceback

    def pickled(value: object) -> bytes | None:
        try:
            _dump(value, buffer := io.BytesIO(), classes)
        except Exception:
            return None
        return buffer.getvalue()

    try:
        message = str(error)
    except Exception:
        message = ""
    trace = error.__traceback__
    while trace is not None and trace.tb_next is not None and trace.tb_frame.f_globals is globals():
        trace = trace.tb_next
    return {
        "traceback": "".join(traceback.format_exception(type(error), error, trace)),
        "summary": f"{type(error).__qualname__}: {message}",
        "message": message,
        "whole": pickled(error),
        "type": pickled(type(error)),
        "args": pickled(error.args),
        "attributes": {name: pickled(value) for name, value in vars(error).items()},
    }


def _run(directory: str, path: str, outcome: IO[bytes]) -> int:
    classes: list[type] = []
    note = "This happened as the job loaded the function and its arguments."
    try:
        with open(os.path.join(directory, "function"), "rb") as file:
            sys.path[:], sys.argv[:] = load(file)
            function, classes = load(file)
        with open(f"{path}.taken", "rb") as file:
            calls, more_classes = load(file)
        classes += more_classes
        note = ""
        values = [function(*args, **kwargs) for args, kwargs in calls]
        note = "The function returned, but its result could not be pickled and written."
        _dump(None, outcome, [])
        _dump(values, outcome, classes)
        return 0
    except BaseException as error:
        if note:
            error.add_note(note)
        description = _describe(error, classes)
        print(description["traceback"], end="", file=sys.stderr)
        outcome.seek(0)
        outcome.truncate()
        _dump(description, outcome, [])
        return RAISED


def main() -> int:
    directory, index = os.path.dirname(sys.argv[0]), sys.argv[1]
    path = os.path.join(directory, index)
    if not _take(path):
        print("The call was cancelled before it began.", file=sys.stderr)
        return WITHDRAWN
    sys.stdout.reconfigure(line_buffering=True)  # type: ignore[union-attr]
    # It is read only after the job has ended with one of our two exit codes, so it needs no rename.
    with open(f"{path}.outcome", "wb", opener=lambda name, flags: os.open(name, flags, 0o600)) as outcome:
        return _run(directory, path, outcome)


if __name__ == "__main__":
    sys.exit(main())
