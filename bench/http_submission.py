"""One submission to POST /jobs over a kept-alive connection, of a job that must wait."""

import time
from statistics import median

from bench.figures import duration, percentile, print_table, ratio, verdict
from bench.queues import Gflow, HttpQueue, Ours, busy, post, present

_TARGET_SECS = 0.002
_TARGET_GROWTH = 1.5
_BATCH = 1000
_ROUND = 20


def _fill(queue: HttpQueue, count: int) -> None:
    with queue.connect() as connection:
        for _ in range(count // _BATCH):
            post(connection, "/jobs/batch", [queue.job()] * _BATCH)
    queue.expect(count + 1, "Queued")


def _round(queue: HttpQueue) -> list[float]:
    """Leaves the queue as long as it was."""
    samples, ids, job = [], [], queue.job()
    with queue.connect() as connection:
        for _ in range(1 + _ROUND):
            began = time.perf_counter()
            ids.append(post(connection, "/jobs", job)["id"])
            samples.append(time.perf_counter() - began)
        queue.expect(ids[-1], "Queued")
        for job_id in ids:
            post(connection, f"/jobs/{job_id}/cancel")
    return samples[1:]  # the first pays for the connection


def _measure(kind: type[HttpQueue], depth: int, rounds: int) -> tuple[list[float], list[float]]:
    """Two daemons take turns, so that both meet the same noise."""
    when_empty: list[float] = []
    when_full: list[float] = []
    with busy(kind) as empty, busy(kind) as full:
        _fill(full, depth)
        for _ in range(rounds):
            when_empty += _round(empty)
            when_full += _round(full)
        full.expect(2, "Queued")
    return when_empty, when_full


def run(quick: bool) -> None:
    depth, many, few = (5000, 10, 3) if quick else (100_000, 100, 10)
    results = {kind: _measure(kind, depth, few if kind is Gflow else many) for kind in present(Ours, Gflow)}
    ours = [median(samples) for samples in results[Ours]]
    targets = [
        verdict(f"at most {duration(_TARGET_SECS)}", ours[0] <= _TARGET_SECS),
        "" if quick else verdict(f"at most {_TARGET_GROWTH}x empty", ours[1] <= _TARGET_GROWTH * ours[0]),
    ]
    print_table(
        ["Queue", "Waiting", "Samples", "Median", "p99", "Median / empty", "Median / ours", "Target"],
        [
            [
                kind.name,
                f"{waiting:,}",
                len(samples),
                duration(median(samples)),
                duration(percentile(samples, 99)),
                ratio(median(samples), median(both[0])),
                ratio(median(samples), base),
                target if kind is Ours else "",
            ]
            for kind, both in results.items()
            for waiting, samples, base, target in zip((0, depth), both, ours, targets, strict=True)
        ],
    )
    print(
        f"\nJobs are sent {_ROUND} at a time and then cancelled. The times include the client, Python's http.client."
        " pygflow syncs each job to disk before it replies; gflow saves every 30 s."
    )
