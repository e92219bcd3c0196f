"""Submissions to POST /jobs over kept-alive connections, of jobs that must wait."""

import asyncio
import json
import time
from contextlib import ExitStack
from statistics import median

import uvloop

from bench.figures import duration, percentile, print_table, ratio, verdict
from bench.queues import Gflow, HttpQueue, Ours, busy, post, present

_TARGET_RATE, _CLIENTS = 2000, 16
_ROUND = 20


def submissions(queue: HttpQueue) -> list[float]:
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


def _flood(port: int, job: dict[str, object], count: int) -> float:
    """Jobs a second from clients that each wait for their reply. They are bare sockets, to leave the daemon a core."""
    body = json.dumps(job).encode()
    request = (
        b"POST /jobs HTTP/1.1\r\nHost: localhost\r\nContent-Type: application/json\r\nContent-Length: %d\r\n\r\n%b"
    )
    request %= (len(body), body)

    async def client() -> None:
        reader, writer = await asyncio.open_connection("127.0.0.1", port)
        for _ in range(count // _CLIENTS):
            writer.write(request)
            head = (await reader.readuntil(b"\r\n\r\n")).lower()
            if not head.startswith(b"http/1.1 201"):
                raise RuntimeError(f"a submission was refused: {head!r}")
            await reader.readexactly(int(head.partition(b"content-length:")[2].split()[0]))
        writer.close()

    async def all_clients() -> float:
        began = time.perf_counter()
        await asyncio.gather(*(client() for _ in range(_CLIENTS)))
        return count / (time.perf_counter() - began)

    return uvloop.run(all_clients())


def run(quick: bool) -> None:
    samples: dict[type[HttpQueue], list[float]] = {kind: [] for kind in present(Ours, Gflow)}
    with ExitStack() as stack:
        queues = {kind: stack.enter_context(busy(kind)) for kind in samples}
        for _ in range(5 if quick else 25):  # in turns, so that both meet the same noise
            for kind, queue in queues.items():
                samples[kind] += submissions(queue)
        counts = {Ours: 1600 if quick else 8000, Gflow: 320 if quick else 1600}
        rates = {kind: _flood(queue.lab.port, queue.job(), counts[kind]) for kind, queue in queues.items()}
    ours = median(samples[Ours])
    targets = {kind: verdict("ours is faster", ours < median(each)) for kind, each in samples.items()}
    targets[Ours] = verdict(f"{_TARGET_RATE:,} a second", rates[Ours] >= _TARGET_RATE)
    print_table(
        ["Queue", "Median", "p99", "Ours / theirs", f"A second from {_CLIENTS} clients", "Target"],
        (
            [
                kind.name,
                *(duration(figure) for figure in (median(each), percentile(each, 99))),
                ratio(ours, median(each)),
                f"{rates[kind]:,.0f}",
                targets[kind],
            ]
            for kind, each in samples.items()
        ),
    )
    print(
        f"\nSingle jobs are sent {_ROUND} at a time and then cancelled; their times include the client, http.client."
        " pygflow syncs each job to disk before it replies; gflow saves every 30 s."
    )
