"""The metrics' names and meanings: gflow's, then ours."""

import time
from collections.abc import Iterator

from prometheus_client import Metric, disable_created_metrics, generate_latest
from prometheus_client.core import CounterMetricFamily, GaugeMetricFamily
from prometheus_client.registry import Collector

from gflow.daemon.engine import Engine
from gflow.daemon.metrics.meters import Meters
from gflow.model.states import State
from gflow.scheduler.explain import availability
from gflow.store import statistics


def _counters(meters: Meters) -> Iterator[Metric]:
    by_name = {
        "submitted": ("Jobs submitted, retries included", meters.submitted),
        "finished": ("Jobs that succeeded", meters.ended[State.FINISHED]),
        "failed": ("Jobs that failed", meters.ended[State.FAILED]),
        "cancelled": ("Jobs cancelled", meters.ended[State.CANCELLED]),
        "timed_out": ("Jobs stopped at their time limit", meters.ended[State.TIMEOUT]),
        "preempted": ("Runs stopped and queued again", meters.preempted),
    }
    # With a zero to begin from, rate() sees a user's first failure.
    users = sorted({user for _, counts in by_name.values() for user in counts})
    for name, (meaning, counts) in by_name.items():
        family = CounterMetricFamily(f"gflow_jobs_{name}", meaning, labels=["user"])
        for user in users:
            family.add_metric([user], counts[user])
        yield family


def _gauges(engine: Engine) -> Iterator[Metric]:
    queue, held = engine.queue, statistics.held_count(engine.store)
    gpus = [gpu for gpu in queue.machine.gpus if not gpu.is_split]
    memory, free = queue.machine.memory_mb, availability.free_memory_mb(queue, time.time())
    given_out = {index for allocation in queue.allocations.values() for index in allocation.gpus}
    for name, meaning, value in (
        ("jobs_queued", "Queued jobs", len(queue.jobs) - len(queue.allocations) - held),
        ("jobs_running", "Running jobs", len(queue.allocations)),
        ("jobs_held", "Held jobs", held),
        (
            "gpus_available",
            "GPUs with no exclusive job or outside process",
            sum(availability.availability(queue).values()),
        ),
        ("gpus_total", "GPUs", len(gpus)),
        ("gpus_drained", "GPUs that are drained", sum(queue.devices.drain_of(gpu) is not None for gpu in gpus)),
        ("gpus_missing", "Cards that are gone", sum(known.is_missing_card for known in queue.controls.gpus)),
        ("memory_available_mb", "Host memory that no running job has claimed, in MiB", free),
        ("memory_total_mb", "Host memory, in MiB", memory),
        ("gpu_utilization_ratio", "Share of the GPUs that have a job", len(given_out) / len(gpus) if gpus else 0),
        ("memory_utilization_ratio", "Share of host memory that jobs have claimed", 1 - free / memory if memory else 0),
    ):
        yield GaugeMetricFamily(f"gflow_{name}", meaning, value)
    load = GaugeMetricFamily("gflow_gpu_load_ratio", "Share of the time that a GPU computes", labels=["gpu"])
    used = GaugeMetricFamily("gflow_gpu_memory_used_mb", "GPU memory in use, in MiB", labels=["gpu"])
    for gpu in gpus:
        if gpu.load is not None:
            load.add_metric([str(gpu.index)], gpu.load / 100)
        if gpu.used_mb is not None:
            used.add_metric([str(gpu.index)], gpu.used_mb)
    yield from (load, used)


def _histograms(meters: Meters) -> Iterator[Metric]:
    for family in meters.registry.collect():
        for sample in family.samples:
            if "le" in sample.labels:  # to Prometheus 2, gflow's "1" and the library's "1.0" are different series
                sample.labels["le"] = sample.labels["le"].removesuffix(".0")
        yield family


class Exposition(Collector):
    def __init__(self, engine: Engine) -> None:
        disable_created_metrics()  # type: ignore[no-untyped-call]
        self._engine, self._meters = engine, Meters()
        engine.observers.add(self._meters.observe)

    def collect(self) -> list[Metric]:
        return [*_counters(self._meters), *_gauges(self._engine), *_histograms(self._meters)]

    def text(self) -> bytes:
        return generate_latest(self)
