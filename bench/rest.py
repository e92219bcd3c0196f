"""What the daemon and its helpers cost while nothing happens."""

import time
from contextlib import suppress

import psutil

from bench.figures import print_table, verdict
from bench.queues import Ours, busy
from tests.support.lab import until


def _ours(queue: Ours) -> list[psutil.Process]:
    """The daemon, its NVML reader, the launcher and the shepherds."""
    daemon = psutil.Process(queue.lab.pid)
    return [process for process in (daemon, *daemon.children(recursive=True)) if "python" in process.exe()]


def _cpu_secs(processes: list[psutil.Process]) -> float:
    """The daemon comes first. From the scheduler's own count, since clock ticks are too coarse."""
    nanos = 0
    for process in processes:
        for thread in process.threads():
            with suppress(OSError), open(f"/proc/{process.pid}/task/{thread.id}/schedstat") as file:
                nanos += int(file.read().split()[0])
    reaped = processes[0].cpu_times()  # the new process that checks the driver at each poll
    return nanos / 1e9 + reaped.children_user + reaped.children_system


def _percent_of_a_core(queue: Ours, seconds: float) -> float:
    time.sleep(5)  # for idle shepherds to go, and for memory watches to settle
    processes = _ours(queue)
    before = _cpu_secs(processes)
    time.sleep(seconds)
    return 100 * (_cpu_secs(processes) - before) / seconds


def run(quick: bool) -> None:
    seconds = 10 if quick else 30
    with busy(Ours, slots=8) as queue:
        queue.vacate()
        at_rest = _percent_of_a_core(queue, seconds)
        options = ("--shared", "--gpu-memory", "3G", "--memory", "100M")
        queue.submit_many(64, *options, 'sleep 600 & echo "$CUDA_VISIBLE_DEVICES $!" >> pids; wait')
        listing = queue.lab.work / "pids"
        until(lambda: listing.exists() and listing.read_text().count("\n") == 64, "64 jobs to start")
        pairs = [line.split() for line in listing.read_text().splitlines()]
        for index in range(8):
            queue.nvml.gpu(index, load=90, compute={int(pid): 2000 for gpu, pid in pairs if gpu == str(index)})
        watching = _percent_of_a_core(queue, seconds)
        if queue.lab.job(65)["usage"]["peak_gpu_memory_mb"] != 2000:
            raise RuntimeError("the jobs were not watched, so the figure would be wrong")
        shepherds = [process for process in _ours(queue) if process.name() == "gflow-shepherd"]
        private_mb = max(process.memory_full_info().uss for process in shepherds) / 1e6
        means = queue.lab.get("/info")["enforcement"]["memory"]["how"]
    rows = [
        ["8 GPUs, no job", f"{at_rest:.2f}% of a core", verdict("under 0.5%", at_rest < 0.5)],
        ["8 GPUs, 64 jobs of two processes", f"{watching:.2f}% of a core", verdict("under 1%", watching < 1)],
        ["Private memory of a shepherd, at most", f"{private_mb:.1f} MB", verdict("under 3 MB", private_mb < 3)],
    ]
    print_table(["Measure", "Result", "Target"], rows)
    print(f"\nOver {seconds} s, at the default interval of 10 s. {means}.")
