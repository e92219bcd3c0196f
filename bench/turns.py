"""What another user feels while one account makes the largest requests that are allowed."""

import subprocess
import time
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from functools import partial

from bench.figures import duration, print_table, verdict
from bench.queues import Ours, busy, post

_TARGET_SECS = 0.25
_Row = tuple[str, str, str, str]


def _row(queue: Ours, what: str, work: Callable[[], object]) -> _Row:
    """Meanwhile somebody holds and releases a job, which takes a step and a commit each time."""
    with queue.connect() as connection:
        job_id = post(connection, "/jobs", queue.job(submitted_by="u2"))["id"]
    began, waits = time.perf_counter(), list[float]()
    with ThreadPoolExecutor(1) as pool:
        result = pool.submit(work)
        while not (waits and result.done()):
            asked = time.perf_counter()
            with queue.connect() as connection:
                post(connection, f"/jobs/{job_id}/{'release' if len(waits) % 2 else 'hold'}")
            waits.append(time.perf_counter() - asked)
            time.sleep(0.02)
        result.result()
    is_met = max(waits) < _TARGET_SECS
    return what, duration(time.perf_counter() - began), duration(max(waits)), verdict("under 250 ms", is_met)


def _rows(count: int) -> Iterator[_Row]:
    with busy(Ours) as queue:

        def row(what: str, *command: str, status: int = 0) -> _Row:
            def run() -> None:
                if queue.lab.spawn(*command, stdout=subprocess.DEVNULL, stderr=subprocess.DEVNULL).wait() != status:
                    raise RuntimeError(f"{' '.join(command)} did not end with {status}")

            return _row(queue, what, run)

        ids = f"3-{count + 2}"
        yield row(f"`gbatch --array` of {count:,} jobs", *queue.submit, "--array", f"1-{count}", "true")
        after = "-d", "1,aftercorr:3"
        yield row("the same with `aftercorr`", *queue.submit, "--array", f"1-{count}", *after, "true")
        yield row("`gjob hold` of the first", "gjob", "hold", "sweep:3")
        yield row("`gjob update` of them", "gjob", "update", "sweep:3", "--priority", "5")
        yield row("`gcancel` of them, which takes the others along", "gcancel", ids)
        yield row("the same again, which is refused", "gcancel", ids, status=1)
        yield row("`gjob wait` on them", "gjob", "wait", ids, status=1)
        yield row("`gjob redo` of them", "gjob", "redo", "sweep:3")
        product = "--param", "a=1:100", "--param", f"b=1:{count // 100}"
        yield row(f"`gbatch --param` of {count:,} jobs", *queue.submit, *product, "echo", "{a}", "{b}")
    with busy(Ours) as queue:
        queue.fill(wide := min(count, 10_000) - 2)
        arguments = "--array", "1-300", "-d", f"2-{wide},aftercorr:2", "true"
        yield row(f"300 tasks with `aftercorr` and {wide - 1:,} other dependencies", *queue.submit, *arguments)
        yield row("`gqueue --output json` of them", "gqueue", "-j", f"sweep:{wide + 3}", "--output", "json")
    with busy(Ours) as queue:
        head = chain(queue, count // 2)
        yield _row(queue, f"`gcancel` of a chain of {count // 2:,}", partial(queue.time, "gcancel", str(head)))
        queue.expect(head + count // 2, "Cancelled")


def chain(queue: Ours, length: int) -> int:
    """Returns its head."""
    with queue.connect() as connection:
        head = last = post(connection, "/jobs", queue.job())["id"]
        for _ in range(length):
            job = queue.job(depends_on_ids=[last], auto_cancel_on_dependency_failure=True)
            last = post(connection, "/jobs", job)["id"]
    queue.expect(last, "Queued")
    return int(head)


def run(quick: bool) -> None:
    header = ["One account does", "It takes", "Another's longest wait", "Target"]
    print_table(header, _rows(5000 if quick else 100_000))
