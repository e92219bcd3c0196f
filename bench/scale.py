"""Very long queues, for pygflow alone."""

from collections.abc import Iterator
from statistics import median

import psutil

from bench.figures import duration, print_table, verdict
from bench.queues import Ours, busy, post

_SUBMIT_TARGET_SECS = 5
_CANCEL_TARGET_SECS = 1
_REPEATS = 5


def _memory(queue: Ours) -> str:
    return f"{psutil.Process(queue.lab.pid).memory_info().rss >> 20} MiB"


def _submit(queue: Ours, count: int, *arguments: str) -> float:
    secs = queue.time(*queue.submit, *arguments)
    queue.expect(count + 1, "Queued")
    return secs


def _cancel_chain(queue: Ours, length: int) -> float:
    with queue.connect() as connection:
        head = last = post(connection, "/jobs", queue.job())["id"]
        for _ in range(length):
            job = queue.job(depends_on_ids=[last], auto_cancel_on_dependency_failure=True)
            last = post(connection, "/jobs", job)["id"]
    queue.expect(last, "Queued")
    secs = queue.time("gcancel", str(head))
    queue.expect(last, "Cancelled")
    return secs


def _rows(quick: bool) -> Iterator[tuple[str, str, str]]:
    count, length = (5000, 2000) if quick else (100_000, 50_000)

    def timed(what: str, secs: float, target_secs: int) -> tuple[str, str, str]:
        return what, duration(secs), "" if quick else verdict(f"under {target_secs} s", secs < target_secs)

    sweeps = {
        "`gbatch --array`": ("--array", f"1-{count}", "true"),
        "`gbatch --param` product": ("--param", "a=1:100", "--param", f"b=1:{count // 100}", "echo", "{a}", "{b}"),
    }
    for what, arguments in sweeps.items():
        times = []
        for _ in range(_REPEATS):
            with busy(Ours) as queue:
                times.append(_submit(queue, count, *arguments))
        spread = f"median of {_REPEATS} from {duration(min(times))} to {duration(max(times))}"
        yield timed(f"{what} of {count:,} jobs, {spread}", median(times), _SUBMIT_TARGET_SECS)
    with busy(Ours) as queue:
        yield "Daemon's RSS, nothing queued", _memory(queue), ""
        _submit(queue, count, *sweeps["`gbatch --array`"])
        yield f"Daemon's RSS with {count:,} queued", _memory(queue), ""
        secs = queue.time("gflowd", "restart")
        queue.expect(count + 1, "Queued")
        yield "`gflowd restart` with them queued", duration(secs), ""
        yield "Daemon's RSS after the restart", _memory(queue), ""
    with busy(Ours) as queue:
        secs = _cancel_chain(queue, length)
        yield timed(f"`gcancel` of the head of a chain of {length:,} dependents", secs, _CANCEL_TARGET_SECS)


def run(quick: bool) -> None:
    print_table(["Measure", "Result", "Target"], list(_rows(quick)))
