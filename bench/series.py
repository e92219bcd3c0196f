"""Trivial jobs in series on one GPU, from one start to the next."""

import time
from itertools import pairwise
from statistics import median

from bench.figures import duration, percentile, print_table, ratio, verdict
from bench.queues import Gflow, Ours, Queue, TaskSpooler, busy, present

_TARGET_SECS = 0.025
_PATIENCE_SECS = 180  # without tmux, gflow takes 10 s to notice each exit
_LOOK_SECS = 0.1


def _gaps(queue: Queue, count: int) -> list[float]:
    """By the clock that each job reads as it starts. All are queued before the first may."""
    starts = queue.lab.work / "starts"
    starts.touch()
    (queue.lab.work / "stamp.sh").write_text('echo "${EPOCHREALTIME/,/.}" >> starts\n')
    queue.submit_many(count + 1, "bash", "stamp.sh")
    queue.vacate()
    deadline = time.monotonic() + _PATIENCE_SECS
    while len(stamps := starts.read_text().split()) <= count:
        if time.monotonic() > deadline:
            raise RuntimeError(f"{queue.name} started {len(stamps)} of {count + 1} jobs in {_PATIENCE_SECS} s")
        queue.nudge()
        time.sleep(_LOOK_SECS)
    return [later - earlier for earlier, later in pairwise(map(float, stamps))]


def run(quick: bool) -> None:
    many, few = (50, 3) if quick else (500, 10)
    gaps = {}
    for kind in present(Ours, Gflow, TaskSpooler):
        with busy(kind) as queue:
            gaps[kind] = _gaps(queue, few if kind is Gflow else many)
    ours = median(gaps[Ours])
    target = verdict(f"at most {duration(_TARGET_SECS)}", ours <= _TARGET_SECS)
    print_table(
        ["Queue", "Gaps", "Median", "p95", "Median / ours", "Target"],
        [
            [
                kind.name,
                len(each),
                duration(median(each)),
                duration(percentile(each, 95)),
                ratio(median(each), ours),
                target if kind is Ours else "",
            ]
            for kind, each in gaps.items()
        ],
    )
    print(
        "\nThe GPU is a stand-in NVML that answers at once. task-spooler has one slot and saves nothing."
        " gflow is shown at its best: it polls the GPUs each second (its default is 10 s),"
        f" and gets an event every {_LOOK_SECS} s, without which it can stall beside an idle GPU."
    )
