"""Very large submissions, and how cost grows with the queue."""

import time
from collections.abc import Iterator
from statistics import median

from bench.figures import duration, print_table, verdict
from bench.http_submission import submissions
from bench.queues import Ours, busy
from bench.turns import chain

_SUBMIT_TARGET_SECS = 5
_CANCEL_TARGET_SECS = 1
_REPEATS = 3


def _submit(queue: Ours, count: int, *arguments: str) -> float:
    secs = queue.time(*queue.submit, *arguments)
    queue.expect(count + 1, "Queued")
    return secs


def _cancel_chain(queue: Ours, length: int) -> float:
    head = chain(queue, length)
    secs = queue.time("gcancel", str(head))
    queue.expect(head + length, "Cancelled")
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
        secs = _cancel_chain(queue, length)
        yield timed(f"`gcancel` of the head of a chain of {length:,} dependents", secs, _CANCEL_TARGET_SECS)


def _growth(count: int) -> list[str]:
    with busy(Ours) as queue:
        empty_mb, began = queue.memory_mb(), time.perf_counter()
        queue.fill(count)
        submit_secs, restart_secs = time.perf_counter() - began, queue.time("gflowd", "restart")
        queue.expect(count + 1, "Queued")
        each = f"{submit_secs / count * 1e6:.0f} µs", f"{restart_secs / count * 1e6:.0f} µs"
        memory = f"{queue.memory_mb()} MiB ({(queue.memory_mb() - empty_mb << 20) / count:.0f} B)"
        return [
            f"{count:,}",
            f"{duration(submit_secs)} ({each[0]})",
            f"{duration(restart_secs)} ({each[1]})",
            memory,
            duration(median(submissions(queue) + submissions(queue))),
        ]


def run(quick: bool) -> None:
    print_table(["Measure", "Result", "Target"], list(_rows(quick)))
    print()
    header = ["Queued", "Submitting them (each)", "Restart (each)", "Memory (each)", "One more over HTTP"]
    print_table(header, [_growth(count) for count in ((1000, 10_000) if quick else (10_000, 100_000, 1_000_000))])
